"""Early exits: small heads part of the way up the base, which answer for texts that are clear."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from gptclf.model.packing import Tokens

Head = TypeVar("Head", covariant=True)

# Over this range of leads, the answer passes from the later blocks to the exit. With a sharp edge,
# another batch's rounding could make a text's probabilities jump.
RAMP = 0.5
_EDGE = 0.05  # the same, for the last part of an exit's reach


class Exit(nn.Module):
    lift: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, features: int, classes: int, needed: float) -> None:
        super().__init__()
        self.head = nn.Linear(features, classes).requires_grad_(False)
        self.register_buffer("lift", torch.zeros(classes))  # makes a rare class harder to rule out
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.zeros(features))
        self.needed = needed

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, classes], and their share [B] of the answer."""
        logits = self.head(features)
        sure = (self.lead(logits) - self.needed) / RAMP + 0.5
        return logits, sure.minimum((1 - self.distance(features)) / _EDGE).clamp(0, 1)

    def distance(self, features: Tensor) -> Tensor:
        """From the usual text. Past 1, nothing has shown that the head can be trusted.

        A linear head grows surer the stranger a text is, such as one word in place of a sentence.
        """
        return ((features - self.centre) * self.scale).square().sum(1).sqrt()

    def lead(self, logits: Tensor) -> Tensor:
        """The log odds of the likeliest class against all the others."""
        best, at = logits.max(1, keepdim=True)
        return best[:, 0] - (logits + self.lift).scatter_(1, at, -torch.inf).logsumexp(1)


@dataclass(eq=False)
class Pending(Generic[Head]):
    """A text on its way through a classifier."""

    head: Head
    tokens: Tokens
    logits: Tensor | None = None  # so far, on the CPU
    open: float = 1.0  # the share of the answer that later blocks must still give


def answer(texts: Sequence[Pending[object]], logits: Tensor, shares: Tensor | None = None) -> None:
    """Gives each text so much of what it still lacks, and by default all."""
    parts = [1.0] * len(texts) if shares is None else shares.tolist()
    for text, row, share in zip(texts, logits.cpu(), parts, strict=True):
        if weight := text.open * share:
            row = row if weight == 1 else row * weight
            text.logits = row if text.logits is None else text.logits + row
            text.open *= 1 - share
