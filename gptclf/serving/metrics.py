"""Counts a replica's requests, and lets any replica answer a scrape for all of them."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gptclf.inference.scheduler import Tag
from gptclf.serving.answer import Answer
from gptclf.serving.catalog import Catalog, Served

SECONDS_UNTIL_GONE = 10  # of a replica's silence, after which its gauges are dropped
SECONDS_UNTIL_FORGOTTEN = 300  # its counts stay this long, so that a last scrape gets them
_LABELS = ["route", "classifier"]  # on a generation route, the second is the base
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_CONFIDENCES = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)

Outcome = Literal["answered", "agreed", "disagreed", "skipped", "failed"]


class Traffic:
    """The counters and histograms of one replica."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *more: str) -> Counter:
            return Counter(f"gptclf_{name}", text, [*_LABELS, *more], registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"gptclf_{name}", text, _LABELS, registry=registry, buckets=buckets)

        self._requests = counter("requests", "By HTTP status; 499 is a disconnect.", "status")
        self._seconds = histogram("request_seconds", "Of answered requests.", _SECONDS)
        self._batches = histogram("batch_size", "Texts or generations in a pass.", _SIZES)
        self._texts = counter("texts", "Texts classified.")
        self._truncated = counter("truncated_texts", "Texts that were cut.")
        self._labels = counter("predictions", "Labels chosen; empty for none.", "label")
        self._confidence = histogram("confidence", "Of the likeliest label.", _CONFIDENCES)
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._trials = Counter(
            "gptclf_candidate_texts",
            "A canary answered them, or a shadow agreed or disagreed with the live version.",
            ["classifier", "version", "outcome"],
            registry=registry,
        )

    def count_request(self, route: str, models: Sequence[str], status: int, seconds: float) -> None:
        for model in set(models) or [""]:
            self._requests.labels(route, model, status).inc()
            if status == 200:
                self._seconds.labels(route, model).observe(seconds)

    def count_batch(self, tags: Sequence[Tag]) -> None:
        for tag in set(tags):
            self._batches.labels(*tag).observe(len(tags))

    def count_answers(self, tag: Tag, answers: Sequence[Answer]) -> None:
        self._texts.labels(*tag).inc(len(answers))
        self._truncated.labels(*tag).inc(sum(answer.truncated for answer in answers))
        confidence = self._confidence.labels(*tag)
        for answer in answers:
            confidence.observe(max(answer.probs))
            for label in answer.chosen or [""]:
                self._labels.labels(*tag, label).inc()

    def count_trial(self, candidate: Served, outcome: Outcome, texts: int) -> None:
        self._trials.labels(candidate.name, candidate.version, outcome).inc(texts)

    def count_generated(self, tag: Tag, tokens: int) -> None:
        self._generated.labels(*tag).inc(tokens)


class KeyValueStore(Protocol):
    """Storage that all replicas share. Each keeps its metrics there under its own id."""

    def put(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> None: ...

    def read_all(self) -> dict[str, bytes]: ...


@dataclass
class ReplicaMetrics(Collector):
    """Each series has a `replica` label, so that a restart is a plain reset of its own counters."""

    shared: KeyValueStore
    replica: str
    catalog: Catalog
    collect_own: Callable[[], Iterable[Metric]]
    _posting: threading.Lock = field(default_factory=threading.Lock)

    def post(self) -> None:
        with self._posting:  # or an older count could replace a newer one
            families = [_as_json(family) for family in self.collect_own()]
            served = {
                name: [served.pointer.created.timestamp(), served.version]
                for name, served in self.catalog.classifiers.items()
            }
            self.shared.put(self.replica, json.dumps([time.time(), families, served]).encode())

    def collect(self) -> Iterable[Metric]:
        self.post()  # all are then read from one place, so no count goes back between scrapes
        merged: dict[str, Metric] = {}
        oldest: dict[str, list[float]] = {}  # when each version went live, and its number
        for replica, content in sorted(self.shared.read_all().items()):
            posted, families, served = json.loads(content)
            if (silence := time.time() - posted) > SECONDS_UNTIL_FORGOTTEN:
                self.shared.delete(replica)
                continue
            present = silence <= SECONDS_UNTIL_GONE
            for name, text, kind, samples in families:
                family = merged.setdefault(name, Metric(name, text, kind))
                if present or kind != "gauge":
                    for sample, labels, value in samples:
                        family.add_sample(sample, labels | {"replica": replica}, value)
            if present:
                oldest |= {name: min(own, oldest.get(name, own)) for name, own in served.items()}
        text = "The version that answers requests, on the replica that is furthest behind."
        versions = gauge("served_version", text, "classifier")
        for name, (_, version) in oldest.items():
            versions.add_metric([name], version)
        return [*merged.values(), versions]


def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gptclf_{name}", text, labels=labels)


def _as_json(family: Metric) -> list[object]:
    kept = [(s.name, s.labels, s.value) for s in family.samples if not s.name.endswith("_created")]
    return [family.name, family.documentation, family.type, kept]
