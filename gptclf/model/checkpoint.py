"""Loads a folder in Hugging Face's format as a base. Only safetensors: a pickle can run code."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gptclf.errors import InputError
from gptclf.hashing import hash_json
from gptclf.model.gpt import GPT, Shape
from gptclf.model.tokenizer import Tokenizer, load_tokenizer, tokenizer_files

# What each setting may be. A missing one means the first value.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (None,),
}
_THEIR_NAMES = {
    "token_embedding": "wte",
    "position_embedding": "wpe",
    "blocks": "h",
    "attn_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attn_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
    "final_norm": "ln_f",
    "out_head": "lm_head",
}


@dataclass(frozen=True)
class Base:
    """A pretrained GPT in fp32 on the CPU. Nothing ever writes to its tensors."""

    model: GPT
    tokenizer: Tokenizer
    files: list[Path]
    weights_hash: str

    @property
    def hash(self) -> str:
        """Covers all that decides the model's output, and nothing of how it was saved."""
        shape = self.model.shape
        return hash_json([self.weights_hash, self.tokenizer.hash, shape.heads, shape.norm_eps])


def load_base(folder: Path) -> Base:
    files = checkpoint_files(folder)
    shape = read_shape(folder)
    tokenizer = load_tokenizer(folder)
    if tokenizer.size > shape.vocabulary:
        raise InputError(
            f"{folder}: the tokenizer has {tokenizer.size} tokens, the model {shape.vocabulary}"
        )
    with torch.device("meta"):
        model = GPT(shape)
    model.load_state_dict(_read_weights(folder, files, model), assign=True)
    model.requires_grad_(False).eval()
    return Base(model, tokenizer, files, hash_weights(model))


def hash_weights(model: GPT) -> str:
    def one(tensor: Tensor) -> tuple[list[int], str]:
        return list(tensor.shape), hashlib.sha256(
            tensor.cpu().contiguous().numpy().data
        ).hexdigest()

    state = model.state_dict()
    with ThreadPoolExecutor() as pool:
        return hash_json(dict(zip(state, pool.map(one, state.values()), strict=True)))


def read_shape(folder: Path) -> Shape:
    file = folder / "config.json"
    config = _read_json(file)
    if (kind := config.get("model_type")) != "gpt2":
        raise InputError(f"{file}: the model_type {kind!r} is not supported, only 'gpt2'")
    for name, values in _SUPPORTED.items():
        if config.get(name, values[0]) not in values:
            raise InputError(f"{file}: {name} = {config[name]!r} is not supported")
    try:
        return Shape(
            vocabulary=config["vocab_size"],
            context=config["n_positions"],
            width=config["n_embd"],
            layers=config["n_layer"],
            heads=config["n_head"],
            mlp_width=config.get("n_inner") or 4 * config["n_embd"],
            norm_eps=config.get("layer_norm_epsilon", 1e-5),
        )
    except KeyError as error:
        raise InputError(f"{file} lacks {error}") from None


def checkpoint_files(folder: Path) -> list[Path]:
    """Every file that loading reads."""
    weights = [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not weights[0].is_file() and index.is_file():
        shards = {Path(name).name for name in _read_json(index).get("weight_map", {}).values()}
        weights = [index, *(folder / name for name in sorted(shards))]
    for file in weights:
        if not file.is_file():
            raise InputError(f"{folder} has no {file.name} (pickled weights are never loaded)")
    return [folder / "config.json", *weights, *tokenizer_files(folder)]


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _read_weights(folder: Path, files: list[Path], model: GPT) -> dict[str, Tensor]:
    saved: dict[str, Tensor] = {}
    for file in files:
        if file.suffix == ".safetensors":
            try:
                saved |= {k.removeprefix("transformer."): t for k, t in load_file(file).items()}
            except SafetensorError as error:
                raise InputError(f"cannot read {file}: {error}") from None
    saved = {name: tensor.float() for name, tensor in saved.items() if tensor.is_floating_point()}
    tied = saved.get("wte.weight", saved.get("lm_head.weight"))
    if tied is not None and _read_json(folder / "config.json").get("tie_word_embeddings", True):
        saved = {"wte.weight": tied, "lm_head.weight": tied} | saved
    if f"h.{model.shape.layers}.ln_1.weight" in saved:
        raise InputError(f"{folder} has more blocks than config.json gives")
    state = {}
    for name, expected in model.state_dict().items():
        theirs = re.sub(r"\w+", lambda part: _THEIR_NAMES.get(part[0], part[0]), name)
        tensor = saved.get(theirs)
        if tensor is not None and tensor.dim() == 2 and name.startswith("blocks."):
            tensor = tensor.T.contiguous()  # saved as [in, out]
        if tensor is None or tensor.shape != expected.shape:
            raise InputError(f"{folder} has no tensor {theirs} of the shape that config.json gives")
        state[name] = tensor
    return state
