"""What the decoder can be, and how each model family's config.json and tensors map onto it.

A family is a row of FAMILIES. If it needs arithmetic that the decoder lacks, give ModelConfig a
field whose default is today's behaviour, and read that field in gpt.py. A new mask belongs in
attention.py, `ReadoutAttention` and the backends' kernels, beside the sliding window.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor

from gptclf.choices import MODULES
from gptclf.model.rotary import Frequencies, frequencies_of

Json = Mapping[str, Any]


class TensorNames(NamedTuple):
    """How a family's checkpoints name and lay out the decoder's tensors."""

    prefix: str  # of the body, in a model that has a head
    renamed: Mapping[str, str]  # from the decoder's words to the checkpoint's
    fused: Mapping[str, tuple[str, ...]]  # projections that the checkpoint saves in parts
    transposed: bool = False  # whether the blocks' projections are saved as [in, out]

    def laid_out(self, name: str, tensor: Tensor) -> Tensor:
        """Turn one of the decoder's tensors to the checkpoint's layout, or back."""
        return tensor.t() if self.transposed and name.startswith("blocks.") else tensor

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
    rope_frequencies: Frequencies = ()
    qk_norm: bool = False
    window: int = 0  # how many tokens a token sees in the `windowed_layers`, itself included
    windowed_layers: tuple[int, ...] = ()
    window_rope_frequencies: Frequencies = ()  # if those layers have their own
    # LongRoPE turns every position of a text by other frequencies, once it has more tokens.
    long_rope_after: int = 0
    long_rope_frequencies: Frequencies = ()
    rope_scale: float = 1.0  # of the rotated channels
    query_scale: float = 1.0  # on top of the usual one by the head's size
    embedding_scale: float = 1.0
    norm_offset: bool = False  # whether one is added to each norm's weights
    post_norms: bool = False  # whether the outputs of attention and the MLP are normalized too

    def window_of(self, layer: int) -> int:
        """Return how many tokens a token sees there, or 0 for all before it."""
        return self.window if layer in self.windowed_layers else 0

    @property
    def short_context(self) -> int:
        """The longest text that has the usual rotary frequencies. Classifiers stay within it."""
        return min(self.long_rope_after or self.context, self.context)

    @property
    def kv_size(self) -> int:
        """The number of values in one token's keys and values, over all layers."""
        return self.layers * 2 * self.kv_heads * self.head_size

    @property
    def block_size(self) -> int:
        """The number of weights in one block's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (attention + (3 if self.gated_mlp else 2) * self.mlp_width)

    @property
    def size(self) -> int:
        """The number of weights in the blocks and the vocabulary's tables."""
        tables = (1 if self.tied_embeddings else 2) * self.vocab_size * self.width
        return self.layers * self.block_size + tables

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
_PHI3_NAMES = TensorNames(
    prefix="model",
    renamed={**_LLAMA_NAMES.renamed, "qkv": "self_attn.qkv_proj", "mlp_in": "mlp.gate_up_proj"},
    fused={},
)
_GEMMA3_NAMES = _LLAMA_NAMES._replace(
    renamed={
        **_LLAMA_NAMES.renamed,
        "attn_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    }
)
# What transformers assumes. Gemma's own files leave many of these out.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
    "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "tie_word_embeddings": True,
    "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
}  # fmt: skip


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
    rope = _rope(saved)
    if "phi3" not in saved["model_type"]:  # transformers' other families rotate every channel
        _require(rope, "partial_rotary_factor", 1)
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
        rope_frequencies=frequencies_of(rope, head_size),
    )
    if rope["rope_type"] == "longrope":
        short = rope["original_max_position_embeddings"]
        stretch = max(rope.get("factor") or llama.context / short, 1)
        llama = replace(
            llama,
            long_rope_after=short,
            long_rope_frequencies=frequencies_of(rope, head_size, "long_factor"),
            rope_scale=rope.get("attention_factor")
            or _rounded((1 + math.log(stretch, short)) ** 0.5),
        )
    return replace(llama, **differences)


def _mistral(saved: Json, **differences: Any) -> ModelConfig:
    saved = {"num_key_value_heads": 8, "sliding_window": 4096, **saved}
    return _windowed(
        _llama(saved, **differences), saved["sliding_window"], saved.get("layer_types")
    )


def _phi3(saved: Json) -> ModelConfig:
    defaults = {"num_key_value_heads": None, "sliding_window": None, "rms_norm_eps": 1e-5}
    rope = _rope(saved)
    if rope["rope_type"] in ("su", "yarn"):  # its first releases' names for LongRoPE
        rope["rope_type"] = "longrope"
    rope["original_max_position_embeddings"] = saved.get("original_max_position_embeddings", 4096)
    return _mistral({**defaults, **saved, "rope_parameters": rope}, tensor_names=_PHI3_NAMES)


def _gemma3(saved: Json) -> ModelConfig:
    saved = {**_GEMMA3_DEFAULTS, **saved, "hidden_act": "silu", "model_type": "gemma3_text"}
    _require(saved, "hidden_activation", "gelu_pytorch_tanh")
    _require(saved, "use_bidirectional_attention", False, None)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        _require(saved, cap, None)
    ropes = saved.get("rope_parameters") or {}
    local = {"rope_theta": saved["rope_local_base_freq"], **ropes.get("sliding_attention", {})}
    gemma = _llama(
        {**saved, "rope_parameters": ropes.get("full_attention")},
        tensor_names=_GEMMA3_NAMES,
        activation="gelu",
        qk_norm=True,
        window_rope_frequencies=frequencies_of(_rope({"rope_scaling": local}), saved["head_dim"]),
        query_scale=_rounded((saved["head_dim"] / saved["query_pre_attn_scalar"]) ** 0.5),
        embedding_scale=_rounded(saved["hidden_size"] ** 0.5),
        norm_offset=True,
        post_norms=True,
    )
    kinds = saved.get("layer_types") or [
        "sliding_attention" if (layer + 1) % saved["sliding_window_pattern"] else "full_attention"
        for layer in range(gemma.layers)
    ]
    return _windowed(gemma, saved["sliding_window"], kinds)


FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": partial(_llama, biased=("qkv",)),
    "qwen3": partial(_llama, qk_norm=True),
    "mistral": _mistral,
    "phi3": _phi3,
    "gemma3_text": _gemma3,
    "gemma3": lambda saved: _gemma3(saved["text_config"]),  # without its vision tower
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


def _rope(saved: Json) -> dict[str, Any]:
    """Gather the rotary settings, which lay in several keys before transformers 5."""
    rope = saved.get("rope_parameters") or saved.get("rope_scaling") or {}
    defaults = {"rope_theta": 10000.0, "partial_rotary_factor": 1}
    found = {key: rope.get(key) or saved.get(key) or value for key, value in defaults.items()}
    return {"rope_type": rope.get("type", "default"), **rope, **found}


def _windowed(config: ModelConfig, window: int | None, kinds: list[str] | None) -> ModelConfig:
    """With no `kinds` of layer, every one has the window."""
    if not window:
        return config
    layers = [n for n in range(config.layers) if not kinds or kinds[n] == "sliding_attention"]
    return replace(config, window=window, windowed_layers=tuple(layers))


def _rounded(value: float) -> float:
    """Keep a platform's last bit out of the base's hash."""
    return round(value, 9)
