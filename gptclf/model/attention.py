"""The ways in which a block can attend. No sequence ever sees another's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model.packing import equal_runs


def causal(lengths: Sequence[int], q: Tensor, kv: Tensor) -> Tensor:
    """Whole sequences, packed. Neighbours of equal length share a kernel call."""
    parts = []
    for queries, kvs in zip(equal_runs(q, lengths), equal_runs(kv, lengths), strict=True):
        k, v = kvs.permute(2, 0, 3, 1, 4)  # each [n, H, length, D]
        attended = F.scaled_dot_product_attention(queries.transpose(1, 2), k, v, is_causal=True)
        parts.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def cached(
    caches: Sequence[Tensor], offsets: Sequence[int], lengths: Sequence[int], q: Tensor, kv: Tensor
) -> Tensor:
    """Sequences that go on from `offsets`, each with a cache [2, H, capacity, D] to extend.

    A sequence brings either its first tokens or one more.
    """
    parts = []
    for cache, at, queries, new in zip(
        caches, offsets, q.split(list(lengths)), kv.split(list(lengths)), strict=True
    ):
        assert at == 0 or len(new) == 1
        cache[:, :, at : at + len(new)] = new.permute(1, 2, 0, 3)
        k, v = cache[:, None, :, : at + len(new)]
        queries = queries.transpose(0, 1)[None]
        parts.append(F.scaled_dot_product_attention(queries, k, v, is_causal=at == 0)[0])
    return torch.cat(parts, 1).transpose(0, 1)


class Appended:
    """One token after each of B texts attends to itself and to the text's kept keys and values."""

    def __init__(self, starts: Tensor, lengths: Tensor, kept: Tensor, dropout: float) -> None:
        """`kept` is [T, layers, 2, H, D]; `starts` and `lengths` [B] place the texts on T."""
        _, layers, _, heads, size = kept.shape
        steps = torch.arange(int(lengths.max()))
        inside = steps < lengths[:, None]  # [B, L]
        # Slots past a text's end repeat its first token, and are masked.
        tokens = starts[:, None] + steps * inside
        self.kept = kept.reshape(-1, size)
        first_keys = tokens[:, None] * (layers * 2 * heads) + torch.arange(heads)[:, None]
        self.first_keys = first_keys.flatten().to(kept.device)  # layer 0's, as [B, H, L]
        self.mask = torch.where(inside, 0.0, -torch.inf)[:, None].to(kept.device)  # [B, 1, L]
        self.dropout = dropout

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        texts, heads, size = q.shape
        k, v = (
            self.kept[part * heads :].index_select(0, self.first_keys).view(texts, heads, -1, size)
            for part in (2 * layer, 2 * layer + 1)
        )
        q = q * size**-0.5
        on_text = (q.to(k.dtype)[:, :, None] @ k.mT)[:, :, 0] + self.mask  # [B, H, L], fp32
        on_itself = (q * kv[:, 0]).sum(-1, keepdim=True)
        weights = F.dropout(torch.cat([on_itself, on_text], -1).softmax(-1), self.dropout)
        from_text = (weights[:, :, None, 1:].to(v.dtype) @ v)[:, :, 0]
        return from_text + weights[:, :, :1] * kv[:, 1]
