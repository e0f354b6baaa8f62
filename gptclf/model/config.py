"""What the decoder can be, and how each model family's config.json and tensors map onto it.

A family is a row of FAMILIES. If it needs arithmetic that the decoder lacks, give ModelConfig a
field whose default is today's behaviour, and read that field in gpt.py. A new mask, such as a
sliding window, belongs in attention.py, `ReadoutAttention` and the backends' kernels. A family's
tokenizer must be byte-level BPE, or tokenizer.py has to learn its kind too.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from gptclf.choices import MODULES

Json = Mapping[str, Any]


class TensorNames(NamedTuple):
    """How a family's checkpoints name and lay out the decoder's tensors."""

    prefix: str  # of the body, in a model that has a head
    renamed: Mapping[str, str]  # from the decoder's words to the checkpoint's
    fused: Mapping[str, tuple[str, ...]]  # projections that the checkpoint saves in parts
    transposed: bool = False  # whether the blocks' projections are saved as [in, out]

    def saved_as(self, name: str) -> list[str]:
        """Return the names of the checkpoint's tensors that, stacked, make one of the decoder's."""
        saved = re.sub(r"\w+", lambda word: self.renamed.get(word[0], word[0]), name)
        for projection, parts in self.fused.items():
            if f".{projection}." in saved:
                return [saved.replace(projection, part) for part in parts]
        return [saved]


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    norm: Literal["layer", "rms"]
    norm_eps: float
    activation: Literal["gelu", "silu"]
    gated_mlp: bool
    biased: tuple[str, ...]  # the projections that have a bias
    tied_embeddings: bool  # whether `out_head` is the token embedding
    tensor_names: TensorNames = field(repr=False)
    learned_positions: bool = False
    rope_frequencies: tuple[float, ...] = ()
    qk_norm: bool = False

    def hashed_settings(self) -> list[object]:
        """Return all that decides the output and that the tensors' names and shapes do not show.

        Stores hold hashes of these. So a new field counts only where it is not at its default, and
        the activation only where it is not the usual one for the kind of MLP.
        """
        first = ["heads", "kv_heads", "norm_eps", "rope_frequencies"]
        defaults = {one.name: one.default for one in fields(self)}
        defaults["activation"] = "silu" if self.gated_mlp else "gelu"
        later = [
            {name: getattr(self, name)}
            for name, default in defaults.items()
            if name not in (*first, *_SHOWN_BY_TENSORS) and getattr(self, name) != default
        ]
        return [*(getattr(self, name) for name in first), *later]


_SHOWN_BY_TENSORS = (
    "vocab_size", "context", "width", "layers", "head_size", "mlp_width", "norm", "gated_mlp",
    "biased", "tied_embeddings", "tensor_names", "learned_positions", "qk_norm",
)  # fmt: skip

_GPT2_NAMES = TensorNames(
    prefix="transformer",
    renamed={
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
    },
    fused={},
    transposed=True,
)
_LLAMA_NAMES = TensorNames(
    prefix="model",
    renamed={
        "token_embedding": "embed_tokens",
        "blocks": "layers",
        "attn_norm": "input_layernorm",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "attn_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp_out": "mlp.down_proj",
        "final_norm": "norm",
        "out_head": "lm_head",
    },
    fused={
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "mlp_in": ("mlp.gate_proj", "mlp.up_proj"),
    },
)


def _gpt2(saved: Json) -> ModelConfig:
    _require(saved, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    _require(saved, "scale_attn_weights", True)
    _require(saved, "scale_attn_by_inverse_layer_idx", False)
    _require(saved, "add_cross_attention", False)
    return ModelConfig(
        vocab_size=saved["vocab_size"],
        context=saved["n_positions"],
        width=saved["n_embd"],
        layers=saved["n_layer"],
        heads=saved["n_head"],
        kv_heads=saved["n_head"],
        head_size=saved["n_embd"] // saved["n_head"],
        mlp_width=saved.get("n_inner") or 4 * saved["n_embd"],
        norm="layer",
        norm_eps=saved.get("layer_norm_epsilon", 1e-5),
        activation="gelu",
        gated_mlp=False,
        biased=MODULES,
        tied_embeddings=saved.get("tie_word_embeddings", True),
        tensor_names=_GPT2_NAMES,
        learned_positions=True,
    )


def _llama(saved: Json, **differences: Any) -> ModelConfig:
    _require(saved, "hidden_act", "silu")
    _require(saved, "use_sliding_window", False)
    _require(saved, "partial_rotary_factor", 1, None)
    heads = saved["num_attention_heads"]
    head_size = saved.get("head_dim") or saved["hidden_size"] // heads
    biased = ["qkv", "attn_out"] if saved.get("attention_bias") else []
    biased += ["mlp_in", "mlp_out"] if saved.get("mlp_bias") else []
    llama = ModelConfig(
        vocab_size=saved["vocab_size"],
        context=saved["max_position_embeddings"],
        width=saved["hidden_size"],
        layers=saved["num_hidden_layers"],
        heads=heads,
        kv_heads=saved.get("num_key_value_heads") or heads,
        head_size=head_size,
        mlp_width=saved["intermediate_size"],
        norm="rms",
        norm_eps=saved.get("rms_norm_eps", 1e-6),
        activation="silu",
        gated_mlp=True,
        biased=tuple(biased),
        tied_embeddings=saved.get("tie_word_embeddings", False),
        tensor_names=_LLAMA_NAMES,
        rope_frequencies=_rope_frequencies(saved, head_size),
    )
    return replace(llama, **differences)


FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": partial(_llama, biased=("qkv",)),
    "qwen3": partial(_llama, qk_norm=True),
}


def parse_config(saved: Json) -> ModelConfig:
    """Raise ValueError for what is not supported, and KeyError for what is missing."""
    if (family := saved.get("model_type")) not in FAMILIES:
        raise ValueError(f"model_type = {family!r} is not supported, only {', '.join(FAMILIES)}")
    _require(saved, "quantization_config", None)
    return FAMILIES[family](saved)


def _require(saved: Json, name: str, *supported: object) -> None:
    """A missing setting is taken to have the first of the supported values."""
    if saved.get(name, supported[0]) not in supported:
        raise ValueError(f"{name} = {saved[name]!r} is not supported")


def _rope_frequencies(saved: Json, head_size: int) -> tuple[float, ...]:
    """They are in radians for each position. Before transformers 5 the key was `rope_scaling`."""
    rope = saved.get("rope_parameters") or saved.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"rope_type = {kind!r} is not supported")
    _require(rope, "partial_rotary_factor", 1)
    theta = rope.get("rope_theta") or saved.get("rope_theta") or 10000.0
    frequencies = [theta ** (-at / head_size) for at in range(0, head_size, 2)]
    if kind == "llama3":  # slow waves are stretched by `factor`, quick ones kept, others between
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        for at, frequency in enumerate(frequencies):
            turns = rope["original_max_position_embeddings"] * frequency / math.tau
            kept = min(max((turns - low) / (high - low), 0), 1)
            frequencies[at] *= kept + (1 - kept) / rope["factor"]
    # They are rounded to fp32, so that the base's hash does not depend on a platform's last bit.
    return tuple(torch.tensor(frequencies, dtype=torch.float32).tolist())
