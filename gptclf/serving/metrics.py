"""Counts a replica's requests, and lets any replica answer a scrape for all of them."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gptclf.inference.scheduler import Tag
from gptclf.serving.catalog import Catalog

_LABELS = ["route", "classifier"]  # on a generation route, the second is the base
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_CONFIDENCES = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Traffic:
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
        self._cut = counter("truncated_texts", "Texts that were cut.")
        self._labels = counter("predictions", "Labels chosen; empty for none.", "label")
        self._confidence = histogram("confidence", "Of the likeliest label.", _CONFIDENCES)
        self._generated = counter("generated_tokens", "Tokens generated.")

    def count_request(self, route: str, models: Sequence[str], status: int, seconds: float) -> None:
        for model in set(models) or [""]:
            self._requests.labels(route, model, status).inc()
            if status == 200:
                self._seconds.labels(route, model).observe(seconds)

    def count_batch(self, tags: Sequence[Tag]) -> None:
        for tag in set(tags):
            self._batches.labels(*tag).observe(len(tags))

    def count_answers(
        self, tag: Tag, probs: Sequence[list[float]], chosen: Sequence[list[str]], cut: int
    ) -> None:
        self._texts.labels(*tag).inc(len(probs))
        self._cut.labels(*tag).inc(cut)
        confidence = self._confidence.labels(*tag)
        for row, labels in zip(probs, chosen, strict=True):
            confidence.observe(max(row))
            for label in labels or [""]:
                self._labels.labels(*tag, label).inc()

    def count_generated(self, tag: Tag, tokens: int) -> None:
        self._generated.labels(*tag).inc(tokens)


# A replica that has been silent for the first is gone. Its counts stay for one more scrape or so.
SECONDS_UNTIL_GONE, SECONDS_UNTIL_FORGOTTEN = 10, 300


class KeyValueStore(Protocol):
    """Storage that all replicas share. Each keeps its metrics there under its own id."""

    def put(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> None: ...

    def read_all(self) -> dict[str, bytes]: ...


class Replicas(Collector):
    """Each series has a `replica` label, so that a restart is a plain reset of its own counters."""

    def __init__(
        self,
        shared: KeyValueStore,
        replica: str,
        catalog: Catalog,
        own: Callable[[], Iterable[Metric]],
    ) -> None:
        self.shared = shared
        self.replica = replica
        self.catalog = catalog
        self.own = own
        self._posting = threading.Lock()  # or an older count could replace a newer one

    def post(self) -> None:
        with self._posting:
            families = [
                [
                    family.name,
                    family.documentation,
                    family.type,
                    [
                        sample[:3]
                        for sample in family.samples
                        if not sample.name.endswith("_created")
                    ],
                ]
                for family in self.own()
            ]
            served = {
                name: [served.pointer.created.timestamp(), served.pointer.version]
                for name, served in self.catalog.classifiers.items()
            }
            self.shared.put(self.replica, json.dumps([time.time(), families, served]).encode())

    def collect(self) -> Iterable[Metric]:
        self.post()  # all are then read from one place, so no count goes back between scrapes
        merged: dict[str, Metric] = {}
        versions: dict[str, Any] = {}
        for replica, content in sorted(self.shared.read_all().items()):
            posted, families, served = json.loads(content)
            if (silence := time.time() - posted) > SECONDS_UNTIL_FORGOTTEN:
                self.shared.delete(replica)
                continue
            present = silence <= SECONDS_UNTIL_GONE
            for name, text, kind, samples in families:
                family = merged.setdefault(name, Metric(name, text, kind))
                for sample, labels, value in samples if present or kind != "gauge" else ():
                    family.add_sample(sample, labels | {"replica": replica}, value)
            for name, version in served.items() if present else ():
                versions[name] = min(version, versions.get(name, version))
        gauge = GaugeMetricFamily(
            "gptclf_served_version",
            "The version that answers requests, on the replica that is furthest behind.",
            labels=["classifier"],
        )
        for name, (_, version) in versions.items():
            gauge.add_metric([name], version)
        yield from (*merged.values(), gauge)
