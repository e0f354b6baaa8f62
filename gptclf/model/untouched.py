"""The methods that cannot forget, because no text token meets anything that they train."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.adapter import Adapter
from gptclf.model.attention import OneToken
from gptclf.model.classifier import Classifier
from gptclf.model.frozen import Frozen, Needs
from gptclf.model.gpt import GPT
from gptclf.model.spec import Spec


class Readout(Classifier):
    """A learned token follows the text, and the adapters act on that token alone."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(kv_depth=spec.depth, mean_at=spec.mean_at, last_at=spec.last_at)
        self.token = nn.Parameter(base.token_embedding.weight[spec.readout_from].clone())
        self.adapters = nn.ModuleList(Adapter(base.block(n), spec) for n in range(spec.depth))

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        layout = frozen.layout
        attend = OneToken(layout.grid, layout.inside, frozen.kv, self.dropout)
        x = trunk.place(self.token.expand(len(layout.lengths), -1), layout.lengths)
        rotation = trunk.rotation(layout.lengths)
        for layer, adapter in enumerate(self.adapters):
            x = trunk.block(layer)(x, rotation, partial(attend, layer), adapter)
        return F.layer_norm(x, x.shape[1:])


class Linear(Classifier):
    """`out_head` reads the frozen last token, which is also the last of the pooled features."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        assert spec.last_at[-1] == spec.depth
        self.needs = Needs(mean_at=spec.mean_at, last_at=spec.last_at)

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        return frozen.pooled[:, -trunk.shape.width :]
