"""What a server holds: the live versions, those on trial, and one engine for each base."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from gptclf.backends import choose_precision, return_free_memory
from gptclf.choices import Precision
from gptclf.classifiers.base import Classifier
from gptclf.errors import DamagedError, UnreachableError
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import load_for_inference, stored_base
from gptclf.model.checkpoint import Base
from gptclf.records.classifier import METHODS
from gptclf.records.config import Reading
from gptclf.records.gate import BaseRef
from gptclf.records.version import Approval, Candidate, Pointer
from gptclf.serving.default_base import DefaultBase
from gptclf.stages.predict import text_columns
from gptclf.store.live import Watcher, approved, live, read_log
from gptclf.store.store import Store

SECONDS_BETWEEN_RETRIES = 30.0  # of a refused version, which can cost the loading of a base

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Served:
    """A version of a classifier, loaded."""

    name: str
    pointer: Approval
    base: BaseRef
    generator: Engine  # the base's own
    engine: Engine  # that of the classifier's precision
    precision: Precision
    classifier: Classifier
    columns: tuple[str, ...]  # the fields of a text, or none if the plan is damaged
    label_columns: tuple[str, ...]  # as the training file named them, if it did
    renamed: dict[str, str]  # its names for the classes of the version that it was compared with

    @property
    def version(self) -> int:
        return self.pointer.version


class Trial(NamedTuple):
    candidate: Candidate
    served: Served | None  # None if it could not be loaded
    refusal: str | None
    tried: float  # on the monotonic clock


class Catalog:
    """`refresh` loads first and then swaps one reference, so requests need no lock."""

    def __init__(
        self,
        store: Store,
        base: DefaultBase,
        device: torch.device,
        precision: Precision = "int8",
        kv_budget: int | None = None,
    ) -> None:
        """`precision` is the lowest that any classifier gets. Each base has the `kv_budget`."""
        self.precision, self.kv_budget = precision, kv_budget
        self.store = store
        self.device = device
        self.classifiers: dict[str, Served] = {}
        self.trials: dict[str, Trial] = {}
        self.refused: dict[str, str] = {}  # why a live version is not served, by name
        self._tried: dict[str, tuple[Pointer, float]] = {}  # what was refused, and when
        self._watcher = Watcher(store)
        self.default_base, load = base  # answers completions that name no model
        self._default_engine = in_temporary_thread(lambda: self._start(load(device)))
        self._engines = WeakValueDictionary({self._default_engine.base.hash: self._default_engine})
        self._loading_base = threading.Lock()
        self.refresh()

    def versions(self) -> dict[str, int]:
        return {name: served.version for name, served in self.classifiers.items()}

    def roles(self) -> list[tuple[str, Served]]:
        """List the versions that are loaded, each as "live", "shadow" or "canary"."""
        trials = [(one.candidate.role, one.served) for one in self.trials.values() if one.served]
        return [*(("live", served) for served in self.classifiers.values()), *trials]

    def generators(self) -> dict[str, Engine]:
        """Return the engines that generate, by base id."""
        engines = {served.base.id: served.generator for served in self.classifiers.values()}
        return engines | {self.default_base: self._default_engine}

    def refresh(self) -> None:
        """Follow the live pointers. A version that cannot be loaded leaves an earlier one."""
        due = {name for name in self.refused if not self._tried_lately(name)}
        due |= {name for name, trial in self.trials.items() if _is_due(trial)}
        for name in sorted(self._watcher.moved() | due):
            try:
                self._follow(name)
            except Exception as error:  # even a full GPU must not stop the other classifiers
                if self.refused.get(name) != str(error):
                    logger.warning("Not loading the live version of %s: %s", name, error)
                self.refused = self.refused | {name: str(error)}
                if isinstance(error, UnreachableError):  # which says nothing of the version
                    self._tried.pop(name, None)

    def _tried_lately(self, name: str) -> bool:
        tried = self._tried.get(name)
        return tried is not None and time.monotonic() - tried[1] < SECONDS_BETWEEN_RETRIES

    def _follow(self, name: str) -> None:
        pointer, trial = live(self.store, name), self.trials.get(name)
        candidate = pointer.candidate if pointer else None
        staying = {one.version for one in (pointer, candidate) if one}
        if trial and trial.candidate.version not in staying:  # before loading, which can be slow
            self._end_trial(name)
        try:
            self._follow_live(name, pointer)
        finally:
            self._follow_candidate(name, candidate)

    def _follow_candidate(self, name: str, candidate: Candidate | None) -> None:
        """If it cannot be loaded, the live version answers alone."""
        trial = self.trials.get(name)
        if candidate is None:
            self._end_trial(name)
        elif trial is None or trial.candidate != candidate or _is_due(trial):
            served, refusal = None, None
            try:
                served = self.load(name, candidate)
            except Exception as error:
                refusal = str(error)
                if trial is None or trial.refusal != refusal:
                    logger.warning("Not loading the %s of %s: %s", candidate.role, name, error)
            self.trials = self.trials | {name: Trial(candidate, served, refusal, time.monotonic())}

    def _end_trial(self, name: str) -> None:
        if name in self.trials:
            self.trials = {key: trial for key, trial in self.trials.items() if key != name}

    def _follow_live(self, name: str, pointer: Pointer | None) -> None:
        current = self.classifiers.get(name)
        if pointer and (current is None or current.pointer != pointer):
            if self._tried_lately(name) and self._tried[name][0] == pointer:
                return
            try:
                self._serve(name, pointer)
            except UnreachableError:
                raise
            except Exception:
                self._tried[name] = pointer, time.monotonic()
                self._fall_back(name)
                raise
        self._tried.pop(name, None)
        self.refused = {key: why for key, why in self.refused.items() if key != name}

    def _fall_back(self, name: str) -> None:
        """Serve the newest earlier version that loads, and never one that was rolled back."""
        log, current = read_log(self.store, name), self.classifiers.get(name)
        if current and current.version not in log.withdrawn():
            return
        for pointer in log.fallbacks():
            with suppress(Exception):
                self._serve(name, pointer)
                return
        self.classifiers = {key: own for key, own in self.classifiers.items() if key != name}

    def _serve(self, name: str, pointer: Pointer) -> None:
        self.classifiers = self.classifiers | {name: self.load(name, pointer)}

    def load(self, name: str, pointer: Approval) -> Served:
        """Load a version, unless it is live or on trial already. Any thread may call this."""
        for _, served in self.roles():
            if (served.name, served.pointer.report_hash) == (name, pointer.report_hash):
                return replace(served, pointer=pointer)
        return in_temporary_thread(partial(self._load, name, pointer))

    def _load(self, name: str, pointer: Approval) -> Served:
        version = self.store.version(name, pointer.version)
        manifest, report = approved(version, pointer)
        if (engine := self._engines.get(manifest.base.hash)) is None:
            version.verify_weights(manifest)  # before a base is loaded for a damaged artifact
            engine = self._add_engine(manifest.base)
        method = METHODS[manifest.spec.method]
        precision = choose_precision(
            self.precision, report.precisions, self.device, method, report.tried_coarse_int8
        )
        own = engine.at(precision)
        classifier = load_for_inference(version, manifest, own)
        columns: tuple[str, ...] = ()
        labels: tuple[str, ...] = ()
        with suppress(DamagedError):  # the gate passed the classifier, whatever became of its plan
            plan = version.plan()
            columns, labels = text_columns(plan), tuple((plan.columns or Reading()).label_columns)
        comparison = report.fitness.comparison if report.fitness else None
        renamed = comparison.renamed if comparison else {}
        return Served(
            name,
            pointer,
            manifest.base,
            engine,
            own,
            precision,
            classifier,
            columns,
            labels,
            renamed,
        )

    def _add_engine(self, base: BaseRef) -> Engine:
        """It lasts for as long as any version uses it."""
        with self._loading_base:
            if (engine := self._engines.get(base.hash)) is None:
                engine = self._start(stored_base(self.store, base, self.device))
                self._engines[base.hash] = engine
            return engine

    def _start(self, base: Base) -> Engine:
        engine = Engine(base, self.device, kv_budget=self.kv_budget)
        warm_up = Generation(base.tokenizer, [base.tokenizer.start] * 2, 2)  # a prompt and a token
        while not warm_up.done:
            engine.step([warm_up])
        return engine


def _is_due(trial: Trial) -> bool:
    return trial.served is None and time.monotonic() - trial.tried >= SECONDS_BETWEEN_RETRIES


def in_temporary_thread[Result](work: Callable[[], Result]) -> Result:
    """Run the work in a thread that then ends, as all tensor work outside the scheduler must.

    Each thread that uses torch keeps a team of OpenMP workers. With more of those than cores they
    sleep between operations, and every request takes twice as long.
    """
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()
    finally:
        return_free_memory()
