"""What a server holds: the store's live classifiers, and one engine for each of their bases."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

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
from gptclf.records.gate import BaseRef
from gptclf.records.version import Pointer
from gptclf.serving.default_base import DefaultBase
from gptclf.stages.predict import text_columns
from gptclf.store.live import Watcher, approved, live, read_log
from gptclf.store.store import Store

SECONDS_BETWEEN_RETRIES = 30.0  # of a refused version, which can cost the loading of a base

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Served:
    """A live classifier, loaded."""

    name: str
    pointer: Pointer
    base: BaseRef
    generator: Engine  # the base's own
    engine: Engine  # that of the classifier's precision
    precision: Precision
    classifier: Classifier
    columns: tuple[str, ...]  # the fields of a text, or none if the plan is damaged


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
        self.refused: dict[str, str] = {}  # why a live version is not served, by name
        self._tried: dict[str, tuple[Pointer, float]] = {}  # what was refused, and when
        self._watcher = Watcher(store)
        self.default_base, load = base  # answers completions that name no model
        self._default_engine = in_temporary_thread(lambda: self._start(load(device)))
        self.refresh()

    def versions(self) -> dict[str, int]:
        return {name: served.pointer.version for name, served in self.classifiers.items()}

    def generators(self) -> dict[str, Engine]:
        """Return the engines that generate, by base id."""
        engines = {served.base.id: served.generator for served in self.classifiers.values()}
        return engines | {self.default_base: self._default_engine}

    def refresh(self) -> None:
        """Follow the live pointers. A version that cannot be loaded leaves an earlier one."""
        due = {name for name in self.refused if not self._tried_lately(name)}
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
        pointer, current = live(self.store, name), self.classifiers.get(name)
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
        if current and current.pointer.version not in log.withdrawn():
            return
        for pointer in log.fallbacks():
            with suppress(Exception):
                self._serve(name, pointer)
                return
        self.classifiers = {key: own for key, own in self.classifiers.items() if key != name}

    def _serve(self, name: str, pointer: Pointer) -> None:
        served = in_temporary_thread(partial(self._load, name, pointer))
        self.classifiers = self.classifiers | {name: served}

    def _load(self, name: str, pointer: Pointer) -> Served:
        version = self.store.version(name, pointer.version)
        manifest, report = approved(version, pointer)
        engines = [self._default_engine, *(own.generator for own in self.classifiers.values())]
        engine = next((e for e in engines if e.base.hash == manifest.base.hash), None)
        if engine is None:
            version.verify_weights(manifest)  # before a base is loaded for a damaged artifact
            engine = self._start(stored_base(self.store, manifest.base, self.device))
        method = METHODS[manifest.spec.method]
        precision = choose_precision(self.precision, report.precisions, self.device, method)
        own = engine.at(precision)
        classifier = load_for_inference(version, manifest, own)
        columns: tuple[str, ...] = ()
        with suppress(DamagedError):  # the gate passed the classifier, whatever became of its plan
            columns = text_columns(version.plan())
        return Served(name, pointer, manifest.base, engine, own, precision, classifier, columns)

    def _start(self, base: Base) -> Engine:
        engine = Engine(base, self.device, kv_budget=self.kv_budget)
        warm_up = Generation(base.tokenizer, [base.tokenizer.start] * 2, 2)  # a prompt and a token
        while not warm_up.done:
            engine.step([warm_up])
        return engine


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
