"""Lets any replica answer a scrape for all of them."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gptclf.serving.catalog import Catalog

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
