"""Reads a PEFT LoRA adapter as adapters on the decoder's projections, which stay unmerged."""

import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gptclf.backends.base import Adapter
from gptclf.choices import MODULES
from gptclf.classifiers.lora import LowRank
from gptclf.errors import InputError
from gptclf.model.checkpoint import (
    SavedTensors,
    read_json,
    require_safetensors,
    table_names,
)
from gptclf.model.config import ModelConfig, TensorNames
from gptclf.model.gpt import GPT, Adapters

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, the adapter does something other than add to the base's weights.
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")
_DOWN = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
_WRAPPERS = re.compile(r"(\.token_adapter)?\.base_layer\.|\.modules_to_save\.")
_TRAINED_ROWS = ".token_adapter.trainable_tokens_delta"


class Update(NamedTuple):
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


def as_adapters(
    updates: Mapping[str, Update], saved: Mapping[str, Tensor], model: GPT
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
            found.append(updates.get(part, Update(nothing, torch.zeros(rows, 0), torch.ones(rows))))
        downs, ups, gains = zip(*found, strict=True)
        down, up = torch.cat(downs).T.to(model.device), torch.block_diag(*ups).T.to(model.device)
        blocks[number][module] = LowRank(down, up)
        if (extra_gain := torch.cat(gains).to(model.device) - 1).any():
            blocks[number][module] = _Dora(down, up, extra_gain, projection.bias)
    return list(blocks)


def read_adapter(
    saved: MutableMapping[str, Tensor], folder: Path, model: ModelConfig
) -> dict[str, Update]:
    """Return the updates of the blocks' matrices. Those of the tables are merged into `saved`.

    The adapter's other tensors replace the base's there, or are left among them.
    """
    config = _read_config(folder / ADAPTER_CONFIG)
    require_safetensors(folder / ADAPTER_WEIGHTS)
    adapter = {
        _WRAPPERS.sub(".", name): tensor
        for name, tensor in SavedTensors([folder / ADAPTER_WEIGHTS]).items()
        if ".original_module." not in name  # which a saved module replaces
    }
    if not adapter:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no tensor")
    updates: dict[str, Update] = {}
    try:
        for match in list(filter(None, map(_DOWN.fullmatch, adapter))):
            updates |= _take_update(saved, adapter, match[1], match[2], config, model.tensor_names)
        for key in [key for key in adapter if key.endswith(_TRAINED_ROWS)]:
            _take_trained_rows(saved, adapter, key.removesuffix(_TRAINED_ROWS), config, model)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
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
) -> dict[str, Update]:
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
        return {key: Update(down, up, gain)}
    merged = (weight + up @ down).mul_(gain[:, None])
    adapter[key] = merged.T if transposed else merged
    return {}


def _take_trained_rows(
    saved: Mapping[str, Tensor],
    adapter: dict[str, Tensor],
    module: str,
    config: Mapping[str, Any],
    model: ModelConfig,
) -> None:
    """Replace the rows of some tokens in a table, and in the other table if the two are tied."""
    tokens, key = config["trainable_token_indices"], f"{module}.weight"
    if isinstance(tokens, dict):
        tokens = {name.rpartition(".")[2]: own for name, own in tokens.items()}[module]
    table, rows = adapter.get(key, saved[key]), adapter.pop(module + _TRAINED_ROWS)
    table = table.float().index_copy(0, torch.tensor(tokens), rows.float())
    adapter |= dict.fromkeys(table_names(model) if model.tied_embeddings else [key], table)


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
