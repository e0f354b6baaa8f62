"""Loads a base in Hugging Face's format. Pickles can run code, so are never read."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gptclf.backends import CPU, require_memory
from gptclf.errors import InputError
from gptclf.model.config import ModelConfig, parse_config
from gptclf.model.gpt import GPT
from gptclf.model.tokenizer import Tokenizer, load_tokenizer, tokenizer_files
from gptclf.records import hash_json

TABLES = ("token_embedding.weight", "out_head.weight")
_PREFIX = re.compile(r"^(base_model\.model\.)?((transformer|model|language_model)\.)*")
_VISION = ("vision_tower.", "multi_modal_projector.")
_HASHED_AT_ONCE = 2**18  # values
_MAX_READERS = 8
_CONVERT = (
    "import sys, torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() "
    'for f in sys.argv[2:] for k, v in torch.load(f, "cpu", weights_only=True).items()}, '
    'sys.argv[1], {"format": "pt"})'
)

TensorHash = tuple[list[int], str]  # its shape, and the SHA-256 of its values as fp32


@dataclass(frozen=True)
class Base:
    """A pretrained GPT, once, in the dtype that it was saved in. Nothing writes to its tensors."""

    model: GPT
    tokenizer: Tokenizer
    files: list[Path]
    tensor_hashes: Mapping[str, TensorHash]

    @cached_property
    def hash(self) -> str:
        """It covers all that decides the model's output, and nothing of how that was saved."""
        settings = self.model.config.hashed_settings()
        return hash_json([hash_json(self.tensor_hashes), self.tokenizer.hash, *settings])

    def on(self, device: torch.device) -> Self:
        """Return this base if it is on the device, and else a copy there."""
        if self.model.device.type == device.type:
            return self
        state = self.model.state_dict()
        once = {tensor.data_ptr(): tensor for tensor in state.values()}  # tied tables stay tied
        moved = {place: tensor.to(device) for place, tensor in once.items()}
        weights = {name: moved[tensor.data_ptr()] for name, tensor in state.items()}
        return replace(self, model=self.model.with_weights(weights))


class SavedTensors(Mapping[str, Tensor]):
    """A checkpoint's tensors, without the prefixes that depend on which class saved them.

    Each is mapped from its file when it is asked for, and takes memory only while it is held.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in (file for file in files if file.suffix == ".safetensors"):
            with _opened(file) as opened:
                self._places |= {_PREFIX.sub("", key): (file, key) for key in opened.offset_keys()}
        self._places = {k: at for k, at in self._places.items() if not k.startswith(_VISION)}

    def __getitem__(self, name: str) -> Tensor:
        file, key = self._places[name]
        with _opened(file) as opened:
            return cast(Tensor, opened.get_tensor(key))

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as opened:
            yield opened
    except SafetensorError as error:
        raise InputError(f"cannot read {file}: {error}") from None


def load_base(folder: Path, device: torch.device = CPU) -> Base:
    files, config = checkpoint_files(folder), read_config(folder)
    tokenizer = load_tokenizer(folder)
    require_memory("the base", weight_bytes(folder), device)
    return assemble(folder, config, SavedTensors(files), tokenizer, files, device)


def assemble(
    folder: Path,
    config: ModelConfig,
    saved: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    files: list[Path],
    device: torch.device,
    known: Mapping[str, tuple[Tensor, TensorHash]] | None = None,
) -> Base:
    """Build a base from tensors under a checkpoint's names. `folder` is only for messages.

    Those that are `known`, by the decoder's names, are shared and not read.
    """
    if tokenizer.size > config.vocab_size:
        raise InputError(
            f"{folder}: the tokenizer has {tokenizer.size} tokens, the model {config.vocab_size}"
        )
    if config.tensor_names.saved_as(f"blocks.{config.layers}.attn_norm.weight")[0] in saved:
        raise InputError(f"{folder} has more blocks than config.json gives")
    with torch.device("meta"):
        model = GPT(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    aliases = _tied_tables(config, saved)
    loaded = dict(known or {})

    def read(name: str) -> tuple[Tensor, TensorHash]:
        tensor = _read(folder, config, saved, name, shapes[name])
        return tensor, hash_tensor(tensor)

    # The tables go first, while there is most room for them to be held twice for a moment.
    names = [name for name in shapes if name not in loaded and name not in aliases]
    names.sort(key=lambda name: name not in TABLES)
    readers = ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_READERS))
    try:
        for name, (tensor, hashed) in zip(names, readers.map(read, names), strict=True):
            loaded[name] = tensor.to(device), hashed
    finally:
        readers.shutdown(cancel_futures=True)
    loaded = {alias: loaded[name] for alias, name in aliases.items()} | loaded
    model.load_state_dict({name: tensor for name, (tensor, _) in loaded.items()}, assign=True)
    model.requires_grad_(False).eval()
    return Base(model, tokenizer, files, {name: hashed for name, (_, hashed) in loaded.items()})


def _tied_tables(config: ModelConfig, saved: Mapping[str, Tensor]) -> dict[str, str]:
    """If the checkpoint saves only one of two tied tables, return the other's name and its own."""
    present = [own for own, name in zip(TABLES, table_names(config), strict=True) if name in saved]
    if config.tied_embeddings and len(present) == 1:
        return {name: present[0] for name in TABLES if name not in present}
    return {}


def _read(
    folder: Path, config: ModelConfig, saved: Mapping[str, Tensor], name: str, shape: torch.Size
) -> Tensor:
    """Return a copy, because a tensor that is mapped from its file would change or go with it."""
    names = config.tensor_names.saved_as(name)
    parts = [config.tensor_names.laid_out(name, saved[part]) for part in names if part in saved]
    if sum(map(len, parts)) != shape[0] or any(
        part.shape[1:] != shape[1:] or not part.is_floating_point() for part in parts
    ):
        raise InputError(
            f"{folder} has no tensor {' + '.join(names)} of the shape that config.json gives"
        )
    dtypes = {part.dtype for part in parts}
    stays_narrow = len(shape) == 2 and dtypes in ({torch.bfloat16}, {torch.float16})
    whole = torch.empty(shape, dtype=parts[0].dtype if stays_narrow else torch.float32)
    for own, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        own.copy_(part)
    return whole


def hash_tensor(tensor: Tensor) -> TensorHash:
    """Widen a little at a time. NumPy does that, since torch would start threads in each thread."""
    digest = hashlib.sha256()
    for part in tensor.detach().cpu().flatten().split(_HASHED_AT_ONCE):
        if part.dtype == torch.bfloat16:  # which is the upper half of an fp32
            digest.update(np.left_shift(part.view(torch.uint16).numpy(), 16, dtype=np.uint32).data)
        else:
            digest.update(np.ascontiguousarray(part.numpy(), np.float32).data)
    return list(tensor.shape), digest.hexdigest()


def checksums(model: GPT) -> list[int]:
    """Sum each tensor's bits on its device. That shows a stray write far sooner than a hash."""
    bits = (tensor.flatten().view(torch.int16) for tensor in model.state_dict().values())
    parts = (part.sum(dtype=torch.int32) for own in bits for part in own.split(2**22))
    return torch.stack(list(parts)).tolist()


def weight_bytes(folder: Path) -> int:
    """Return the memory that the weights take, which needs only config.json."""
    return read_config(folder).size * saved_itemsize(folder)


def saved_itemsize(folder: Path) -> int:
    """Return the bytes of one weight, by the files if they are there, and else by the config."""
    with suppress(InputError, KeyError):
        name = read_config(folder).tensor_names.saved_as("blocks.0.mlp_out.weight")[0]
        return 2 if SavedTensors(weight_files(folder))[name].itemsize == 2 else 4
    saved = read_json(folder / "config.json")
    return 2 if (saved.get("dtype") or saved.get("torch_dtype")) in ("bfloat16", "float16") else 4


def read_config(folder: Path) -> ModelConfig:
    file = folder / "config.json"
    saved = read_json(file)
    try:
        return parse_config(saved)
    except KeyError as error:
        raise InputError(f"{file} lacks {error}") from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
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
        require_safetensors(file)
    return weights


def require_safetensors(file: Path) -> None:
    if file.is_file():
        return
    message, folder = (
        f"{file.parent} has no {file.name} (pickled weights are never loaded)",
        file.parent,
    )
    pattern = "adapter_model.bin" if file.name.startswith("adapter") else "pytorch_model*.bin"
    if pickled := sorted(map(str, folder.glob(pattern))):
        command = shlex.join(["python", "-c", _CONVERT, str(file), *pickled])
        message += f". If you trust where it came from, this converts it: {command}"
    raise InputError(message)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def table_names(config: ModelConfig) -> list[str]:
    """Return the saved names of the token embedding and the vocabulary head."""
    return [config.tensor_names.saved_as(name)[0] for name in TABLES]
