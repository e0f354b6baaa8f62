"""Early exits: small heads part of the way up the base, which answer for texts that are clear."""

import torch
from torch import Tensor, nn

# Over this range of margins, the answer passes from the later blocks to the exit. With a sharp
# edge, another batch's rounding could make a text's probabilities jump.
MARGIN_RAMP = 0.5
_DISTANCE_RAMP = 0.05


class Exit(nn.Module):
    # These are stored under their names.
    lift: Tensor  # an offset for each class, which makes a rare one harder to rule out
    centre: Tensor  # of the training rows' features
    scale: Tensor  # such that nearly all of them lie within a distance of 1

    def __init__(self, features: int, classes: int, needed_margin: float) -> None:
        super().__init__()
        self.head = nn.Linear(features, classes).requires_grad_(False)
        self.register_buffer("lift", torch.zeros(classes))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.zeros(features))
        self.needed_margin = needed_margin

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [B, classes], and the share [B] of each answer that they should make up."""
        logits = self.head(features)
        sure = (self.margin(logits) - self.needed_margin) / MARGIN_RAMP + 0.5
        familiar = (1 - self.distance(features)) / _DISTANCE_RAMP
        return logits, sure.minimum(familiar).clamp(0, 1)

    def outputs(self, features: Tensor) -> Tensor:
        """Return the logits and all that decides their share, to compare with stored values."""
        logits, _ = self(features)
        deciding = self.margin(logits) - self.needed_margin, self.distance(features)
        return torch.column_stack([logits, *deciding])

    def margin(self, logits: Tensor) -> Tensor:
        """Return the log odds of the likeliest class against all the others."""
        best, at = logits.max(1, keepdim=True)
        return best[:, 0] - (logits + self.lift).scatter_(1, at, -torch.inf).logsumexp(1)

    def distance(self, features: Tensor) -> Tensor:
        """Return how far a text is from the usual ones. Past 1, the head is not to be trusted.

        A linear head grows surer the stranger a text is, such as one word in place of a sentence.
        """
        return ((features - self.centre) * self.scale).square().sum(1).sqrt()
