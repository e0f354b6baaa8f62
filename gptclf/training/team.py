"""The workers of one run. Row r is that of worker r % size, and only tensors pass between them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gptclf.errors import LostWorkerError


class Team:
    """With no process group it is one worker, for whom every exchange is free."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1

    @property
    def leads(self) -> bool:
        """The leader runs the suite, chooses the checkpoint and writes to the store."""
        return self.rank == 0

    def own(self, rows: Tensor) -> Tensor:
        return rows[rows % self.size == self.rank]

    def gather(self, rows: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """One result for each of the rows, of which each worker computes its own."""
        part = compute(self.own(rows))
        if not self.group:
            return part
        whole = part.new_zeros(len(rows), *part.shape[1:])
        whole[rows % self.size == self.rank] = part
        self._exchange(self.group.allreduce, whole)
        return whole

    def add_up(self, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Sum the workers' gradients in place, and give the sum of their losses."""
        if not self.group:
            return loss
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        whole = torch.cat([part.flatten() for part in (*parts, loss)])  # one message, not hundreds
        self._exchange(self.group.allreduce, whole)
        *sums, total = whole.split([*(p.numel() for p in parameters), 1])
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return torch.sum(total)

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the leader's."""
        for tensor in tensors if self.group else ():
            self._exchange(self.group.broadcast, tensor)

    def require_same(self, step: int) -> None:
        """Another run of the same job can replace the checkpoint between two workers' reads."""
        steps = self.gather(torch.arange(self.size), lambda _: torch.tensor([step]))
        if (steps != step).any():
            raise LostWorkerError("the workers read different checkpoints")

    def _exchange(self, operation: Callable[[list[Tensor]], Any], tensor: Tensor) -> None:
        try:
            operation([tensor]).wait()
        except RuntimeError as error:
            raise LostWorkerError(f"a worker stopped answering ({error})") from None


ALONE = Team()
