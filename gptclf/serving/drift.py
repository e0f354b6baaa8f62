"""Counts each version's answers in the buckets of its reference, for alerts to compare the two."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, Metric

from gptclf.records.reference import Reference
from gptclf.serving.answer import Answer
from gptclf.serving.catalog import Served
from gptclf.serving.metrics import gauge

_VERSION = "classifier", "version"
_BUCKET = (*_VERSION, "signal", "bucket")


class DriftCounts:
    """Each bucket is one that trouble would fill: a label, a low confidence or a high novelty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # a shadow's answers may come from the scheduler's thread
        self._texts: Counter[tuple[str, int]] = Counter()
        self._counts: dict[tuple[str, int], Counter[tuple[str, str | int]]] = defaultdict(Counter)

    def count(self, answers: Iterable[Answer]) -> None:
        with self._lock:
            for answer in answers:
                key = answer.served.name, answer.served.version
                self._texts[key] += 1
                if (reference := answer.served.classifier.spec.reference) is None:
                    continue
                counts = self._counts[key]
                for label in answer.chosen or [""]:
                    counts["label", label] += 1
                counts["confidence", reference.confidence.bucket(max(answer.probs))] += 1
                if answer.novelty is not None:
                    counts["novelty", reference.novelty.bucket(answer.novelty)] += 1

    def collect(self, loaded: Iterable[Served]) -> list[Metric]:
        """Every bucket of these versions has a series from the start, and no other version does."""
        texts = CounterMetricFamily("gptclf_version_texts", "That it scored.", labels=_VERSION)
        found = CounterMetricFamily("gptclf_drift_texts", "That fell in it.", labels=_BUCKET)
        shares = gauge("reference_ratio", "The share of validation rows in the bucket.", *_BUCKET)
        rows = gauge("reference_rows", "How many validation rows there were.", *_VERSION)
        for key, served in {(one.name, one.version): one for one in loaded}.items():
            version = [served.name, str(served.version)]
            with self._lock:
                total, counts = self._texts[key], self._counts[key].copy()
            texts.add_metric(version, total)
            if reference := served.classifier.spec.reference:
                rows.add_metric(version, reference.rows)
                for signal, bucket, share, count in _buckets(reference, counts):
                    shares.add_metric([*version, signal, bucket], share)
                    found.add_metric([*version, signal, bucket], count)
        return [texts, found, shares, rows]


def _buckets(
    reference: Reference, counts: Counter[tuple[str, str | int]]
) -> Iterator[tuple[str, str, float, int]]:
    """Yield each bucket's signal and name, its share in the reference, and its count."""
    for label, share in (reference.labels | {"": reference.no_label}).items():
        yield "label", label, share, counts["label", label]
    for signal, histogram in ("confidence", reference.confidence), ("novelty", reference.novelty):
        for place, edge in enumerate(histogram.edges, 1):
            if signal == "confidence":
                name, tail = f"below {edge:g}", range(place)
            else:
                name, tail = f"from {edge:g}", range(place, len(histogram.shares))
            share = sum(histogram.shares[at] for at in tail)
            yield signal, name, share, sum(counts[signal, at] for at in tail)
