"""How each supported architecture's config and tensor names map onto the one decoder."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from gptclf.choices import MODULES
from gptclf.model.gpt import Shape

Config = Mapping[str, Any]

# What each setting may be. A missing one means the first value.
_GPT2_SETTINGS: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (None,),
}
_LLAMA_SETTINGS: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu",),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
}
_GPT2_NAMES = {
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
_LLAMA_NAMES = {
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
}
_LLAMA_FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp_in": ("mlp.gate_proj", "mlp.up_proj"),
}


def shape_of(config: Config) -> Shape:
    """Raises ValueError for what is not supported, and KeyError for what is missing."""
    kind = config.get("model_type")
    if kind not in ("gpt2", "llama", "qwen2", "qwen3"):
        raise ValueError(f"model_type = {kind!r} is not supported, only gpt2, llama, qwen2, qwen3")
    for name, values in (_GPT2_SETTINGS if kind == "gpt2" else _LLAMA_SETTINGS).items():
        if config.get(name, values[0]) not in values:
            raise ValueError(f"{name} = {config[name]!r} is not supported")
    return _gpt2_shape(config) if kind == "gpt2" else _llama_shape(config)


def saved_names(shape: Shape, name: str) -> list[str]:
    """The checkpoint's tensors that, stacked, make one of ours."""
    names = _LLAMA_NAMES if shape.llama else _GPT2_NAMES
    saved = re.sub(r"\w+", lambda part: names.get(part[0], part[0]), name)
    for ours, parts in _LLAMA_FUSED.items():
        if f".{ours}." in saved:
            return [saved.replace(ours, part) for part in parts]
    return [saved]


def _gpt2_shape(config: Config) -> Shape:
    return Shape(
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        width=config["n_embd"],
        layers=config["n_layer"],
        heads=config["n_head"],
        kv_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        mlp_width=config.get("n_inner") or 4 * config["n_embd"],
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        biased=MODULES,
    )


def _llama_shape(config: Config) -> Shape:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    biased = ["qkv", "attn_out"] if config.get("attention_bias") else []
    biased += ["mlp_in", "mlp_out"] if config.get("mlp_bias") else []
    return Shape(
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        mlp_width=config["intermediate_size"],
        norm_eps=config.get("rms_norm_eps", 1e-6),
        biased=("qkv",) if config["model_type"] == "qwen2" else tuple(biased),
        frequencies=_frequencies(config, head_size),
        qk_norm=config["model_type"] == "qwen3",
    )


def _frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    """In radians for each position. Configs before transformers 5 use the second spelling."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"rope_type = {kind!r} is not supported")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    frequencies = [theta ** (-at / head_size) for at in range(0, head_size, 2)]
    if kind == "llama3":  # slow waves are stretched by `factor`, quick ones kept, others between
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        for at, frequency in enumerate(frequencies):
            turns = rope["original_max_position_embeddings"] * frequency / math.tau
            kept = min(max((turns - low) / (high - low), 0), 1)
            frequencies[at] *= kept + (1 - kept) / rope["factor"]
    # Rounded to fp32, so that the base's hash does not depend on a platform's last bit.
    return tuple(torch.tensor(frequencies, dtype=torch.float32).tolist())
