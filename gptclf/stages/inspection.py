"""The lengths in tokens that a run would find for a file's texts."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gptclf.model.checkpoint import read_config
from gptclf.model.hub import locate_base
from gptclf.model.tokenizer import load_tokenizer
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.training.finetune import make_encoding

_SAMPLE = 5000  # texts


@dataclass(frozen=True)
class Lengths:
    median_tokens: int
    longest_tokens: int  # among the texts that were sampled
    max_tokens: int
    cut_share: float


def text_lengths(rows: Sequence[Row], config: RunConfig) -> Lengths:
    folder = locate_base(config.base, weights=False)
    tokenizer = load_tokenizer(folder)
    encoding = make_encoding(config, read_config(folder), tokenizer)
    uncut = encoding.model_copy(update={"max_tokens": 100_000})
    sample = random.Random(0).sample(rows, min(len(rows), _SAMPLE))
    lengths = [len(uncut.encode(tokenizer, row.text).tokens) - 1 for row in sample]
    return Lengths(
        median_tokens=round(statistics.median(lengths)),
        longest_tokens=max(lengths),
        max_tokens=encoding.max_tokens,
        cut_share=statistics.mean(length > encoding.max_tokens for length in lengths),
    )
