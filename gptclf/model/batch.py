"""Texts on one token axis, so that no matmul is spent on padding or on the same prefix twice."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import upload

Tokens = Sequence[int]
Path = list[int]  # the rows of one text's tokens, in order


class Batch(NamedTuple):
    """B texts on T rows. Attention is causal, so texts can share the rows of a common prefix."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    grid: Tensor  # [B, L]: each text's rows. Past its end, its last row is repeated
    lengths: Tensor  # [B]

    @classmethod
    def of(
        cls,
        tokens: Tokens,
        positions: Sequence[int],
        paths: Sequence[Path],
        device: torch.device,
        min_length: int = 0,
    ) -> Batch:
        """Upload a batch that was laid out on the host, so that a pass never waits for a GPU."""
        lengths = [len(path) for path in paths]
        fields = tokens, positions, padded(paths, max(min_length, *lengths)), lengths
        return cls._make(upload(values, device) for values in fields)

    @property
    def mask(self) -> Tensor:
        """[B, L]: whether a cell of the grid lies before its text's end."""
        return torch.arange(self.grid.shape[1], device=self.grid.device) < self.lengths[:, None]

    @property
    def last_rows(self) -> Tensor:
        """[B]: the row of each text's last token."""
        return self.grid[:, -1]

    def mean(self, x: Tensor) -> Tensor:
        """Average x [T, W] over each text. The start token is left out, because it is huge."""
        weights = self.mask[:, 1:] / (self.lengths[:, None] - 1)
        return F.embedding_bag(self.grid[:, 1:], x, mode="sum", per_sample_weights=weights)


def pack(texts: Sequence[Tokens], device: torch.device) -> Batch:
    tokens, positions, paths = share_prefixes(texts)
    return Batch.of(tokens, positions, paths, device)


def share_prefixes(texts: Sequence[Tokens]) -> tuple[list[int], list[int], list[Path]]:
    """Build a trie. Return each row's token, each row's position, and each text's rows."""
    rows: dict[tuple[int, int, int], int] = {}  # (the row before, a position, a token) -> its row
    paths = []
    for text in texts:
        row, path = -1, []
        for position, token in enumerate(text):
            row = rows.setdefault((row, position, token), len(rows))
            path.append(row)
        paths.append(path)
    return [token for _, _, token in rows], [position for _, position, _ in rows], paths


def padded(paths: Sequence[Path], width: int) -> list[Path]:
    return [path + path[-1:] * (width - len(path)) for path in paths]


def in_batches(texts: Sequence[Tokens], max_cells: float) -> Iterator[list[int]]:
    """Yield indexes of the texts, in groups whose grids have at most `max_cells`, or one text.

    Texts of about one length go together, and among them those that begin alike.
    """
    group: list[int] = []
    longest = 0
    for index in sorted(range(len(texts)), key=lambda i: (_size_class(texts[i]), texts[i])):
        length = len(texts[index])
        if group and (len(group) + 1) * max(longest, length) > max_cells:
            yield group
            group, longest = [], 0
        group.append(index)
        longest = max(longest, length)
    if group:
        yield group


def _size_class(text: Tokens) -> int:
    return int(math.log(len(text), 1.5))
