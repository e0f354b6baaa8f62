"""Runs the suite on each served base, at the start and then periodically."""

import logging
import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gptclf.errors import GptclfError
from gptclf.gate.baseline import shipped_baselines
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import Suite, load_suite, stored_suite
from gptclf.inference.engine import Engine
from gptclf.inference.scheduler import Scheduler
from gptclf.records.gate import Baseline
from gptclf.serving.catalog import Catalog

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class ReplayResult:
    differing: int  # cases
    at: float  # seconds since the epoch


class SuiteReplayer:
    """The suite is the scheduler's background work, so requests go first."""

    def __init__(self, catalog: Catalog, scheduler: Scheduler, seconds_between: float) -> None:
        self.catalog = catalog
        self.scheduler = scheduler
        self.seconds_between = seconds_between
        # Kept, so that it goes on when the store is out of reach.
        self._baselines: WeakKeyDictionary[Engine, tuple[Suite, Baseline]] = WeakKeyDictionary()
        self._tried: WeakKeyDictionary[Engine, float] = WeakKeyDictionary()
        self._results: WeakKeyDictionary[Engine, ReplayResult] = WeakKeyDictionary()

    def results(self) -> dict[str, ReplayResult]:
        """Return the last result by base id. A base that has no baseline has no result."""
        bases = self.catalog.generators().items()
        return {base: found for base, engine in bases if (found := self._results.get(engine))}

    def run_due(self) -> None:
        for base, engine in self.catalog.generators().items():
            tried = self._tried.get(engine)
            if tried is None or time.monotonic() - tried >= self.seconds_between:
                try:
                    self._replay(base, engine)
                except (GptclfError, OSError) as error:
                    logger.warning("Cannot replay the suite on %s: %s", base, error)
                finally:
                    self._tried[engine] = time.monotonic()

    def _replay(self, base: str, engine: Engine) -> None:
        if engine not in self._baselines:
            self._baselines[engine] = self._find_baseline(engine)
        suite, baseline = self._baselines[engine]
        examiner = Examiner(engine, suite, baseline)
        replies = examiner.replies_as_served()
        futures = self.scheduler.generate(engine, replies, background=True)
        for reply, future in zip(replies, futures, strict=True):
            if error := future.exception():
                reply.error = type(error).__name__
        differing = len(examiner.judge_as_served(replies).differences)
        self._results[engine] = ReplayResult(differing, time.time())
        if differing:
            logger.error("%s departs from its baseline in %d cases", base, differing)

    def _find_baseline(self, engine: Engine) -> tuple[Suite, Baseline]:
        store = self.catalog.store
        for served in self.catalog.classifiers.values():
            if served.generator is engine:
                plan = store.version(served.name, served.pointer.version).plan()
                return stored_suite(store, plan.suite), store.baseline(plan.baseline)
        built_in = load_suite()
        for baseline in [*shipped_baselines(), *store.baselines()]:
            if baseline.base.hash == engine.base.hash:
                same = baseline.suite == built_in.hash
                return built_in if same else stored_suite(store, baseline.suite), baseline
        raise GptclfError("it has no baseline. `gptclf baseline` records one")
