"""The three ways in which a batch attends. No text sees another's tokens.

`Causal` is for whole texts, `OneToken` for a token that follows a text whose keys and values are
known, and `Cached` for generation. The backend supplies the kernels. The multi-head pass adds
its readout tokens to a `Causal`: see `ReadoutAttention` in inference/multi_head.py.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import backend_for, upload
from gptclf.model.batch import Batch, Path

_LENGTH_STEP = 16


class Causal(NamedTuple):
    """Each row attends to the rows before it in its text. Only here are texts padded."""

    cells: Tensor  # the padded texts' rows, end to end
    first_cells: Tensor  # [T]: for each row, a cell that holds it
    starts: Tensor  # of the texts among the cells, and the last one's end
    groups: tuple[tuple[int, int], ...]  # so many texts of such a length, the shortest first

    @classmethod
    def of_batch(cls, batch: Batch) -> "Causal":
        """Pad every text to the longest, which suits texts that were sorted by length."""
        (texts, length), cells = batch.grid.shape, batch.grid.flatten()
        numbers = torch.arange(len(cells), device=cells.device)
        first_cells = torch.zeros_like(batch.tokens)
        first_cells.scatter_reduce_(0, cells, numbers, "amin", include_self=False)
        starts = torch.arange(texts + 1, dtype=torch.int32, device=cells.device) * length
        return cls(cells, first_cells, starts, ((texts, length),))

    @classmethod
    def of_paths(cls, paths: Sequence[Path], rows: int, device: torch.device) -> "Causal":
        """Pad each text to a multiple of 16, so that its sums do not depend on its neighbours."""
        cells: list[int] = []
        first_cells, starts = [0] * rows, [0]
        for path in sorted(paths, key=len):
            for cell, row in enumerate(path, len(cells)):
                first_cells[row] = cell
            cells += path + [0] * (-len(path) % _LENGTH_STEP)
            starts.append(len(cells))
        lengths = Counter(end - start for start, end in pairwise(starts))
        return cls(
            cells=upload(cells, device),
            first_cells=upload(first_cells, device),
            starts=upload(torch.tensor(starts, dtype=torch.int32), device),
            groups=tuple((count, length) for length, count in lengths.items()),
        )

    def attend(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        q, kv = q.index_select(0, self.cells), kv.index_select(0, self.cells)
        attended = backend_for(q.device).causal_attention(q, kv, self.starts, self.groups)
        return attended.index_select(0, self.first_cells)


class OneToken:
    """One more token for each of B texts attends to itself, and to its text's keys and values."""

    def __init__(self, batch: Batch, kv: Tensor, dropout: float) -> None:
        """`kv` is [T, layers, 2, G, D], for the rows of the batch."""
        _, layers, _, self.kv_heads, head_size = kv.shape
        self.vectors = kv.reshape(-1, head_size)
        heads = torch.arange(2 * self.kv_heads, device=kv.device).view(2, 1, -1, 1)
        self.in_first_layer = (batch.grid[:, None] * (layers * 2 * self.kv_heads) + heads).flatten()
        self.mask = torch.where(batch.mask, 0.0, -torch.inf)[:, None, None]  # [B, 1, 1, L]
        self.dropout = dropout

    def attend(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        texts, _, head_size = q.shape
        found = self.vectors[layer * 2 * self.kv_heads :].index_select(0, self.in_first_layer)
        k, v = found.view(2, texts, self.kv_heads, -1, head_size)
        own_k, own_v = kv[:, :, :, None].float().unbind(1)  # [B, G, 1, D]
        q = q.unflatten(1, (self.kv_heads, -1)) * head_size**-0.5  # [B, G, H / G, D]
        on_itself = (q * own_k).sum(-1, keepdim=True)
        scores = torch.cat([on_itself, q.to(k.dtype) @ k.mT + self.mask], -1)  # fp32
        own, others = F.dropout(scores.softmax(-1), self.dropout).tensor_split([1], -1)
        return torch.addcmul(others.to(v.dtype) @ v, own, own_v).flatten(1, 2)


class Cached(NamedTuple):
    """Each sequence appends its new keys and values to its KV cache, and attends to all of it."""

    caches: Sequence[Tensor]  # each [layers, 2, G, capacity, D]
    offsets: Sequence[int]  # how many tokens each holds
    lengths: Sequence[int]  # how many are added

    def attend(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        attention, parts, row = backend_for(q.device).attention, [], 0
        for cache, offset, length in zip(self.caches, self.offsets, self.lengths, strict=True):
            rows, end = slice(row, row + length), offset + length
            cache[layer, :, :, offset:end] = kv[rows].permute(1, 2, 0, 3)
            k, v = cache[layer, :, None, :, :end]
            mask = None
            if offset and length > 1:
                mask = q.new_ones(length, end, dtype=torch.bool).tril(offset)
            parts.append(attention(q[None, rows].transpose(1, 2), k, v, mask, offset == 0)[0])
            row += length
        return torch.cat(parts, 1).transpose(0, 1)
