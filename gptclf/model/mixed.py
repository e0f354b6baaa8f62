"""Products in the trunk's precision, from weights that are tuned in fp32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class MixedPrecision(nn.Module):
    """Takes an adapter's place, and does what autocast would.

    Autocast allocates every weight and its gradient anew in each step, which costs a third of a
    step of `full` on a CPU. Here they are allocated once.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.spares: dict[nn.Linear, tuple[Tensor, Tensor]] = {}  # a weight in dtype, its gradient

    def forward(self, name: str, projection: nn.Linear, x: Tensor) -> Tensor:
        x, weight = x.to(self.dtype), projection.weight
        if weight.dtype == self.dtype:
            plain: Tensor = projection(x)
            return plain
        bias = None if projection.bias is None else projection.bias.to(self.dtype)
        if not (torch.is_grad_enabled() and weight.requires_grad):
            return F.linear(x, weight.to(self.dtype), bias)
        if projection not in self.spares:
            self.spares[projection] = (
                torch.empty_like(weight, dtype=self.dtype),
                torch.empty_like(weight),
            )
        y: Tensor = _Product.apply(x, weight, bias, *self.spares[projection])  # type: ignore[no-untyped-call]
        return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, gradient: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.spares = low.copy_(weight), gradient
        return F.linear(x, low, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (low, gradient) = ctx.saved_tensors, ctx.spares
        if weight.grad is None:
            weight.grad = gradient.copy_(grad.T @ x)
        else:
            weight.grad += grad.T @ x
        return grad @ low, None, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None
