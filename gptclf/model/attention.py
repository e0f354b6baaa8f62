"""The ways in which a block can attend. No text ever sees another's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model.gpt import Shape
from gptclf.model.packing import Layout

_BAND = 32
_LINE_STEP = 16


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
        future = q.new_full((length, length), -torch.inf).triu(1)
        grouped = q.reshape(texts * k.shape[1], -1, q.shape[-1])
        mask = future.repeat(q.shape[1] // k.shape[1], 1)
        attended = _by_products(grouped, k.flatten(0, 1), v.flatten(0, 1), mask).view(q.shape)
    else:
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return attended.transpose(1, 2).flatten(0, 1)


def masked(visible: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    """Any rows of one axis. `visible` is [queries, keys]."""
    q, (k, v) = q.transpose(0, 1)[None], kv.permute(1, 2, 0, 3)[:, None]
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)


class InBands:
    """Does what `masked` does, for many rows that each see few others.

    The queries are cut into bands, in an `order` that keeps a text's rows together. Each band is
    given only the keys that it sees.
    """

    def __init__(self, visible: Tensor, order: Tensor, shape: Shape, dtype: torch.dtype) -> None:
        rows = torch.cat([order, order[-1].repeat(-len(order) % _BAND)]).view(-1, _BAND)
        seen = visible[rows]
        wanted = seen.any(1)
        width = min(-(-int(wanted.sum(1).max()) // 16) * 16, len(visible))  # few shapes to compile
        keys = wanted.byte().topk(width).indices  # [bands, width]
        seen = seen.gather(2, keys[:, None].expand(-1, _BAND, -1))
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)[:, None]
        self.mask = mask.expand(-1, shape.heads, -1, -1).reshape(
            len(rows) * shape.kv_heads, -1, width
        )
        # Indexes of single heads' vectors, so that one gather also puts the heads first.
        heads = torch.arange(shape.heads, device=order.device)
        kv_heads = torch.arange(2 * shape.kv_heads, device=order.device).view(2, 1, -1, 1)
        self.queries = (rows[:, None] * shape.heads + heads[:, None]).flatten()
        self.keys = (keys[:, None] * 2 * shape.kv_heads + kv_heads).flatten()
        place = order.argsort()[:, None]
        self.back = ((place // _BAND * shape.heads + heads) * _BAND + place % _BAND).flatten()

    def __call__(self, q: Tensor, kv: Tensor) -> Tensor:
        groups, size = len(self.mask), q.shape[-1]
        queries = q.reshape(-1, size).index_select(0, self.queries).view(groups, -1, size)
        k, v = kv.reshape(-1, size).index_select(0, self.keys).view(2, groups, -1, size)
        attended = _by_products(queries, k, v, self.mask)
        return attended.view(-1, size).index_select(0, self.back).view(q.shape)


class InLines:
    """Causal attention along lines of rows, which may share their beginnings.

    Lines are padded to a multiple of 16 and attend in groups of one length. In fp32, a row's sums
    then come in one order whatever else is in the batch.
    """

    def __init__(self, grid: Tensor, lengths: Tensor, rows: int) -> None:
        """`grid` [B, L] has each line's rows, and past its length any row."""
        padded = -(-lengths // _LINE_STEP) * _LINE_STEP
        grid = F.pad(grid, (0, int(padded.max()) - grid.shape[1]))
        order = padded.argsort(stable=True)
        steps = torch.arange(grid.shape[1], device=grid.device)
        kept = steps < padded[order, None]
        self.cells, real = grid[order][kept], (steps < lengths[order, None])[kept]
        sizes, counts = (part.tolist() for part in padded.unique(return_counts=True))
        self.groups = list(zip(counts, sizes, strict=True))
        places = real.nonzero()[:, 0]
        self.back = places.new_zeros(rows)
        self.back.scatter_reduce_(0, self.cells[places], places, "amin", include_self=False)

    def __call__(self, q: Tensor, kv: Tensor) -> Tensor:
        sizes = [lines * length for lines, length in self.groups]
        queries, others = (x.index_select(0, self.cells).split(sizes) for x in (q, kv))
        parts = [
            _along(own.unflatten(0, group), seen.unflatten(0, group))
            for group, own, seen in zip(self.groups, queries, others, strict=True)
        ]
        return (torch.cat(parts) if parts[1:] else parts[0]).index_select(0, self.back)


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """In bf16 on a CPU, this is twice as quick as the fused kernel, and more so backwards."""
    return torch.baddbmm(mask, q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v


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
