"""Low-rank adapters, and the method `lora`, in which they act on every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from gptclf.classifiers.activations import Activations, Needs
from gptclf.classifiers.base import TunedBody
from gptclf.model.gpt import GPT, Adapters, Block, Layer
from gptclf.records.classifier import ClassifierSpec


@dataclass(frozen=True)
class LowRank:
    """An adapter that adds x @ down @ up to a projection's output."""

    down: Tensor
    up: Tensor

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.addmm(y, x @ self.down.to(x.dtype), self.up.to(x.dtype))


class BlockLora(nn.Module):
    """The adapters of a block's projections. `up` starts at zero, and so does its effect."""

    def __init__(self, block: Block, rank: int, modules: Sequence[str]) -> None:
        super().__init__()
        self.down, self.up = nn.ParameterDict(), nn.ParameterDict()
        for name in modules:
            outputs, inputs = getattr(block, name).weight.shape
            bound = inputs**-0.5
            self.down[name] = torch.empty(inputs, rank).uniform_(-bound, bound)
            self.up[name] = torch.zeros(rank, outputs)

    def forward(self) -> Adapters:
        return {name: LowRank(down, self.up[name]) for name, down in self.down.items()}


class Lora(TunedBody):
    """The adapters stay unmerged, so the backbone is still the one that all classifiers share."""

    def __init__(self, base: GPT, spec: ClassifierSpec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(hidden_at=0)
        self.adapters = nn.ModuleList(
            BlockLora(block, spec.rank, spec.modules) for block in base.blocks
        )

    def body(
        self, backbone: GPT, activations: Activations
    ) -> tuple[Tensor, list[Layer], nn.Module]:
        layers = backbone.layers([lora() for lora in self.adapters])
        return activations.hidden, layers, backbone.final_norm

    def tuned_weights(self, base: GPT) -> dict[str, Tensor]:
        weights = {}
        for number, lora in enumerate(self.adapters):
            assert isinstance(lora, BlockLora)
            for name, down in lora.down.items():
                key = f"blocks.{number}.{name}.weight"
                weights[key] = base.get_parameter(key) + (down @ lora.up[name]).T.to(base.device)
        return weights

    def unmerged(self, base: GPT) -> tuple[dict[str, Tensor], list[Adapters]]:
        return {}, [lora() for lora in self.adapters]

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.adapters.to(dtype)
        return self.to(device)
