"""Data-parallel training. Row r belongs to worker r % size, and only tensors pass between them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gptclf.errors import LostWorkerError


class WorkerGroup:
    """Wraps a torch process group. Without one it is a single worker, who exchanges nothing."""

    def __init__(self, process_group: Any = None) -> None:
        self.process_group = process_group
        self.rank: int = process_group.rank() if process_group else 0
        self.size: int = process_group.size() if process_group else 1

    @property
    def is_rank_zero(self) -> bool:
        """Rank 0 runs the suite, chooses the checkpoint and writes to the store."""
        return self.rank == 0

    def shard(self, rows: Tensor) -> Tensor:
        return rows[rows % self.size == self.rank]

    def all_gather(self, rows: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return one result for each of the rows, of which each worker computes its shard."""
        part = compute(self.shard(rows))
        if not self.process_group:
            return part
        whole = part.new_zeros(len(rows), *part.shape[1:])
        whole[rows % self.size == self.rank] = part
        _wait_for(self.process_group.allreduce, whole)
        return whole

    def all_reduce(self, loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Sum the workers' gradients in place, and return the sum of their losses."""
        if not self.process_group:
            return loss
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        whole = torch.cat([part.flatten() for part in (*parts, loss)])  # one message, not hundreds
        _wait_for(self.process_group.allreduce, whole)
        *sums, total = whole.split([*(p.numel() for p in parameters), 1])
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return torch.sum(total)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""
        for tensor in tensors if self.process_group else ():
            _wait_for(self.process_group.broadcast, tensor)

    def require_same_step(self, step: int) -> None:
        """Another run of the same job can replace the checkpoint between two workers' reads."""
        steps = self.all_gather(torch.arange(self.size), lambda _: torch.tensor([step]))
        if (steps != step).any():
            raise LostWorkerError("the workers read different checkpoints")


def _wait_for(collective: Callable[[list[Tensor]], Any], tensor: Tensor) -> None:
    try:
        collective([tensor]).wait()
    except RuntimeError as error:
        raise LostWorkerError(f"a worker stopped answering ({error})") from None


ONE_WORKER = WorkerGroup()
