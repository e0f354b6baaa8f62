"""How a version's answers were spread on its validation rows. Drift is a departure from that."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Self

from pydantic import Field

from gptclf.records import Schema

CONFIDENCE_EDGES = (0.5, 0.7, 0.9, 0.99)
NOVELTY_EDGES = (0.25, 0.5, 0.75, 0.9, 0.99)


class Histogram(Schema):
    edges: tuple[float, ...]  # between the buckets, ascending. An edge belongs to the bucket above
    shares: tuple[float, ...]  # of the rows in each bucket, so one more than there are edges

    @classmethod
    def of(cls, values: Sequence[float], edges: tuple[float, ...]) -> Self:
        counts = Counter(bisect_right(edges, value) for value in values)
        shares = (counts[bucket] / len(values) for bucket in range(len(edges) + 1))
        return cls(edges=edges, shares=tuple(shares))

    def bucket(self, value: float) -> int:
        """Return the place in `shares` at which this value counts."""
        return bisect_right(self.edges, value)


class Reference(Schema):
    rows: int = Field(gt=0)  # behind these shares
    labels: dict[str, float]  # the share of the rows that were given each label
    no_label: float  # the share that were given none
    confidence: Histogram  # of a row's highest probability
    novelty: Histogram

    @classmethod
    def of(
        cls,
        labels: Sequence[str],
        chosen: Sequence[Collection[str]],
        confidence: Sequence[float],
        novelty: Sequence[float],
    ) -> Self:
        """All but `labels` have an item for each row."""
        rows, counts = len(chosen), Counter(label for own in chosen for label in own)
        return cls(
            rows=rows,
            labels={label: counts[label] / rows for label in labels},
            no_label=sum(not own for own in chosen) / rows,
            confidence=Histogram.of(confidence, CONFIDENCE_EDGES),
            novelty=Histogram.of(novelty, NOVELTY_EDGES),
        )
