"""One pass of texts through the base for any number of heads that leave it untouched.

Each readout token is one more row beside the texts', so the weights are read once for all. A mask
lets a row see only its own text, so no text is padded. `frozen_pass` followed by each head is the
plain twin of this.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model import attention
from gptclf.model.adapter import Adapter
from gptclf.model.gpt import GPT, Attend
from gptclf.model.packing import Layout, Tokens, pack
from gptclf.model.untouched import Linear, Readout

Ask = tuple[Readout | Linear, Tokens]
Factors = dict[str, tuple[Tensor, Tensor]]  # by projection: [heads, in, rank], [heads, rank, out]

_ROWS_AT_A_TIME = 4  # oneDNN compiles kernels for each number of rows, and keeps only so many
_FEW_ROWS = 80  # up to which it is quicker for all to attend at once


def stack_adapters(heads: Sequence[Readout], dtype: torch.dtype) -> list[Factors]:
    """For each block. Zeros make up for a lower rank or a missing module."""
    rank = max(head.spec.rank for head in heads)

    def stacked(parts: list[Tensor]) -> Tensor:
        return (parts[0][None] if len(parts) == 1 else torch.stack(parts)).to(dtype)

    def factors(adapters: Sequence[Adapter], name: str) -> tuple[Tensor, Tensor]:
        like = next(adapter for adapter in adapters if name in adapter.down)
        downs, ups = [], []
        for adapter in adapters:
            own = adapter if name in adapter.down else like
            down, up = own.down[name].detach(), own.up[name].detach()
            if short := rank - len(up):
                down, up = F.pad(down, (0, short)), F.pad(up, (0, 0, 0, short))
            downs.append(down)
            ups.append(up if own is adapter else torch.zeros_like(up))
        return stacked(downs), stacked(ups)

    names = {name for head in heads for name in head.spec.modules}
    blocks = zip(*(head.adapters for head in heads), strict=True)
    return [{name: factors(adapters, name) for name in names} for adapters in blocks]


class _OnLastRows:
    """Takes an adapter's place, and gives each of the last rows its own head's."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.heads, self.last_rows = len(counts), sum(counts)
        self.counts = list(counts)
        self.factors: Factors = {}
        self.spread = self.kept = None
        if len(set(counts)) > 1:  # the rows are laid on an even grid, and taken from it again
            sizes = torch.tensor(counts, device=device)
            self.kept = (torch.arange(max(counts), device=device) < sizes[:, None]).flatten()
            self.spread, self.kept = self.kept.cumsum(0) - 1, self.kept.nonzero()[:, 0]

    def of(self, factors: Factors) -> Self:
        """For one block."""
        own = copy.copy(self)
        own.factors = factors
        return own

    def __call__(self, name: str, projection: nn.Linear, x: Tensor) -> Tensor:
        factors = self.factors
        x = x.to(projection.weight.dtype)
        y: Tensor = projection(x)
        if name in factors:
            (down, up), own, out = factors[name], x[-self.last_rows :], y[-self.last_rows :]
            if down.dtype != x.dtype:
                own = own.to(down.dtype)
                parts = zip(own.split(self.counts), out.split(self.counts), down, up, strict=True)
                for rows, into, own_down, own_up in parts:
                    into += rows @ own_down @ own_up
            elif self.last_rows == 1 and x.is_cpu:  # a call to oneDNN costs more than converting
                out += own.float() @ down[0].float() @ up[0].float()
            elif self.spread is None:
                grid = self.heads, self.last_rows // self.heads, -1
                out.view(grid).baddbmm_(torch.bmm(own.view(grid), down), up)
            else:
                grid = self.heads, -1, x.shape[1]
                out += (own[self.spread].view(grid) @ down @ up).flatten(0, 1)[self.kept]
        return y


def shared_pass(
    trunk: GPT, asks: Sequence[Ask], readouts: Sequence[Readout], factors: Sequence[Factors]
) -> list[Tensor]:
    """The logits for each ask. `readouts` are the heads among them that `factors` has stacked."""
    device, last_layer = trunk.device, trunk.shape.layers - 1
    by_head: dict[Readout | Linear, list[int]] = {head: [] for head in readouts}
    for at, (head, _) in enumerate(asks):
        by_head.setdefault(head, []).append(at)
    order = [at for own in by_head.values() for at in own]
    counts = [len(by_head[head]) for head in readouts]
    extra = sum(counts)

    texts = [asks[at][1] for at in order]
    tokens, layout = pack(texts, device)
    spare = 0, -(layout.rows + extra) % _ROWS_AT_A_TIME  # rows that nothing reads
    x = trunk.token_embedding(F.pad(tokens, spare))
    x = torch.cat(
        [x, *(head.token.expand(n, -1) for head, n in zip(readouts, counts, strict=True))]
    )
    positions = torch.cat([F.pad(layout.positions, spare), layout.lengths[:extra]])
    x, rotation = trunk.place(x, positions), trunk.rotation(positions)
    within = torch.zeros(len(texts), len(x), dtype=torch.bool, device=device)
    within.scatter_(1, layout.grid, True)  # [B, N]: the rows of each text
    owners = F.pad(layout.cells // layout.grid.shape[1], spare)
    owners = torch.cat([owners, torch.arange(extra, device=device)])
    visible = within[owners] & (positions < positions[:, None])
    attend: Attend = partial(attention.masked, visible.fill_diagonal_(True))
    if trunk.quantized:
        attend = _in_fixed_order([asks[at] for at in order], layout, visible, extra)
    elif len(x) > _FEW_ROWS:
        attend = attention.InBands(
            visible, owners.argsort(stable=True), trunk.shape, trunk.precision
        )
    # Means leave out the first token: it is the same in every text, and dwarfs the others.
    shares = (within & (positions > 0)) / (layout.lengths[:, None] - 1)

    mean_at = {depth for head in by_head for depth in head.needs.mean_at}
    last_at = {depth for head in by_head for depth in head.needs.last_at}
    means, lasts = {}, {}
    adapt = _OnLastRows(counts, device)
    for depth in range(last_layer + 1):
        if depth in mean_at:
            means[depth] = shares @ F.layer_norm(x, x.shape[1:])
        if depth in last_at:
            lasts[depth] = F.layer_norm(x[layout.last], x.shape[1:])
        block, adapter = trunk.block(depth), adapt.of(factors[depth]) if extra else None
        q, kv = block.begin(x, rotation, adapter)
        if depth == last_layer:  # only these rows are read any further
            ends = layout.last if last_layer + 1 in last_at else layout.last[:0]
            rows = torch.cat([ends, torch.arange(len(x) - extra, len(x), device=device)])
            x, q, kv = x[rows], q[rows].to(trunk.delicate), kv.to(trunk.delicate)
            attend = partial(attention.masked, visible[rows])
        x = block.finish(x, attend(q, kv), adapter)
    x = F.layer_norm(x, x.shape[1:])
    lasts[last_layer + 1], states = x[: len(x) - extra], x[len(x) - extra :]

    logits: list[Tensor] = []
    for head, own in by_head.items():
        part = slice(len(logits), len(logits) + len(own))
        features = [means[depth][part] for depth in head.needs.mean_at]
        features += [lasts[depth][part] for depth in head.needs.last_at]
        state = states[part] if isinstance(head, Readout) else features[-1]
        logits += head.logits(state, torch.cat(features, 1)).cpu()
    return [logits[place] for place in sorted(range(len(order)), key=order.__getitem__)]


def _in_fixed_order(asks: Sequence[Ask], layout: Layout, visible: Tensor, extra: int) -> Attend:
    """Each text is a line, which ends in its first head's token. Further heads attend apart."""
    firsts: dict[tuple[int, ...], nn.Module] = {}
    lined = torch.tensor([firsts.setdefault(tuple(text), head) is head for head, text in asks])
    own, start = torch.arange(extra), len(visible) - extra
    grid, lengths = F.pad(layout.grid, (0, 1)), layout.lengths.clone()
    grid[own, lengths[:extra]] = start + own
    lengths[:extra] += 1
    lines = attention.InLines(grid[lined], lengths[lined], len(visible))
    apart = start + own[~lined[:extra]]

    def attend(q: Tensor, kv: Tensor) -> Tensor:
        attended = lines(q, kv)
        attended[apart] = attention.masked(visible[apart], q[apart].double(), kv.double()).float()
        return attended

    return attend if len(apart) else lines
