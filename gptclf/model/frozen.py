"""The one pass of texts through the frozen base, and what heads keep of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.model import attention
from gptclf.model.gpt import GPT
from gptclf.model.packing import Tokens, equal_runs, pack


@dataclass(frozen=True)
class Needs:
    """What a head reads. A depth is a number of blocks passed."""

    kv_depth: int = 0  # keys and values of this many blocks
    hidden_at: int | None = None  # every token's residual at this depth
    mean_at: tuple[int, ...] = ()  # the mean token at these depths
    last_at: tuple[int, ...] = ()  # the last token at these depths


@dataclass(frozen=True)
class Frozen:
    """Frozen work for B texts. What was not needed has a size of 0 on its second axis."""

    starts: Tensor  # [B], on the CPU: where each text begins on the T axis
    lengths: Tensor  # [B], on the CPU
    kv: Tensor  # [T, kv_depth, 2, H, D], in the trunk's precision
    hidden: Tensor  # [T, W]
    pooled: Tensor  # [B, W for each of mean_at, then of last_at]


@torch.no_grad()
def frozen_pass(trunk: GPT, texts: Sequence[Tokens], needs: Needs) -> Frozen:
    """Run only as much of the trunk as `needs` calls for. Texts sorted by length run quickest."""
    lengths = [len(text) for text in texts]
    sizes = torch.tensor(lengths)
    ends = sizes.cumsum(0)
    x = trunk.embed(*pack(texts, trunk.device))
    heads = trunk.shape.heads
    kept = x.new_empty(len(x), needs.kv_depth, 2, heads, x.shape[1] // heads, dtype=trunk.precision)
    hidden = x[:, :0]
    means, lasts = [], []
    deepest = max((needs.hidden_at or 0, *needs.mean_at, *needs.last_at))
    for depth in range(max(deepest, needs.kv_depth - 1) + 1):
        if depth == needs.hidden_at:
            hidden = x
        if depth in needs.mean_at:
            # Without the first token: it is the same in every text, and dwarfs the others.
            runs = equal_runs(F.layer_norm(x, x.shape[1:]), lengths)
            means.append(torch.cat([run[:, 1:].mean(1) for run in runs]))
        if depth in needs.last_at:
            lasts.append(F.layer_norm(x[ends.to(x.device) - 1], x.shape[1:]))
        goes_on = depth < max(deepest, needs.kv_depth - 1)
        if goes_on or depth < needs.kv_depth:
            q, kv = trunk.block(depth).begin(x)
            if depth < needs.kv_depth:
                kept[:, depth] = kv
            if goes_on:
                x = trunk.block(depth).finish(x, attention.causal(lengths, q, kv))
    pooled = torch.cat([x.new_empty(len(texts), 0), *means, *lasts], 1)
    return Frozen(ends - sizes, sizes, kept, hidden, pooled)
