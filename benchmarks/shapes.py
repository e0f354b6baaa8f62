"""Bases with a real model's shape and random bf16 weights, which need no download."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

from gptclf.data.reader import SAMPLE

_LLAMA = {"model_type": "llama", "num_attention_heads": 32, "max_position_embeddings": 8192}
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 2000},
    "gpt2": {"model_type": "gpt2"},
    "1.7b": _LLAMA  # SmolLM2's
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    | {"vocab_size": 49152, "tie_word_embeddings": True},
    "8b": _LLAMA  # Llama 3.1's
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"vocab_size": 128256, "num_key_value_heads": 8},
}


def save_random_base(folder: Path, shape: str, device: torch.device) -> None:
    """Write a block at a time, so that the model is never whole in memory."""
    bpe = ByteLevelBPETokenizer()
    bpe.train([str(SAMPLE)], 2000, 1, show_progress=False, special_tokens=["<|endoftext|>"])
    bpe.save(str(folder / "tokenizer.json"))
    config = transformers.AutoConfig.for_model(**SHAPES[shape], bos_token_id=0, eos_token_id=0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    torch.manual_seed(0)

    def filled(name: str, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty_like(like, device=device)
        if like.dim() == 1:
            return tensor.fill_(name.endswith("weight")).cpu()
        return tensor.uniform_(-0.035, 0.035).cpu()

    files: dict[str, str] = {}
    blocks = groupby(model.named_parameters(), lambda named: named[0].split(".")[:3])
    for number, (_, block) in enumerate(blocks):
        tensors = {name: filled(name, like) for name, like in block}
        save_file(tensors, folder / (file := f"model-{number}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
