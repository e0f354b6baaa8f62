"""How unlike the training rows a text is, from features that its pass has anyway.

There are two signs. A text on another topic lies far from the training rows' features. A text on
the same topic, but of a class that training never saw, leaves the classifier in doubt.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gptclf.records.classifier import NoveltyScale

Array = NDArray[np.float64]  # NumPy is quicker than torch for a few numbers

# Damping starts at the first novelty, which 1% of ordinary texts reach, and is full at the second.
DAMPED_FROM, DAMPED_FULLY = 0.99, 0.999
_TEMPERATURE = 2


class Outlyingness(nn.Module):
    """The Mahalanobis distance from the training rows, by a covariance of low rank plus noise."""

    # These are stored under their names.
    centre: Tensor
    scale: Tensor
    basis: Tensor  # [W, rank]: the directions in which the rows vary most, and so count least

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("basis", torch.zeros(width, rank))

    def forward(self, features: Tensor) -> Tensor:
        """Return the squared distances [B] of features [B, W]."""
        x = (features - self.centre).mul_(self.scale)
        usual = x @ self.basis
        return x.square_().sum(1) - usual.square_().sum(1)


def evidence(distances: Sequence[float], lengths: Sequence[int], logits: Tensor) -> Array:
    """Return [texts, 3]: the logs of each text's distance and length, and the doubt about it."""
    softened = np.sort(logits.numpy(), 1) / _TEMPERATURE
    doubt = np.logaddexp.reduce(softened[:, :-1], 1) - softened[:, -1]
    return np.array([*np.log(np.maximum([distances, lengths], 1e-6)), doubt]).T


def scores(scale: NoveltyScale, found: Array) -> Array:
    """Return a soft maximum of the two signs, because either is enough."""
    distance, length, doubt = found.T
    usual = np.interp(length, scale.lengths, scale.usual_distances)
    far = (distance - usual) * scale.distance_weight
    combined: Array = np.logaddexp(far, doubt * scale.doubt_weight + scale.doubt_offset)
    return combined


def novelties(scale: NoveltyScale, found: Array) -> list[float]:
    """Return, for each text, the share of the validation rows that were less novel."""
    shares = np.interp(scores(scale, found), scale.scores, scale.shares)
    rounded: list[float] = shares.round(4).tolist()
    return rounded


def damping(novelty: float) -> float:
    """Return how far to damp an answer, from 0 to 1."""
    if novelty <= DAMPED_FROM:
        return 0
    rarer = (1 - DAMPED_FROM) / (1 - min(novelty, DAMPED_FULLY))
    return math.log(rarer, (1 - DAMPED_FROM) / (1 - DAMPED_FULLY))
