"""Loads a checkpoint or a PEFT adapter that was tuned elsewhere, as the model that it makes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import Tensor

from gptclf.errors import InputError
from gptclf.model.checkpoint import (
    Base,
    assemble,
    read_config,
    read_json,
    read_tensors,
    table_names,
    tie,
    weight_files,
)
from gptclf.model.config import TensorNames
from gptclf.model.tokenizer import load_tokenizer

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TASK_HEAD = re.compile(r"(score|classifier)\.(weight|bias)")
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|inv_freq)")  # which older releases saved
# With any of these, the adapter does something other than add to the base's weights.
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")
_DOWN = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")


def load_tuned(folder: Path, base: Base) -> Base:
    """A classifier gets the base's vocabulary head and tokenizer. A generator keeps its own."""
    if not folder.is_dir():
        raise InputError(f"the checkpoint {folder} is not a folder")
    ours = base.model.config
    embedding, head = table_names(ours)
    if (folder / ADAPTER_CONFIG).is_file():
        if any(folder.glob("model*.safetensors")):
            raise InputError(f"{folder} holds both an adapter and a whole model: keep them apart")
        saved = read_tensors(base.files)
        tie(saved, ours)
        _merge_adapter(saved, folder, ours.tensor_names)
        config = replace(ours, vocab_size=len(saved[embedding]))
    else:
        config, saved = read_config(folder), read_tensors(weight_files(folder))
        tie(saved, config)
    shape = attrgetter("tensor_names", "layers", "width")
    if shape(config) != shape(ours) or config.vocab_size < ours.vocab_size:
        raise InputError(f"{folder} has another shape than the base, so it is not tuned from it")

    tokenizer = base.tokenizer
    if any(map(_TASK_HEAD.fullmatch, saved)) and embedding in saved:
        saved[embedding] = saved[embedding][: ours.vocab_size]  # without any added padding token
        saved[head] = base.model.out_head.weight
        config = replace(config, vocab_size=ours.vocab_size)
    elif any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        tokenizer = load_tokenizer(folder, base.files[0].parent)
    tuned = assemble(folder, config, saved, tokenizer, [])
    read = {name for own in tuned.model.state_dict() for name in config.tensor_names.saved_as(own)}
    for name in saved.keys() - read:
        if not (_TASK_HEAD.fullmatch(name) or _BUFFER.fullmatch(name)):
            raise InputError(f"{folder} has the tensor {name}, whose effect the gate cannot run")
    return tuned


def _merge_adapter(saved: dict[str, Tensor], folder: Path, names: TensorNames) -> None:
    """Replace the base's `saved` tensors. Whatever is not understood is left among them."""
    config = _read_config(folder / ADAPTER_CONFIG)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS} (pickled weights are never loaded)")
    adapter = {
        name.replace(".base_layer.", "."): tensor.float()
        for name, tensor in read_tensors([folder / ADAPTER_WEIGHTS]).items()
    }
    if not adapter:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no tensor")
    try:
        for match in list(filter(None, map(_DOWN.fullmatch, adapter))):
            _merge(saved, adapter, match[1], match[2], config, names)
    except (KeyError, RuntimeError, TypeError) as error:
        raise InputError(f"{folder} does not fit the base: {error}") from None
    saved |= adapter


def _merge(
    saved: dict[str, Tensor],
    adapter: dict[str, Tensor],
    module: str,
    suffix: str,
    config: Mapping[str, Any],
    names: TensorNames,
) -> None:
    down = adapter.pop(f"{module}.{suffix}")
    up = adapter.pop(f"{module}.{suffix.replace('_A', '_B')}")
    if module in ("score", "classifier"):  # the task's head plays no part in generation
        saved[f"{module}.weight"] = up
        return
    full_name = f"{names.prefix}.{module}"
    alphas = (config.get("alpha_pattern") or {}).items()
    alpha = next((a for key, a in alphas if re.fullmatch(rf"(.*\.)?({key})", full_name)), None)
    scale = (alpha or config["lora_alpha"]) / len(down) ** (0.5 if config.get("use_rslora") else 1)
    transposed = "embedding" in suffix or (names.transposed and module != "lm_head")
    weight = adapter.pop(f"{module}.weight", saved[f"{module}.weight"]).float()
    weight = (weight.T if transposed else weight) + scale * up @ down  # [out, in]
    if (length := adapter.pop(f"{module}.lora_magnitude_vector", None)) is not None:  # DoRA
        weight *= length[:, None] / weight.norm(dim=1, keepdim=True)
    saved[f"{module}.weight"] = weight.T if transposed else weight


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
