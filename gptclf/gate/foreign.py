"""Loads a checkpoint or a PEFT adapter that was tuned elsewhere, as the model that it makes."""

import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gptclf.backends import require_memory
from gptclf.backends.base import Adapter
from gptclf.choices import MODULES
from gptclf.classifiers.lora import LowRank
from gptclf.errors import InputError
from gptclf.gate.tuned import Tuned
from gptclf.model.checkpoint import (
    TABLES,
    Base,
    SavedTensors,
    assemble,
    read_config,
    read_json,
    table_names,
    weight_bytes,
    weight_files,
)
from gptclf.model.config import TensorNames
from gptclf.model.gpt import GPT, Adapters
from gptclf.model.tokenizer import load_tokenizer

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TASK_HEAD = re.compile(r"(score|classifier)\.(weight|bias)")
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|inv_freq)")  # which older releases saved
# With any of these, the adapter does something other than add to the base's weights.
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")
_DOWN = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")


def load_tuned(folder: Path, base: Base) -> Tuned:
    """A classifier gets the base's vocabulary head and tokenizer. A generator keeps its own."""
    if not folder.is_dir():
        raise InputError(f"the checkpoint {folder} is not a folder")
    ours, device = base.model.config, base.model.device
    embedding, head = table_names(ours)
    own: dict[str, Tensor] = {}  # what replaces the files' tensors
    updates: dict[str, _Update] = {}
    shared: set[str] = set()  # the base's tensors that the checkpoint leaves as they are
    if (folder / ADAPTER_CONFIG).is_file():
        if any(folder.glob("model*.safetensors")):
            raise InputError(f"{folder} holds both an adapter and a whole model: keep them apart")
        saved = ChainMap(own, cast(Any, SavedTensors(base.files)))
        # An adapter on one of two tied tables leaves the other as it was.
        tables = {name: saved[name] for name in (embedding, head) if name in saved}
        saved.maps.append(dict.fromkeys((embedding, head), next(iter(tables.values()))))
        updates = _read_adapter(saved, folder, ours.tensor_names)
        config = replace(ours, vocab_size=len(saved[embedding]))
        saved_as = ours.tensor_names.saved_as
        shared = {name for name in base.tensor_hashes if own.keys().isdisjoint(saved_as(name))}
        if config.vocab_size != ours.vocab_size:
            shared -= set(TABLES)
    else:
        config = read_config(folder)
        saved = ChainMap(own, cast(Any, SavedTensors(weight_files(folder))))
        require_memory("the checkpoint, beside its base,", weight_bytes(folder), device)
    shape = attrgetter("tensor_names", "layers", "width")
    if shape(config) != shape(ours) or config.vocab_size < ours.vocab_size:
        raise InputError(f"{folder} has another shape than the base, so it is not tuned from it")

    tokenizer = base.tokenizer
    if any(map(_TASK_HEAD.fullmatch, saved)) and embedding in saved:
        own[embedding] = saved[embedding][: ours.vocab_size]  # without any added padding token
        shared.add("out_head.weight")
        config = replace(config, vocab_size=ours.vocab_size)
    elif any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        tokenizer = load_tokenizer(folder, base.files[0].parent)
    state = base.model.state_dict()
    known = {name: (state[name], base.tensor_hashes[name]) for name in shared}
    tuned = assemble(folder, config, saved, tokenizer, [], device, known)
    read = {name for one in tuned.tensor_hashes for name in config.tensor_names.saved_as(one)}
    for name in saved.keys() - read:
        if not (_TASK_HEAD.fullmatch(name) or _BUFFER.fullmatch(name)):
            raise InputError(f"{folder} has the tensor {name}, whose effect the gate cannot run")
    return Tuned.of(tuned, {}, _as_adapters(updates, saved, tuned.model))


class _Update(NamedTuple):
    """A saved matrix W [out, in] acts as (W + up @ down), with each row times its `gain`."""

    down: Tensor
    up: Tensor
    gain: Tensor


@dataclass(frozen=True)
class _Dora(LowRank):
    """A low-rank adapter after which each output, but for its bias, is rescaled."""

    extra_gain: Tensor  # beyond one
    bias: Tensor | None

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        y = super().__call__(x, y)
        return y + (y if self.bias is None else y - self.bias) * self.extra_gain


def _as_adapters(
    updates: Mapping[str, _Update], saved: Mapping[str, Tensor], model: GPT
) -> list[Adapters]:
    """Join the updates of the saved matrices that make up each of the decoder's projections."""
    names = model.config.tensor_names
    blocks: list[dict[str, Adapter]] = [{} for _ in model.blocks]
    for (number, block), module in product(enumerate(model.blocks), MODULES):
        parts = names.saved_as(f"blocks.{number}.{module}.weight")
        if updates.keys().isdisjoint(parts):
            continue
        projection, found = getattr(block, module), []
        for part in parts:  # only fused parts can lack one, and those are never transposed
            rows, nothing = len(saved[part]), torch.zeros(0, projection.weight.shape[1])
            found.append(
                updates.get(part, _Update(nothing, torch.zeros(rows, 0), torch.ones(rows)))
            )
        downs, ups, gains = zip(*found, strict=True)
        down, up = torch.cat(downs).T.to(model.device), torch.block_diag(*ups).T.to(model.device)
        blocks[number][module] = LowRank(down, up)
        if (extra_gain := torch.cat(gains).to(model.device) - 1).any():
            blocks[number][module] = _Dora(down, up, extra_gain, projection.bias)
    return list(blocks)


def _read_adapter(
    saved: MutableMapping[str, Tensor], folder: Path, names: TensorNames
) -> dict[str, _Update]:
    """Return the updates of the blocks' matrices. Those of the tables are merged into `saved`.

    The adapter's other tensors replace the base's there, or are left among them.
    """
    config = _read_config(folder / ADAPTER_CONFIG)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS} (pickled weights are never loaded)")
    adapter = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in SavedTensors([folder / ADAPTER_WEIGHTS]).items()
    }
    if not adapter:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no tensor")
    updates: dict[str, _Update] = {}
    try:
        for match in list(filter(None, map(_DOWN.fullmatch, adapter))):
            updates |= _take_update(saved, adapter, match[1], match[2], config, names)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{folder} does not fit the base: {error}") from None
    saved.update(adapter)
    return updates


def _take_update(
    saved: MutableMapping[str, Tensor],
    adapter: dict[str, Tensor],
    module: str,
    suffix: str,
    config: Mapping[str, Any],
    names: TensorNames,
) -> dict[str, _Update]:
    key, down = f"{module}.weight", adapter.pop(f"{module}.{suffix}").float()
    up = adapter.pop(f"{module}.{suffix.replace('_A', '_B')}").float()
    if module in ("score", "classifier"):  # the task's head plays no part in generation
        saved[key] = up
        return {}
    full_name = f"{names.prefix}.{module}"
    alphas = (config.get("alpha_pattern") or {}).items()
    alpha = next((a for key, a in alphas if re.fullmatch(rf"(.*\.)?({key})", full_name)), None)
    up = (
        up * (alpha or config["lora_alpha"]) / len(down) ** (0.5 if config.get("use_rslora") else 1)
    )
    transposed = "embedding" in suffix or (names.transposed and module != "lm_head")
    weight = adapter.get(key, saved[key])
    weight = weight.T if transposed else weight  # [out, in]
    if (len(up), up.shape[1:], down.shape[1:]) != (len(weight), down.shape[:1], weight.shape[1:]):
        raise ValueError(f"the adapter of {module} has another shape")
    gain = torch.ones(len(up))
    if (length := adapter.pop(f"{module}.lora_magnitude_vector", None)) is not None:  # DoRA
        gain = length / (weight + up @ down).norm(dim=1)
    if module.startswith(f"{names.renamed['blocks']}."):
        return {key: _Update(down, up, gain)}
    merged = (weight + up @ down).mul_(gain[:, None])
    adapter[key] = merged.T if transposed else merged
    return {}


def _read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    if config.get("peft_type") != "LORA":
        raise InputError(f"{file}: peft_type = {config.get('peft_type')!r} is not LORA")
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if _CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise InputError(
            f"{file}: {unsupported[0]} = {config[unsupported[0]]!r} is not supported. If PEFT can "
            "merge the adapter, gate the merged model"
        )
    return config
