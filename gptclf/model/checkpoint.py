"""Loads a base in Hugging Face's format. Pickles can run code, so are never read."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gptclf.errors import InputError
from gptclf.model.config import ModelConfig, parse_config
from gptclf.model.gpt import GPT
from gptclf.model.tokenizer import Tokenizer, load_tokenizer, tokenizer_files
from gptclf.records import hash_json

_PREFIX = re.compile(r"^(base_model\.model\.)?((transformer|model)\.)?")


@dataclass(frozen=True)
class Base:
    """A pretrained GPT in fp32 on the CPU. Nothing ever writes to its tensors."""

    model: GPT
    tokenizer: Tokenizer
    files: list[Path]
    weights_hash: str

    @property
    def hash(self) -> str:
        """It covers all that decides the model's output, and nothing of how that was saved."""
        settings = self.model.config.hashed_settings()
        return hash_json([self.weights_hash, self.tokenizer.hash, *settings])


def load_base(folder: Path) -> Base:
    files = checkpoint_files(folder)
    config, tokenizer, saved = read_config(folder), load_tokenizer(folder), read_tensors(files)
    tie(saved, config)
    return assemble(folder, config, saved, tokenizer, files)


def assemble(
    folder: Path,
    config: ModelConfig,
    saved: dict[str, Tensor],
    tokenizer: Tokenizer,
    files: list[Path],
) -> Base:
    """Build a base from tensors under a checkpoint's names. `folder` is only for messages."""
    if tokenizer.size > config.vocab_size:
        raise InputError(
            f"{folder}: the tokenizer has {tokenizer.size} tokens, the model {config.vocab_size}"
        )
    if config.tensor_names.saved_as(f"blocks.{config.layers}.attn_norm.weight")[0] in saved:
        raise InputError(f"{folder} has more blocks than config.json gives")
    with torch.device("meta"):
        model = GPT(config)
    state: dict[str, Tensor] = {}
    for name, expected in model.state_dict().items():
        names = config.tensor_names.saved_as(name)
        parts = [saved[part] for part in names if part in saved]
        if config.tensor_names.transposed and name.startswith("blocks."):
            parts = [part.t() for part in parts]
        if sum(map(len, parts)) != len(expected) or any(
            part.shape[1:] != expected.shape[1:] or not part.is_floating_point() for part in parts
        ):
            raise InputError(
                f"{folder} has no tensor {' + '.join(names)} of the shape that config.json gives"
            )
        # A copy, because a tensor that is mapped from its file would change or go with that file.
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        tied = name == "out_head.weight" and whole is saved[table_names(config)[0]]
        copied = partial(whole.to, torch.float32, copy=True, memory_format=torch.contiguous_format)
        state[name] = state["token_embedding.weight"] if tied else copied()
    model.load_state_dict(state, assign=True)
    model.requires_grad_(False).eval()
    return Base(model, tokenizer, files, hash_weights(model))


def hash_weights(model: GPT) -> str:
    def one(tensor: Tensor) -> tuple[list[int], str]:
        content = tensor.cpu().contiguous().numpy().data
        return list(tensor.shape), hashlib.sha256(content).hexdigest()

    state = model.state_dict()
    with ThreadPoolExecutor() as pool:
        return hash_json(dict(zip(state, pool.map(one, state.values()), strict=True)))


def read_config(folder: Path) -> ModelConfig:
    file = folder / "config.json"
    saved = read_json(file)
    try:
        return parse_config(saved)
    except KeyError as error:
        raise InputError(f"{file} lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: {error}") from None


def checkpoint_files(folder: Path) -> list[Path]:
    """List every file that loading reads."""
    return [folder / "config.json", *weight_files(folder), *tokenizer_files(folder)]


def weight_files(folder: Path) -> list[Path]:
    weights = [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not weights[0].is_file() and index.is_file():
        shards = {Path(name).name for name in read_json(index).get("weight_map", {}).values()}
        weights = [index, *(folder / name for name in sorted(shards))]
    for file in weights:
        if not file.is_file():
            raise InputError(f"{folder} has no {file.name} (pickled weights are never loaded)")
    return weights


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def read_tensors(files: list[Path]) -> dict[str, Tensor]:
    """Their names lose the prefixes that depend on which class saved them."""
    saved: dict[str, Tensor] = {}
    for file in (file for file in files if file.suffix == ".safetensors"):
        try:
            saved |= {_PREFIX.sub("", name): tensor for name, tensor in load_file(file).items()}
        except SafetensorError as error:
            raise InputError(f"cannot read {file}: {error}") from None
    return saved


def table_names(config: ModelConfig) -> list[str]:
    """Return the saved names of the token embedding and the vocabulary head."""
    return [
        config.tensor_names.saved_as(f"{name}.weight")[0]
        for name in ("token_embedding", "out_head")
    ]


def tie(saved: dict[str, Tensor], config: ModelConfig) -> None:
    """Fill in the other of two tied tables, of which a checkpoint saves only one."""
    present = [name for name in table_names(config) if name in saved]
    if config.tied_embeddings and len(present) == 1:
        saved |= dict.fromkeys(table_names(config), saved[present[0]])
