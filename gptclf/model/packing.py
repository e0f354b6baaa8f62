"""Texts on one token axis, so that no projection is spent on padding or on the same work twice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model.device import upload

Tokens = Sequence[int]

# Enough rows for the products to reach their peak rate, and few enough to stay in a CPU's cache.
TOKENS_PER_PASS = {"cpu": 2048, "cuda": 16384}
# In int8 a shared pass has fp32 activations. After an early exit, this still leaves enough rows.
ROWS_PER_BULK_PASS = {"cpu": 1024, "cuda": 16384}
# A served pass is smaller, because its answers wait for it.
ROWS_PER_SHARED_PASS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class Layout:
    """Where the tokens of B texts lie on the token axis.

    Attention is causal, so texts that begin alike share the rows of their common beginning.
    """

    grid: Tensor  # [B, L]: each token's row. Past a text's end, its last row is repeated
    lengths: Tensor  # [B]
    rows: int  # T

    @cached_property
    def cells(self) -> Tensor:
        """[T]: for each row, its first place in the flattened grid. A spare row gets 0."""
        places = torch.arange(self.grid.numel(), device=self.grid.device)
        first = places.new_zeros(self.rows)
        return first.scatter_reduce_(0, self.grid.flatten(), places, "amin", include_self=False)

    @cached_property
    def positions(self) -> Tensor:
        """[T]"""
        return self.cells % self.grid.shape[1]

    @property
    def inside(self) -> Tensor:
        """[B, L]: whether a cell is before its text's end."""
        return torch.arange(self.grid.shape[1], device=self.grid.device) < self.lengths[:, None]

    @property
    def last(self) -> Tensor:
        """[B]: the row of each text's last token."""
        return self.grid[:, -1]

    def mean(self, x: Tensor) -> Tensor:
        """[T, W] -> [B, W]. The first token is left out: all texts share it, and it is huge."""
        return F.embedding_bag(self.grid[:, 1:], x, mode="sum", per_sample_weights=self._shares)

    @cached_property
    def _shares(self) -> Tensor:
        return self.inside[:, 1:] / (self.lengths[:, None] - 1)


def pack(texts: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Layout]:
    """Token ids [T], and their layout."""
    tokens, paths = trie(texts)
    lengths = [len(text) for text in texts]
    grid = upload(as_grid(paths, max(lengths)), device)
    return upload(tokens, device), Layout(grid, upload(lengths, device), len(tokens))


def trie(texts: Sequence[Tokens]) -> tuple[list[int], list[list[int]]]:
    """Each row's token, and each text's rows."""
    rows: dict[tuple[int, int], int] = {}  # (the row before, a token) -> its row
    paths = []
    for text in texts:
        row = -1
        paths.append([row := rows.setdefault((row, token), len(rows)) for token in text])
    return [token for _, token in rows], paths


def as_grid(paths: Sequence[list[int]], width: int) -> list[list[int]]:
    return [path + path[-1:] * (width - len(path)) for path in paths]


def passes(texts: Sequence[Tokens], most: float) -> Iterator[list[int]]:
    """Indexes of the texts, in groups whose grids have at most `most` cells, or one text.

    Texts of about one length go together, and among them those that begin alike.
    """
    group: list[int] = []
    longest = 0
    for index in sorted(range(len(texts)), key=lambda i: (_size_class(texts[i]), texts[i])):
        length = len(texts[index])
        if group and (len(group) + 1) * max(longest, length) > most:
            yield group
            group, longest = [], 0
        group.append(index)
        longest = max(longest, length)
    if group:
        yield group


def _size_class(text: Tokens) -> int:
    return int(math.log(len(text), 1.5))
