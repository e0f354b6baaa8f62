"""The ways in which a block can attend. No text ever sees another's tokens."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model.device import tuned, upload
from gptclf.model.packing import Layout

_LINE_STEP = 16
_QUERY_BLOCK = 32


def causal(layout: Layout, q: Tensor, kv: Tensor) -> Tensor:
    """Whole texts. Only here do they take the shape of the grid, where padding comes last."""
    cells, shape = layout.grid.flatten(), layout.grid.shape
    q, kv = (x.index_select(0, cells).unflatten(0, shape) for x in (q, kv))
    return _along(q, kv).index_select(0, layout.cells)


def _along(q: Tensor, kv: Tensor) -> Tensor:
    """Causal attention on a grid: q [B, L, H, D] and kv [B, L, 2, G, D] -> [B * L, H, D]."""
    texts, length = q.shape[:2]
    q, (k, v) = q.transpose(1, 2), kv.permute(2, 0, 3, 1, 4)  # [B, H or G, L, D]
    if q.is_cpu and q.dtype == torch.bfloat16:
        grouped = q.reshape(texts * k.shape[1], -1, q.shape[-1])
        mask = _future(q).repeat(q.shape[1] // k.shape[1], 1)
        attended = _by_products(grouped, k.flatten(0, 1), v.flatten(0, 1), mask).view(q.shape)
    elif q.is_cpu and not q.requires_grad and length > 2 * _QUERY_BLOCK:
        return _in_blocks(q, k, v)
    else:
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return attended.transpose(1, 2).flatten(0, 1)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A few queries at a time, because the CPU's kernel also multiplies the keys that it masks."""
    future, parts = _future(q), []
    for start in range(0, len(future), _QUERY_BLOCK):
        own, seen = slice(start, start + _QUERY_BLOCK), slice(start + _QUERY_BLOCK)
        attended = F.scaled_dot_product_attention(
            q[:, :, own], k[:, :, seen], v[:, :, seen], future[own, seen], enable_gqa=True
        )
        parts.append(attended.transpose(1, 2))
    return torch.cat(parts, 1).flatten(0, 1)


def _future(q: Tensor) -> Tensor:
    return q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)


def masked(visible: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """Any rows of one axis. `visible` is [queries, keys]."""
    q, (k, v) = q.transpose(0, 1)[None], kv.permute(1, 2, 0, 3)[:, None]
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)


class Lines(NamedTuple):
    """Causal attention along lines of rows, which may share their beginnings.

    Lines are padded to a multiple of 16 and attend in groups of one length. In fp32, a row's sums
    then come in one order whatever else is in the batch.
    """

    cells: Tensor  # the lines' rows, end to end
    back: Tensor  # for each row, one of its cells
    groups: tuple[tuple[int, int], ...]  # so many lines of such a length, the shortest first
    starts: Tensor | None  # of the lines, and the last one's end, if one kernel can take them all

    @classmethod
    def of(cls, lines: Sequence[list[int]], rows: int, device: torch.device) -> "Lines":
        cells: list[int] = []
        back, starts = [0] * rows, [0]
        for line in sorted(lines, key=len):
            for cell, row in enumerate(line, len(cells)):
                back[row] = cell
            cells += line + [0] * (-len(line) % _LINE_STEP)
            starts.append(len(cells))
        lengths = Counter(end - start for start, end in pairwise(starts))
        groups = tuple((count, length) for length, count in lengths.items())
        ragged = upload(torch.tensor(starts, dtype=torch.int32), device) if tuned(device) else None
        return cls(upload(cells, device), upload(back, device), groups, ragged)

    def attend(self, q: Tensor, kv: Tensor) -> Tensor:
        q, kv = q.index_select(0, self.cells), kv.index_select(0, self.cells)
        if len(self.groups) == 1:
            attended = _along(q.unflatten(0, self.groups[0]), kv.unflatten(0, self.groups[0]))
        elif self.starts is not None and q.dtype == torch.bfloat16:
            attended = _ragged(q, kv, self.starts, self.groups[-1][1])
        else:
            sizes = [lines * length for lines, length in self.groups]
            parts = zip(self.groups, q.split(sizes), kv.split(sizes), strict=True)
            attended = torch.cat(
                [_along(a.unflatten(0, n), b.unflatten(0, n)) for n, a, b in parts]
            )
        return attended.index_select(0, self.back)


def _ragged(q: Tensor, kv: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Flash attention over lines of any lengths. Without the window it would also look ahead."""
    from torch.nn.attention.varlen import varlen_attn

    k, v = kv.repeat_interleave(q.shape[1] // kv.shape[2], 2).unbind(1)
    attended = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0))
    assert isinstance(attended, Tensor)
    return attended


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """In bf16 on a CPU, this is twice as quick as the fused kernel, and more so backwards."""
    scores = torch.baddbmm(mask, q, k.mT, alpha=q.shape[-1] ** -0.5)
    return scores.softmax(-1, torch.float32).to(v.dtype) @ v


def cached(
    caches: Sequence[Tensor], offsets: Sequence[int], lengths: Sequence[int], q: Tensor, kv: Tensor
) -> Tensor:
    """Sequences that go on from `offsets`, each with a cache [2, G, capacity, D] to extend."""
    parts = []
    for cache, at, queries, new in zip(
        caches, offsets, q.split(list(lengths)), kv.split(list(lengths)), strict=True
    ):
        end = at + len(new)
        cache[:, :, at:end] = new.permute(1, 2, 0, 3)
        k, v = cache[:, None, :, :end]
        mask = q.new_ones(len(new), end, dtype=torch.bool).tril(at) if 0 < at < end - 1 else None
        attended = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], k, v, mask, is_causal=at == 0, enable_gqa=True
        )
        parts.append(attended[0])
    return torch.cat(parts, 1).transpose(0, 1)


class OneToken:
    """One token for each of B texts attends to itself, and to kept keys and values."""

    def __init__(self, grid: Tensor, visible: Tensor, kept: Tensor, dropout: float) -> None:
        """`kept` is [T, layers, 2, G, D]. `grid` [B, L] has its rows, and `visible` masks them."""
        _, layers, _, self.groups, size = kept.shape
        self.kept = kept.reshape(-1, size)
        heads = torch.arange(2 * self.groups, device=grid.device).view(2, 1, -1, 1)
        self.first_layer = (grid[:, None] * (layers * 2 * self.groups) + heads).flatten()
        self.mask = torch.where(visible, 0.0, -torch.inf)[:, None, None]  # [B, 1, 1, L]
        self.dropout = dropout

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        texts, _, size = q.shape
        found = self.kept[layer * 2 * self.groups :].index_select(0, self.first_layer)
        k, v = found.view(2, texts, self.groups, -1, size)
        own_k, own_v = kv[:, :, :, None].float().unbind(1)  # [B, G, 1, D]
        q = q.unflatten(1, (self.groups, -1)) * size**-0.5  # [B, G, H / G, D]
        on_itself = (q * own_k).sum(-1, keepdim=True)
        scores = torch.cat([on_itself, q.to(k.dtype) @ k.mT + self.mask], -1)  # fp32
        own, others = F.dropout(scores.softmax(-1), self.dropout).tensor_split([1], -1)
        return torch.addcmul(others.to(v.dtype) @ v, own, own_v).flatten(1, 2)
