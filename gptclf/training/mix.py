"""General instructions, mixed into training to hold the tuned body near the base."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.inference.engine import Engine
from gptclf.model.freeze import FrozenLinear
from gptclf.model.frozen import Needs, frozen_pass
from gptclf.model.packing import Tokens, passes
from gptclf.model.tuned import Tuned
from gptclf.training.records import Settings
from gptclf.training.team import ALONE, Team

WEIGHT = 100.0  # of a nat of drift for each token, against a nat of the task's loss for each row
_TOKENS_PER_PASS = 512  # each has a row of logits


class Mix:
    """The target is the base's own next-token odds: learning the replies would move it too."""

    def __init__(self, engine: Engine, texts: Sequence[Tokens], settings: Settings) -> None:
        self.trunk = engine.trunk
        self.texts = texts
        self.rows = math.ceil(settings.mix * settings.batch_size)  # in each step
        shuffle = torch.Generator().manual_seed(settings.seed)
        self.order = torch.randperm(len(texts), generator=shuffle).tolist()
        # Centred, which no softmax notices: GPT-2's logits lie near -100, where bf16 is coarse.
        weight = engine.base.model.out_head.weight
        self.head = FrozenLinear(weight - weight.mean(0), None, engine.device, engine.precision)

    def backward(self, classifier: Tuned, step: int, team: Team = ALONE) -> None:
        """Add the gradient of the worker's part of this step's rows."""
        turns = team.own(torch.arange(step * self.rows, (step + 1) * self.rows)).tolist()
        texts = [self.texts[self.order[turn % len(self.order)]] for turn in turns]
        for group in passes(texts, _TOKENS_PER_PASS):
            drift = self.drift(classifier, [texts[at] for at in group])
            (WEIGHT * drift * len(group) / self.rows).backward()

    def drift(self, classifier: Tuned, texts: Sequence[Tokens]) -> Tensor:
        """KL(base || tuned), as a mean over the tokens."""
        trunk = self.trunk
        base = trunk.final_norm(
            frozen_pass(trunk, texts, Needs(hidden_at=trunk.shape.layers)).hidden
        )
        tuned = classifier.every_token(trunk, frozen_pass(trunk, texts, classifier.needs))
        before = self.head(base).float().log_softmax(1)
        # From the difference, so that rounding cannot part two states that are equal.
        after = (before + self.head(tuned - base)).log_softmax(1)
        return F.kl_div(after, before, reduction="batchmean", log_target=True)
