"""KL divergence of a candidate from its base, along the base's own replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

LIKELIEST = 256  # tokens kept for each position. All others count as one, which bounds memory


@dataclass(frozen=True)
class Odds:
    """What the base expects at each of N positions."""

    tokens: Tensor  # [N, LIKELIEST]
    probs: Tensor  # [N, LIKELIEST + 1]

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        tokens = logits.topk(min(LIKELIEST, logits.shape[1]), sorted=False).indices
        return cls(tokens, _coarse(logits, tokens))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([p.tokens for p in parts]), torch.cat([p.probs for p in parts]))

    def divergence(self, logits: Tensor) -> Tensor:
        """[positions that both have], in nats."""
        shared = min(len(logits), len(self.tokens))
        base, other = self.probs[:shared], _coarse(logits[:shared], self.tokens[:shared])
        return (base * (base / other).log()).sum(1).clamp(min=0)


def _coarse(logits: Tensor, tokens: Tensor) -> Tensor:
    probs = logits.softmax(1)
    kept = probs.gather(1, tokens)
    # Summed, because one minus the others would be mostly rounding error.
    rest = probs.scatter_(1, tokens, 0).sum(1, keepdim=True)
    return torch.cat([kept, rest], 1).double().clamp(min=1e-30)
