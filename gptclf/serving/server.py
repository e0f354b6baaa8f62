"""One replica's parts, put together. It needs no Ray."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from gptclf.access import Access
from gptclf.inference.scheduler import Limits
from gptclf.monitoring.collector import StoreCollector
from gptclf.serving.api import build_api
from gptclf.serving.catalog import Catalog
from gptclf.serving.replay import Replay
from gptclf.serving.replicas import KeyValueStore, Replicas
from gptclf.serving.router import Router

logger = logging.getLogger("ray.serve")


class Server:
    def __init__(
        self,
        catalog: Catalog,
        access: Access,
        limits: Limits,
        seconds_between_replays: float,
        shared: KeyValueStore,
        replica: str,
    ) -> None:
        self.catalog = catalog
        self.router = Router(catalog, limits)
        self.replay = Replay(catalog, self.router.scheduler, seconds_between_replays)
        self.replicas = Replicas(shared, replica, catalog, self._metrics)
        self.collector = StoreCollector(str(catalog.store), sparing=True)
        self.api = build_api(self.router, access, self.replay, self.replicas, self.collector)

    def start_chores(self) -> None:
        """Each has a thread, so that a store that hangs holds up nothing else."""
        self.collector.start_survey()
        for chore in (self.catalog.refresh, self.replay.run_those_due, self.replicas.post):
            threading.Thread(target=_every_second, args=[chore], daemon=True).start()

    def _metrics(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"gptclf_{name}", text, labels=labels)

        counted = list(self.router.traffic.registry.collect())
        depths = self.router.scheduler.depths()
        seen = {(s.labels["route"], s.labels["classifier"]) for f in counted for s in f.samples}
        queue = gauge("queue_depth", "Texts or generations in hand.", "route", "classifier")
        for tag in seen | depths.keys():
            queue.add_metric(tag, depths[tag])
        refused = gauge("load_refused", "1 if the live version could not be loaded.", "classifier")
        for name in self.catalog.classifiers.keys() | self.catalog.refused.keys():
            refused.add_metric([name], name in self.catalog.refused)
        bases = gauge("served_base", "1 for the base that it is served on.", "classifier", "base")
        for name, served in self.catalog.classifiers.items():
            bases.add_metric([name, served.base.id], 1)
        differing = gauge("replay_differing_cases", "From the baseline, as served.", "base")
        times = gauge("replay_timestamp_seconds", "When the suite last ran here.", "base")
        for base, result in self.replay.results().items():
            differing.add_metric([base], result.differing)
            times.add_metric([base], result.at)
        yield from (*counted, queue, refused, bases, differing, times)


def _every_second(chore: Callable[[], None]) -> None:
    while True:
        try:
            chore()
        except Exception:  # what is loaded goes on serving
            logger.exception("%s failed", chore.__qualname__)
        time.sleep(1)
