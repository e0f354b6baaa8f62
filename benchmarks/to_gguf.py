"""Converts a checkpoint for llama.cpp, so that generation.py can time it on the same weights."""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path


def as_gguf(folder: Path, dtype: str, cache: Path) -> Path:
    """Convert a Llama, unless that was done. Ids go in and come out, so it has no vocabulary."""
    import torch
    from safetensors.torch import load_file

    shards = sorted(folder.glob("model*.safetensors"))
    source = [(str(f.resolve()), f.stat().st_mtime_ns) for f in [folder / "config.json", *shards]]
    file = cache / f"{hashlib.sha256(repr(source).encode()).hexdigest()[:16]}-{dtype}.gguf"
    if file.is_file():
        return file
    config = json.loads((folder / "config.json").read_bytes())
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaled = rotary.get("rope_type", rotary.get("type", "default")) != "default"
    saved = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    in_bf16 = all(tensor.dtype == torch.bfloat16 for tensor in saved.values())
    if config["model_type"] != "llama" or scaled or not in_bf16:
        sys.exit("llama.cpp is only timed on a Llama in bf16 with no rotary scaling: see --peers")

    gguf, unfinished = import_module("gguf"), file.with_suffix(".part")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(layers)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base((config | rotary).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in saved.items():
        if ".q_proj." in name or ".k_proj." in name:
            # The checkpoint rotates a head's first half with its second, and llama.cpp neighbours.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.dim() == 1:
            writer.add_tensor(renamed, tensor.float().numpy())
        elif dtype == "f16":
            writer.add_tensor(renamed, tensor.half().numpy())
        else:
            bits = tensor.view(torch.int16).numpy()
            writer.add_tensor(renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    cache.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.rename(file)
