"""Texts on one token axis, so that no projection is spent on padding or on the same work twice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

Tokens = Sequence[int]

# Enough rows for the products to reach their peak rate, and few enough to stay in a CPU's cache.
TOKENS_PER_PASS = {"cpu": 2048, "cuda": 16384}
# A served pass is smaller: its mask grows with the square of its rows, and its answers wait for it.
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
        """[T]: for each row, its first place in the flattened grid."""
        places = torch.arange(self.grid.numel(), device=self.grid.device)
        first = places.new_empty(self.rows)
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


def pack(texts: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Layout]:
    """Token ids [T], and their layout."""
    rows: dict[tuple[int, int], int] = {}  # (the row before, a token) -> its row
    longest = max(map(len, texts))
    grid = []
    for text in texts:
        row = -1
        line = [row := rows.setdefault((row, token), len(rows)) for token in text]
        grid.append(line + [row] * (longest - len(text)))
    tokens = torch.tensor([token for _, token in rows], device=device)
    lengths = torch.tensor([len(text) for text in texts], device=device)
    return tokens, Layout(torch.tensor(grid, device=device), lengths, len(rows))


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
