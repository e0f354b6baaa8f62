"""A low-rank adapter for one block."""

import torch
from torch import Tensor, nn

from gptclf.model.gpt import Block
from gptclf.model.spec import Spec


class Adapter(nn.Module):
    """Adds x @ down @ up to projections. `up` starts at zero, so at first it adds nothing."""

    def __init__(self, block: Block, spec: Spec) -> None:
        super().__init__()
        self.down = nn.ParameterDict()
        self.up = nn.ParameterDict()
        rank = spec.rank
        for name in spec.modules:
            outputs, inputs = getattr(block, name).weight.shape
            self.down[name] = torch.empty(inputs, rank).uniform_(-(inputs**-0.5), inputs**-0.5)
            self.up[name] = torch.zeros(rank, outputs)

    def forward(self, name: str, projection: nn.Linear, x: Tensor) -> Tensor:
        if name not in self.down:
            y: Tensor = projection(x)
            return y
        dtype = projection.weight.dtype
        x = x.to(dtype)
        return torch.addmm(projection(x), x @ self.down[name].to(dtype), self.up[name].to(dtype))

    def merged(self, block: Block) -> dict[str, Tensor]:
        """The weights with which the block would do this adapter's work itself."""
        return {
            f"{name}.weight": getattr(block, name).weight
            + (self.down[name] @ self.up[name]).T.cpu()
            for name in self.down
        }
