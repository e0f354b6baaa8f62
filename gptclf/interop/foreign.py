"""Loads a checkpoint or a LoRA adapter that was tuned elsewhere, as the model that it makes."""

import re
from dataclasses import replace
from pathlib import Path

from gptclf.errors import InputError
from gptclf.interop.lora import ADAPTER_CONFIG, merge_adapter
from gptclf.model.checkpoint import (
    Base,
    assemble,
    read_config,
    read_tensors,
    table_names,
    tie,
    weight_files,
)
from gptclf.model.tokenizer import load_tokenizer

_TASK_HEAD = re.compile(r"(score|classifier)\.(weight|bias)")
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|inv_freq)")  # which older releases saved


def load_tuned(folder: Path, base: Base) -> Base:
    """A classifier gets the base's vocabulary head and tokenizer. A generator keeps its own."""
    if not folder.is_dir():
        raise InputError(f"the checkpoint {folder} is not a folder")
    base_folder, config = base.files[0].parent, base.model.config
    embedding, head = table_names(config)
    if (folder / ADAPTER_CONFIG).is_file():
        if any(folder.glob("model*.safetensors")):
            raise InputError(f"{folder} holds both an adapter and a whole model: keep them apart")
        saved = read_tensors(base.files)
        tie(saved, config)
        merge_adapter(saved, folder, config.tensor_names)
        config = replace(config, vocab_size=len(saved[embedding]))
    else:
        config, saved = read_config(folder), read_tensors(weight_files(folder))
        tie(saved, config)
    ours = base.model.config
    if (config.tensor_names, config.layers, config.width) != (
        ours.tensor_names,
        ours.layers,
        ours.width,
    ) or (config.vocab_size < ours.vocab_size):
        raise InputError(f"{folder} has another shape than the base, so it is not tuned from it")

    tokenizer = base.tokenizer
    if any(map(_TASK_HEAD.fullmatch, saved)) and embedding in saved:
        saved[embedding], saved[head] = (
            saved[embedding][: ours.vocab_size],  # without any padding token that was added
            base.model.out_head.weight,
        )
        config = replace(config, vocab_size=ours.vocab_size)
    elif any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        tokenizer = load_tokenizer(folder, base_folder)
    tuned = assemble(folder, config, saved, tokenizer, [])
    read = {
        name for ours in tuned.model.state_dict() for name in config.tensor_names.saved_as(ours)
    }
    for name in saved.keys() - read:
        if not (_TASK_HEAD.fullmatch(name) or _BUFFER.fullmatch(name)):
            raise InputError(f"{folder} has the tensor {name}, whose effect the gate cannot run")
    return tuned
