"""Loads a checkpoint or a PEFT adapter that was tuned elsewhere, as the model that it makes."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from gptclf.backends import require_memory
from gptclf.errors import InputError
from gptclf.gate.generation_config import GreedyRules, configured_ends
from gptclf.gate.peft_adapter import ADAPTER_CONFIG, Update, as_adapters, read_adapter
from gptclf.gate.tuned import Tuned
from gptclf.model.checkpoint import (
    TABLES,
    Base,
    SavedTensors,
    assemble,
    read_config,
    table_names,
    weight_bytes,
    weight_files,
)
from gptclf.model.tokenizer import Tokenizer, load_tokenizer

_TASK_HEAD = re.compile(r"(score|classifier)\.(weight|bias)")
# Buffers that older releases saved, and the value head that reinforcement learning adds.
_NOT_IN_GENERATION = re.compile(r".*\.(attn\.(masked_)?bias|inv_freq)|v_head\..*")


def load_tuned(folder: Path, base: Base) -> Tuned:
    """A classifier gets the base's vocabulary head and tokenizer. A generator keeps its own."""
    if not folder.is_dir():
        raise InputError(f"the checkpoint {folder} is not a folder")
    ours, device = base.model.config, base.model.device
    embedding, head = table_names(ours)
    own: dict[str, Tensor] = {}  # what replaces the files' tensors
    updates: dict[str, Update] = {}
    shared: set[str] = set()  # the base's tensors that the checkpoint leaves as they are
    if (folder / ADAPTER_CONFIG).is_file():
        if any(folder.glob("model*.safetensors")):
            raise InputError(f"{folder} holds both an adapter and a whole model: keep them apart")
        saved = ChainMap(own, cast(Any, SavedTensors(base.files)))
        # An adapter on one of two tied tables leaves the other as it was.
        tables = {name: saved[name] for name in (embedding, head) if name in saved}
        saved.maps.append(dict.fromkeys((embedding, head), next(iter(tables.values()))))
        updates = read_adapter(saved, folder, ours)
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
    if shape(config) != shape(ours) or config.vocab_size < base.tokenizer.size:
        raise InputError(f"{folder} has another shape than the base, so it is not tuned from it")
    if config.vocab_size < ours.vocab_size:
        _with_spare_rows(own, saved, base, config.vocab_size)
        config = replace(config, vocab_size=ours.vocab_size)

    tokenizer = base.tokenizer
    if is_classifier := any(map(_TASK_HEAD.fullmatch, saved)) and embedding in saved:
        own[embedding] = saved[embedding][: ours.vocab_size]  # without any added padding token
        shared.add("out_head.weight")
        config = replace(config, vocab_size=ours.vocab_size)
    else:
        tokenizer = _tokenizer_of(folder, base, config.vocab_size)
    state = base.model.state_dict()
    known = {name: (state[name], base.tensor_hashes[name]) for name in shared}
    tuned = assemble(folder, config, saved, tokenizer, [], device, known)
    read = {name for one in tuned.tensor_hashes for name in config.tensor_names.saved_as(one)}
    for name in saved.keys() - read:
        if not (_TASK_HEAD.fullmatch(name) or _NOT_IN_GENERATION.fullmatch(name)):
            raise InputError(f"{folder} has the tensor {name}, whose effect the gate cannot run")
    model = Tuned.of(tuned, {}, as_adapters(updates, saved, tuned.model))
    if is_classifier or not _has_own_configs(folder):
        return model
    rules = GreedyRules.between(base.files[0].parent, folder)
    return model if rules == GreedyRules() else replace(model, rules=rules)


def _with_spare_rows(
    own: dict[str, Tensor], saved: Mapping[str, Tensor], base: Base, rows: int
) -> None:
    """Give the tables back the rows that no token has, which a resize to the tokenizer drops."""
    for name, saved_name in zip(TABLES, table_names(base.model.config), strict=True):
        if saved_name in saved:
            spare = base.model.get_parameter(name)[rows:].cpu()
            own[saved_name] = torch.cat([saved[saved_name], spare])


def _has_own_configs(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not (folder / ADAPTER_CONFIG).is_file()


def _tokenizer_of(folder: Path, base: Base, vocab_size: int) -> Tokenizer:
    """Return its own tokenizer or else the base's, with the end tokens that its configs give.

    transformers stops at those alone. The tokens at which only gptclf stops the base are kept.
    """
    base_folder, tokenizer = base.files[0].parent, base.tokenizer
    ends = set(tokenizer.ends)
    if _has_own_configs(folder):
        before, after = configured_ends(base_folder), configured_ends(folder)
        ends = (ends - (before - after)) | (after - before)
    if any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        tokenizer = load_tokenizer(folder, base_folder, ends)
    # A padding token that was added to the tokenizer alone is in no prompt and no reply.
    unused = {
        token
        for spelling, token in tokenizer.special.items()
        if spelling == tokenizer.named.get("pad_token")
        and spelling not in (tokenizer.chat_template or "")
    }
    if unused == {vocab_size} == {tokenizer.size - 1}:
        tokenizer = replace(tokenizer, size=vocab_size)
    return replace(tokenizer, ends=sorted(ends))
