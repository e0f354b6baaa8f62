"""The methods that cannot forget, because no text token meets anything that they train."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.adapter import Adapter
from gptclf.model.attention import OneToken
from gptclf.model.classifier import Classifier
from gptclf.model.exits import Exit
from gptclf.model.frozen import Frozen, Needs
from gptclf.model.gpt import GPT
from gptclf.model.spec import Spec


class Untouched(Classifier):
    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        self.width = base.shape.width
        self.exits = nn.ModuleDict(
            {str(one.depth): self.new_exit(one.depth, one.lead) for one in spec.exits}
        )

    def new_exit(self, depth: int, needed: float) -> Exit:
        parts = len(self._pooled_by(depth)) + bool(depth and isinstance(self, Readout))
        return Exit(parts * self.width, len(self.spec.labels), needed)

    def states(self, trunk: GPT, frozen: Frozen, depths: Collection[int]) -> dict[int, Tensor]:
        """Those of the classifier's own token, if it has one."""
        return {}

    def exit_features(self, trunk: GPT, frozen: Frozen, depths: Sequence[int]) -> list[Tensor]:
        """An exit reads all that is known by its depth."""
        states, pooled = self.states(trunk, frozen, depths), frozen.pooled.split(self.width, 1)
        found = {depth: [pooled[at] for at in self._pooled_by(depth)] for depth in depths}
        for depth, state in states.items():
            found[depth].append(state)
        return [torch.cat(parts, 1) for parts in found.values()]

    def answer(self, trunk: GPT, frozen: Frozen) -> Tensor:
        """The logits as they are served, though here every text passes every block."""
        logits = self.logits(self.state(trunk, frozen), frozen.pooled)
        depths = [one.depth for one in reversed(self.spec.exits)]
        for depth, features in zip(depths, self.exit_features(trunk, frozen, depths), strict=True):
            early, shares = self.exits[str(depth)](features)
            logits = logits.lerp(early, shares[:, None])
        return logits

    def _pooled_by(self, depth: int) -> list[int]:
        depths = self.spec.mean_at + self.spec.last_at
        return [at for at, own in enumerate(depths) if own <= depth]


class Readout(Untouched):
    """A learned token follows the text, and the adapters act on that token alone."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        self.needs = Needs(kv_depth=spec.depth, mean_at=spec.mean_at, last_at=spec.last_at)
        self.token = nn.Parameter(base.token_embedding.weight[spec.readout_from].clone())
        self.adapters = nn.ModuleList(Adapter(base.block(n), spec) for n in range(spec.depth))

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        return self.states(trunk, frozen, [self.spec.depth])[self.spec.depth]

    def states(self, trunk: GPT, frozen: Frozen, depths: Collection[int]) -> dict[int, Tensor]:
        layout, found = frozen.layout, {}
        attend = OneToken(layout.grid, layout.inside, frozen.kv, self.dropout)
        x = trunk.place(self.token.expand(len(layout.lengths), -1), layout.lengths)
        rotation = trunk.rotation(layout.lengths)
        for layer in range(max(depths, default=0)):
            x = trunk.block(layer)(x, rotation, partial(attend, layer), self.adapters[layer])
            if layer + 1 in depths:
                found[layer + 1] = F.layer_norm(x, x.shape[1:])
        return found


class Linear(Untouched):
    """`out_head` reads the frozen last token, which is also the last of the pooled features."""

    def __init__(self, base: GPT, spec: Spec) -> None:
        super().__init__(base, spec)
        assert spec.last_at[-1] == spec.depth
        self.needs = Needs(mean_at=spec.mean_at, last_at=spec.last_at)

    def state(self, trunk: GPT, frozen: Frozen) -> Tensor:
        return frozen.pooled[:, -self.width :]
