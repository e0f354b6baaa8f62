"""The one pass of texts through the frozen base, and what heads keep of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model import attention
from gptclf.model.gpt import GPT
from gptclf.model.graphs import bucket
from gptclf.model.packing import Layout, Tokens, pack


@dataclass(frozen=True)
class Needs:
    """What a head reads. A depth is a number of blocks passed."""

    kv_depth: int = 0  # keys and values of this many blocks
    hidden_at: int | None = None  # every token's residual at this depth
    mean_at: tuple[int, ...] = ()  # the mean token at these depths
    last_at: tuple[int, ...] = ()  # the last token at these depths

    @property
    def depth(self) -> int:
        """The blocks that must be run whole. Keys and values take only a block's first product."""
        return max((self.kv_depth - 1, self.hidden_at or 0, *self.mean_at, *self.last_at))


EMBEDDINGS = Needs(mean_at=(0,))  # all that the first early exit reads


@dataclass(frozen=True)
class Frozen:
    """Frozen work for B texts. What was not needed has a size of 0 on its second axis."""

    layout: Layout
    tokens: Tensor  # [T]
    kv: Tensor  # [T, kv_depth, 2, G, D], in the trunk's precision
    hidden: Tensor  # [T, W]
    pooled: Tensor  # [B, W for each of mean_at, then of last_at]

    def in_buckets(self) -> tuple[Tensor, ...]:
        """For a CUDA graph: the fields in order, padded with rows and cells that nothing reads."""
        grid, spare = self.layout.grid, bucket(self.layout.rows) - self.layout.rows
        beyond = grid[:, -1:].expand(-1, bucket(grid.shape[1]) - grid.shape[1])
        by_row = self.tokens, self.kv, self.hidden
        padded = [torch.cat([part, part.new_zeros(spare, *part.shape[1:])]) for part in by_row]
        return torch.cat([grid, beyond], 1), self.layout.lengths, *padded, self.pooled


@torch.no_grad()
def frozen_pass(trunk: GPT, texts: Sequence[Tokens], needs: Needs) -> Frozen:
    """Run only as much of the trunk as `needs` calls for."""
    tokens, layout = pack(texts, trunk.device)
    x = trunk.place(trunk.token_embedding(tokens), layout.positions)
    rotation = trunk.rotation(layout.positions)
    per_token = (needs.kv_depth, 2, trunk.shape.kv_heads, trunk.shape.head_size)
    kept = x.new_empty(len(x), *per_token, dtype=trunk.precision)
    hidden = x[:, :0]
    means, lasts = [], []
    for depth in range(needs.depth + 1):
        if depth == needs.hidden_at:
            hidden = x
        if depth in needs.mean_at:
            means.append(layout.mean(F.layer_norm(x, x.shape[1:])))
        if depth in needs.last_at:
            lasts.append(F.layer_norm(x[layout.last], x.shape[1:]))
        if depth < max(needs.depth, needs.kv_depth):
            q, kv = trunk.block(depth).begin(x, rotation)
            if depth < needs.kv_depth:
                kept[:, depth] = kv
            if depth < needs.depth:
                x = trunk.block(depth).finish(x, attention.causal(layout, q, kv))
    pooled = torch.cat([x.new_empty(len(texts), 0), *means, *lasts], 1)
    return Frozen(layout, tokens, kept, hidden, pooled)
