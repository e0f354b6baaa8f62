"""A linear head on a text's own tokens and pairs of tokens. It needs no pass through the base.

It knows the rare words that a frozen base blurs, so its mistakes differ from the other heads'.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.backends import upload
from gptclf.model.batch import Tokens

_MAX_WEIGHTS, _MIN_BUCKETS, _MAX_BUCKETS = 2**21, 2**11, 2**17
_PAIR_MULTIPLIER = 1_000_003  # stored weights depend on it


def buckets_for(classes: int) -> int:
    return min(max(_MAX_WEIGHTS // classes, _MIN_BUCKETS), _MAX_BUCKETS)


class Bags(NamedTuple):
    """The buckets into which some texts' n-grams fall, each bucket once for a text."""

    buckets: Tensor  # end to end
    sizes: Tensor  # [texts]

    def logits(self, weight: Tensor) -> Tensor:
        """Sum each text's rows of `weight` [buckets, classes], so that length counts for little."""
        sums = F.embedding_bag(self.buckets, weight, self.sizes.cumsum(0) - self.sizes, mode="sum")
        return sums * self.sizes.rsqrt()[:, None]


class NgramHead(nn.Module):
    """N-grams are hashed, so it holds no list of the training texts' words."""

    def __init__(self, buckets: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(buckets, classes), requires_grad=False)

    def forward(self, texts: Sequence[Tokens]) -> Tensor:
        return self.bags(texts).logits(self.weight)

    def bags(self, texts: Sequence[Tokens]) -> Bags:
        count, device = len(self.weight), self.weight.device
        found: list[int] = []
        sizes = []
        for text in texts:
            pairs = [(first + 1) * _PAIR_MULTIPLIER + second for first, second in pairwise(text)]
            own = {ngram % count for ngram in (*text, *pairs)}
            found += own
            sizes.append(len(own))
        return Bags(upload(found, device), upload(sizes, device))
