"""Low-rank adapters, and the method `lora`, in which they act on every token."""

from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from gptclf.classifiers.activations import Activations, Needs
from gptclf.classifiers.base import TunedBody
from gptclf.model.gpt import GPT, Adapters, Block, Layer
from gptclf.records.classifier import ClassifierSpec


class BlockLora(nn.Module):
    """Adds x @ down @ up to a block's projections. `up` starts at zero, and so does its effect."""

    def __init__(self, block: Block, spec: ClassifierSpec) -> None:
        super().__init__()
        self.down, self.up = nn.ParameterDict(), nn.ParameterDict()
        for name in spec.modules:
            outputs, inputs = getattr(block, name).weight.shape
            bound = inputs**-0.5
            self.down[name] = torch.empty(inputs, spec.rank).uniform_(-bound, bound)
            self.up[name] = torch.zeros(spec.rank, outputs)

    def forward(self) -> Adapters:
        return {name: partial(_add_lora, down, self.up[name]) for name, down in self.down.items()}


def _add_lora(down: Tensor, up: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.addmm(y, x @ down.to(x.dtype), up.to(x.dtype))


class Lora(TunedBody):
    """The adapters stay unmerged, so the backbone is still the one that all classifiers share."""

    def __init__(self, base: GPT, spec: ClassifierSpec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(hidden_at=0)
        self.adapters = nn.ModuleList(BlockLora(block, spec) for block in base.blocks)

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
                weights[key] = base.get_parameter(key) + (down @ lora.up[name]).T.cpu()
        return weights

    def for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.adapters.to(dtype)
        return self.to(device)
