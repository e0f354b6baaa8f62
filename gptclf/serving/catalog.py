"""What a server holds: the store's live classifiers, and one engine for each of their bases."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from gptclf.choices import Precision
from gptclf.errors import GptclfError, InputError
from gptclf.gate.records import BaseRef
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import Base, checkpoint_files, load_base, read_shape
from gptclf.model.classifier import Classifier
from gptclf.model.device import choose_precision, return_free_memory
from gptclf.model.generation import Generation
from gptclf.model.hub import locate_base
from gptclf.pipeline.scoring import text_columns
from gptclf.store.live import approved, history, live
from gptclf.store.records import Pointer
from gptclf.store.store import Store

SECONDS_BETWEEN_RETRIES = 30.0  # of a refused version, which can cost the loading of a base

logger = logging.getLogger("ray.serve")

Source = tuple[str, Callable[[], Base]]  # a base's id, and how to load it
Result = TypeVar("Result")


def in_passing(work: Callable[[], Result]) -> Result:
    """In a thread that then ends, as all tensor work outside the scheduler must be.

    Each thread that uses torch keeps a team of OpenMP workers. With more of those than cores they
    sleep between operations, and every request takes twice as long.
    """
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()
    finally:
        return_free_memory()


@dataclass(frozen=True)
class Served:
    name: str
    pointer: Pointer
    base: BaseRef
    generator: Engine  # the base's own
    engine: Engine  # that of the classifier's precision
    precision: Precision
    classifier: Classifier
    columns: tuple[str, ...]  # the fields of a text


class Catalog:
    """`refresh` loads first and then swaps one reference, so requests need no lock."""

    def __init__(
        self,
        store: Store,
        default_base: Source,
        device: torch.device,
        precision: Precision = "int8",
    ) -> None:
        """`precision` is the lowest that any classifier gets."""
        self.precision = precision
        self.store = store
        self.device = device
        self.classifiers: dict[str, Served] = {}
        self.refused: dict[str, str] = {}  # why a live version is not served, by name
        self._tried: dict[str, tuple[Pointer, float]] = {}
        self.default_base, load = default_base  # answers completions that name no model
        self._default_engine = in_passing(lambda: self._start(load()))
        self.refresh()

    def versions(self) -> dict[str, int]:
        return {name: served.pointer.version for name, served in self.classifiers.items()}

    def generators(self) -> dict[str, Engine]:
        """By base id."""
        engines = {served.base.id: served.generator for served in self.classifiers.values()}
        return engines | {self.default_base: self._default_engine}

    def refresh(self) -> None:
        """Follow the live pointers. Whatever cannot be loaded leaves its predecessor serving."""
        for name in self.store.names():
            try:
                self._follow(name)
            except Exception as error:  # even a full GPU must not stop the other classifiers
                first = name not in self.refused
                if self.refused.get(name) != str(error):
                    logger.warning("Not loading the live version of %s: %s", name, error)
                self.refused = self.refused | {name: str(error)}
                if first and name not in self.classifiers:
                    self._fall_back(name)

    def _fall_back(self, name: str) -> None:
        """To what a server that had been running all along would still be serving."""
        with suppress(GptclfError, OSError):
            for pointer in reversed(history(self.store, name)[:-1]):
                with suppress(GptclfError):
                    self.classifiers = self.classifiers | {name: self._load(name, pointer)}
                    return

    def _follow(self, name: str) -> None:
        pointer, current = live(self.store, name), self.classifiers.get(name)
        if pointer and (current is None or current.pointer != pointer):
            tried, when = self._tried.get(name, (None, 0.0))
            if tried == pointer and time.monotonic() - when < SECONDS_BETWEEN_RETRIES:
                return
            self._tried[name] = pointer, time.monotonic()
            self.classifiers = self.classifiers | {name: self._load(name, pointer)}
        self.refused = {key: why for key, why in self.refused.items() if key != name}

    def _load(self, name: str, pointer: Pointer) -> Served:
        return in_passing(partial(self._read, name, pointer))

    def _read(self, name: str, pointer: Pointer) -> Served:
        version = self.store.version(name, pointer.version)
        manifest, report = approved(version, pointer)
        engines = [self._default_engine, *(own.generator for own in self.classifiers.values())]
        engine = next((e for e in engines if e.base.hash == manifest.base.hash), None)
        if engine is None:
            version.weights(manifest)  # refuse a damaged artifact before loading a base for it
            engine = self._start(self.store.base(manifest.base))
        method = manifest.spec.method
        precision = choose_precision(self.precision, report.precisions, self.device, method)
        own = engine.at(precision)
        classifier = version.ready(manifest, own)
        columns = text_columns(version.plan())
        return Served(name, pointer, manifest.base, engine, own, precision, classifier, columns)

    def _start(self, base: Base) -> Engine:
        engine = Engine(base, self.device)
        engine.step([Generation(base.tokenizer, [base.tokenizer.start], 1)])  # warm up
        return engine


def find_default_base(store: Store, wanted: str | None) -> Source:
    """The base with that id, from the store if a classifier uses it.

    With no id: that of the first live classifier, or else of the first prepared one.
    """
    for only_live in (True, False):
        for name in store.names():
            with suppress(GptclfError):  # one damaged classifier must not stop the others
                pointer = live(store, name)
                ref = store.version(name, pointer.version if pointer else None).plan().base
                if (pointer or not only_live) and wanted in (None, ref.id):
                    return ref.id, partial(store.base, ref)
    if wanted is None:
        raise InputError(f"{store} holds no classifier: run one, or give --base")
    folder = locate_base(wanted).absolute()
    read_shape(folder)
    checkpoint_files(folder)
    return wanted, partial(load_base, folder)
