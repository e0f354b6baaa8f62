"""Texts laid end to end on one token axis, so that no product is spent on padding."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

Tokens = Sequence[int]

# Enough rows for the products to reach their peak rate, and few enough to stay in a CPU's cache.
TOKENS_PER_PASS = {"cpu": 1024, "cuda": 16384}


def pack(
    sequences: Sequence[Tokens], device: torch.device, offsets: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Token ids [T] and positions [T]. A sequence's positions start at its offset."""
    starts = offsets or [0] * len(sequences)
    tokens = [token for sequence in sequences for token in sequence]
    positions = [p for s, at in zip(sequences, starts, strict=True) for p in range(at, at + len(s))]
    return torch.tensor(tokens, device=device), torch.tensor(positions, device=device)


def equal_runs(x: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Views [n, length, ...] of x [T, ...], one for each run of n equally long sequences."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    parts = x.split([n * length for n, length in runs])
    return [part.unflatten(0, run) for part, run in zip(parts, runs, strict=True)]


def passes(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Indexes of the sequences, shortest first, in groups of about one pass's worth of tokens."""
    group: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and tokens + lengths[index] > TOKENS_PER_PASS[device.type]:
            yield group
            group, tokens = [], 0
        group.append(index)
        tokens += lengths[index]
    if group:
        yield group
