"""What a run would make of a file's texts: their lengths in tokens, and the time to train."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gptclf.backends import DTYPES, backend_for, choose_device, describe_device
from gptclf.data.splits import HELD_OUT_SHARE
from gptclf.model.checkpoint import read_config
from gptclf.model.config import ModelConfig
from gptclf.model.gpt import Block
from gptclf.model.hub import locate_base
from gptclf.model.tokenizer import load_tokenizer
from gptclf.records.classifier import METHODS
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.training.finetune import make_encoding, make_settings

_SAMPLE = 5000  # texts
_FIXED_SECONDS = 17.0  # start-up and the gate
# What passing a token costs, in bare matmuls with the base's weights. See docs/performance.md.
_FROZEN_COST = 1.6


@dataclass(frozen=True)
class Cost:
    median_tokens: int
    longest_tokens: int  # among the texts that were sampled
    max_tokens: int
    cut_share: float
    epochs: int
    seconds: int
    device: str


def estimate(rows: Sequence[Row], config: RunConfig) -> Cost:
    folder = locate_base(config.base, weights=False)
    model, tokenizer = read_config(folder), load_tokenizer(folder)
    encoding = make_encoding(config, model, tokenizer)
    uncut = encoding.model_copy(update={"max_tokens": 100_000})
    sample = random.Random(0).sample(rows, min(len(rows), _SAMPLE))
    lengths = [len(uncut.encode(tokenizer, row.text).tokens) - 1 for row in sample]
    tokens = len(rows) * statistics.mean(min(length, encoding.max_tokens) for length in lengths)
    share = 1 - 2 * HELD_OUT_SHARE
    epochs = make_settings(config, max(1, round(len(rows) * share))).epochs
    method = METHODS[config.method]
    epoch = share * (tokens * method.cost_per_token + len(rows) * method.cost_per_row)
    work = _FROZEN_COST * tokens + epochs * epoch
    device = choose_device(config.device)
    return Cost(
        median_tokens=round(statistics.median(lengths)),
        longest_tokens=max(lengths),
        max_tokens=encoding.max_tokens,
        cut_share=statistics.mean(length > encoding.max_tokens for length in lengths),
        epochs=epochs,
        seconds=round(_FIXED_SECONDS + work * _seconds_for_a_token(model, device)),
        device=describe_device(device),
    )


def _seconds_for_a_token(model: ModelConfig, device: torch.device) -> float:
    """Time one of the base's matmuls here."""
    with torch.device("meta"):
        weights = model.layers * sum(p.numel() for p in Block(model).parameters())
    weight, x = torch.ones(model.mlp_width, model.width), torch.ones(1024, model.width)
    backend, times = backend_for(device), []
    layer = backend.frozen_linear(weight, None, None, DTYPES[backend.training_precision])
    x = x.to(device, layer.dtype)
    for _ in range(8):
        started = time.perf_counter()
        layer(x)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times) / len(x) * weights / weight.numel()
