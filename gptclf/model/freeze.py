"""Copies of a GPT that are quick to run and cannot be trained. The original is only read."""

import copy
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.choices import MODULES
from gptclf.model.device import has_onednn
from gptclf.model.gpt import GPT
from gptclf.model.int8 import Int8Linear

_TYPICAL_ROWS = 64  # picks the packed layout; this one is also the quickest for 1 and 1,024 rows


class FrozenLinear(nn.Module):
    """A linear layer in one precision. Gradients pass through it to its input."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.weight = weight.detach().to(device, dtype).contiguous()
        self.bias = None if bias is None else bias.detach().to(device, dtype)
        if device.type == "cpu" and has_onednn():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)

    @cached_property
    def transposed(self) -> "FrozenLinear":
        return FrozenLinear(self.weight.to_dense().T, None, self.weight.device, self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if not self.weight.is_mkldnn:
            return F.linear(x, self.weight, self.bias)
        if not x.requires_grad:
            return self.product(x)
        y: Tensor = _PackedProduct.apply(x, self)  # type: ignore[no-untyped-call]
        return y

    def then_gelu(self, x: Tensor) -> Tensor:
        """oneDNN applies it to each tile as that is finished, at a sixth of the cost."""
        if self.weight.is_mkldnn and not x.requires_grad:
            return self.product(x.to(self.weight.dtype), "gelu", "tanh")
        return F.gelu(self(x), approximate="tanh")

    def product(self, x: Tensor, then: str = "none", variant: str = "") -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise.default
        y: Tensor = multiply(x, self.weight, self.bias, then, [], variant)
        return y


class _PackedProduct(torch.autograd.Function):
    """oneDNN's packed product has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed.product(grad), None


def with_weights(model: GPT, replacements: Mapping[str, Tensor]) -> GPT:
    """A new GPT that shares the model's tensors, except for those replaced."""
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    twin.load_state_dict({**model.state_dict(), **replacements}, assign=True)
    return twin.requires_grad_(False)


def freeze_block(block: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    frozen = (
        Int8Linear if dtype == torch.int8 else partial(FrozenLinear, device=device, dtype=dtype)
    )
    for name in MODULES:
        layer = getattr(block, name)
        setattr(block, name, frozen(layer.weight, layer.bias))


def freeze(model: GPT, device: torch.device, dtype: torch.dtype, *, generates: bool) -> GPT:
    """The model with its products in `dtype`. Embeddings and norms stay fp32.

    Only a copy that generates has the vocabulary head.
    """
    twin = with_weights(model, {})
    for block in twin.blocks:
        freeze_block(block, device, dtype)
    del twin.out_head
    if generates:
        twin.add_module("out_head", FrozenLinear(model.out_head.weight, None, device, dtype))
    return twin.to(device)
