"""What every classifier has. Each holds only what it trains, and borrows the base's trunk."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.adapter import Adapter
from gptclf.model.device import adapter_precision
from gptclf.model.freeze import freeze_block
from gptclf.model.frozen import Frozen, Needs
from gptclf.model.gpt import GPT, Block
from gptclf.model.spec import Spec

_DROPOUT = 0.1


class Classifier(nn.Module):
    """logits = out_head(one state for each text) + pool_head(frozen features of several depths)."""

    needs: Needs

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.out_head = _zero_head(base.shape.width, len(spec.labels))
        pooled = base.shape.width * (len(spec.mean_at) + len(spec.last_at))
        self.pool_head = _zero_head(pooled, len(spec.labels)) if pooled else None
        if self.pool_head:
            self.pool_head.requires_grad_(False)  # it is fitted in one go, not by epochs

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """[B, W], in fp32."""
        raise NotImplementedError

    def tuned_body(self, base: GPT) -> dict[str, Tensor]:
        """The weights that text tokens meet here in place of the base's, by the base's names."""
        return {}

    def forward(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """The logits of `out_head` alone."""
        logits: Tensor = self.out_head(F.dropout(self.state(trunk, frozen), self.dropout))
        return logits

    def logits(self, state: Tensor, pooled: Tensor) -> Tensor:
        """Of both heads."""
        logits: Tensor = self.out_head(state)
        return logits + self.pool_head(pooled) if self.pool_head else logits

    def settle(self, device: torch.device, precision: torch.dtype) -> Self:
        """From now on it only classifies, so its weights can take the form that products need."""
        for module in self.to(device).modules():
            if isinstance(module, Adapter):
                module.to(adapter_precision(precision))
            elif isinstance(module, Block):
                freeze_block(module, device, precision)
        return self

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.spec.multi_label else logits.softmax(-1)

    @property
    def dropout(self) -> float:
        return _DROPOUT if self.training else 0.0


def _zero_head(features: int, classes: int) -> nn.Linear:
    head = nn.Linear(features, classes)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head
