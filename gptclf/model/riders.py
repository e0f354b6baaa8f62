"""The adapters of several readout heads at once, each on its own rows at the end of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.adapter import Adapter
from gptclf.model.untouched import Readout

Factors = dict[str, tuple[Tensor, Tensor]]  # by projection: [heads, in, rank], [heads, rank, out]

_FEW_ROWS = 4  # up to which a call to oneDNN costs more than the sums


def stack_adapters(heads: Sequence[Readout], dtype: torch.dtype) -> list[Factors]:
    """For each block. Zeros make up for a lower rank or a missing module."""
    rank = max((head.spec.rank for head in heads), default=0)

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


class Riders:
    """Takes an adapter's place. Set `factors` for each block."""

    def __init__(self, owners: Tensor, only: int | None, *, fixed_order: bool) -> None:
        """`owners` has each row's place in the stack, and `only` that place if all have one."""
        self.owners, self.only, self.last_rows = owners, only, len(owners)
        self.factors: Factors = {}
        self.by_bags = owners.is_cpu and (fixed_order or only is None or len(owners) <= _FEW_ROWS)
        self._bags: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, name: str, projection: nn.Linear, x: Tensor) -> Tensor:
        x = x.to(projection.weight.dtype)
        y: Tensor = projection(x)
        if name in self.factors:
            down, up = self.factors[name]
            own, out = x[-self.last_rows :].to(down.dtype), y[-self.last_rows :]
            if self.by_bags:
                out += self._bagged(self._bagged(own, down), up)
            elif self.only is None:
                out += (own[:, None] @ down[self.owners] @ up[self.owners])[:, 0]
            else:
                out.addmm_(own @ down[self.only], up[self.only])
        return y

    def _bagged(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its owner's matrix, summed in an order that no other row changes."""
        _, inputs, outputs = matrices.shape
        if inputs not in self._bags:
            lines = (self.owners[:, None] * inputs + torch.arange(inputs)).flatten()
            self._bags[inputs] = lines, torch.arange(0, len(lines), inputs)
        table, weights = matrices.view(-1, outputs), x.reshape(-1)
        return torch.embedding_bag(table, *self._bags[inputs], per_sample_weights=weights)[0]
