"""The three ways in which a batch attends. No text sees another's tokens.

`Causal` is for whole texts, `OneToken` for a token that follows a text whose keys and values are
known, and `Paged` for generation. The backend supplies the kernels. The multi-head pass adds
its readout tokens to a `Causal`: see `ReadoutAttention` in inference/multi_head.py.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import backend_for, upload
from gptclf.backends.base import as_mask
from gptclf.model.batch import Batch, Path

_LENGTH_STEP = 16


class Causal(NamedTuple):
    """Each row attends to the rows before it in its text. Only here are texts padded."""

    cells: Tensor  # the padded texts' rows, end to end
    first_cells: Tensor  # [T]: for each row, a cell that holds it
    starts: Tensor  # of the texts among the cells, and the last one's end
    groups: tuple[tuple[int, int], ...]  # so many texts of such a length, the shortest first

    @classmethod
    def of_batch(cls, batch: Batch) -> Causal:
        """Pad every text to the longest, which suits texts that were sorted by length."""
        (texts, length), cells = batch.grid.shape, batch.grid.flatten()
        numbers = torch.arange(len(cells), device=cells.device)
        first_cells = torch.zeros_like(batch.tokens)
        first_cells.scatter_reduce_(0, cells, numbers, "amin", include_self=False)
        starts = torch.arange(texts + 1, dtype=torch.int32, device=cells.device) * length
        return cls(cells, first_cells, starts, ((texts, length),))

    @classmethod
    def of_paths(cls, paths: Sequence[Path], rows: int, device: torch.device) -> Causal:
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

    def attend(self, layer: int, q: Tensor, kv: Tensor, window: int) -> Tensor:
        q, kv = q.index_select(0, self.cells), kv.index_select(0, self.cells)
        attended = backend_for(q.device).causal_attention(q, kv, self.starts, self.groups, window)
        return attended.index_select(0, self.first_cells)


class OneToken:
    """One more token for each of B texts attends to itself, and to its text's keys and values."""

    def __init__(self, batch: Batch, kv: Tensor, dropout: float = 0, first_layer: int = 0) -> None:
        """`kv` is [T, layers, 2, G, D], for the rows of the batch, from `first_layer` on.

        `dropout` hides that share of the tokens from all layers, and of the attention weights.
        """
        _, layers, _, self.kv_heads, head_size = kv.shape
        self.vectors = kv.reshape(-1, head_size)
        heads = torch.arange(2 * self.kv_heads, device=kv.device).view(2, 1, -1, 1)
        self.in_first_layer = (batch.grid[:, None] * (layers * 2 * self.kv_heads) + heads).flatten()
        cells = torch.arange(batch.grid.shape[1], device=kv.device)
        distances = (batch.lengths[:, None] - cells)[:, None, None]  # [B, 1, 1, L]
        hidden = distances == 0
        if dropout:  # never the start token, on which idle heads rest
            hidden |= (torch.rand(hidden.shape, device=kv.device) < dropout) & (cells > 0)
        self.mask = cache(lambda window: as_mask(distances, window).masked_fill(hidden, -torch.inf))
        self.dropout, self.first_layer = dropout, first_layer

    def attend(self, layer: int, q: Tensor, kv: Tensor, window: int) -> Tensor:
        texts, _, head_size = q.shape
        start = (layer - self.first_layer) * 2 * self.kv_heads
        found = self.vectors[start:].index_select(0, self.in_first_layer)
        k, v = found.view(2, texts, self.kv_heads, -1, head_size)
        own_k, own_v = kv[:, :, :, None].float().unbind(1)  # [B, G, 1, D]
        q = q.unflatten(1, (self.kv_heads, -1)) * head_size**-0.5  # [B, G, H / G, D]
        on_itself = (q * own_k).sum(-1, keepdim=True)
        scores = torch.cat([on_itself, q.to(k.dtype) @ k.mT + self.mask(window)], -1)  # fp32
        own, others = F.dropout(scores.softmax(-1), self.dropout).tensor_split([1], -1)
        return torch.addcmul(others.to(v.dtype) @ v, own, own_v).flatten(1, 2)


class Pages(NamedTuple):
    """B sequences that each add Q tokens, on B * Q consecutive rows of a step."""

    blocks: Tensor  # [B, N]: each one's blocks in the KV pool, in order. Spare ones are masked
    positions: Tensor  # [B, Q]


class Paged:
    """Each row writes its key and value into the KV pool, and attends to its sequence's blocks.

    Only the shapes of its tensors decide what it runs, so a CUDA graph can replay it.
    """

    def __init__(self, pool: Sequence[Tensor], slots: Tensor, groups: Sequence[Pages]) -> None:
        """`pool` has [blocks, tokens, 2, G, D] for each layer. `slots` [T] count its tokens."""
        self.pool, self.slots, self.groups = pool, slots, groups
        self.sizes = [group.positions.numel() for group in groups]
        self.backend = backend_for(slots.device)
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, layer: int, q: Tensor, kv: Tensor, window: int) -> Tensor:
        blocks, parts = self.pool[layer], []
        blocks.flatten(0, 1).index_copy_(0, self.slots, kv)
        for at, own in enumerate(q.split_with_sizes(self.sizes) if len(self.sizes) > 1 else [q]):
            table, mask = self.groups[at].blocks, self._mask(at, window)
            parts.append(self.backend.paged_attention(own, blocks, table, mask))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _mask(self, at: int, window: int) -> Tensor:
        if (at, window) not in self._masks:
            blocks, positions = self.groups[at]
            cells = torch.arange(blocks.shape[1] * self.pool[0].shape[1], device=blocks.device)
            self._masks[at, window] = as_mask(positions[:, None, :, None] - cells, window)
        return self._masks[at, window]
