"""The versions that requests name as NAME@VERSION. Each is loaded when it is first asked for."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gptclf.access import ApiError
from gptclf.errors import GptclfError, InputError, RefusedError, UnreachableError
from gptclf.records.config import check_name
from gptclf.records.version import Approval, split_version
from gptclf.serving.catalog import SECONDS_BETWEEN_RETRIES, Catalog, Served
from gptclf.store.live import approval_of

MAX_NAMED = 8  # that are held at once, besides those that are live or on trial
SECONDS_UNTIL_UNLOADED = 600.0  # with no request
SECONDS_BETWEEN_CHECKS = 30.0  # of whether one has been pruned, or refused by a later report

type Key = tuple[str, int]  # a classifier's name, and a version

logger = logging.getLogger("ray.serve")


@dataclass
class _Held:
    served: Served
    used: float  # on the monotonic clock


class NamedVersions:
    """One thread changes what is held, by swapping one reference, so requests need no lock."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._held: dict[Key, _Held] = {}
        self._failed: dict[Key, float] = {}  # when. Another attempt may cost the loading of a base
        self._checked = time.monotonic()
        self._loader = ThreadPoolExecutor(1, "named-versions")

    def loaded(self) -> list[Served]:
        return [held.served for held in self._held.values()]

    async def get(self, model: str) -> Served:
        try:
            name, number = split_version(model)
            key = check_name(name), number or 0
        except InputError as error:
            raise ApiError(404, f"There is no such classifier: {error}", "model") from None
        if served := self._find(key):
            return served
        return await asyncio.wrap_future(self._loader.submit(self._load, key))

    def review(self) -> None:
        """Let go of the versions that are idle, or that may no longer be served."""
        if self._held and time.monotonic() - self._checked >= SECONDS_BETWEEN_CHECKS:
            self._checked = time.monotonic()
            self._loader.submit(self._drop_stale).result()

    def _find(self, key: Key) -> Served | None:
        for _, served in self.catalog.roles():
            if (served.name, served.version) == key:
                return served
        if held := self._held.get(key):
            held.used = time.monotonic()
            return held.served
        return None

    def _load(self, key: Key) -> Served:
        if served := self._find(key):  # an earlier request has loaded it meanwhile
            return served
        subject = f"{key[0]} version {key[1]}"
        unloadable = ApiError(404, f"{subject} could not be loaded: see the server's log", "model")
        if key in self._failed and time.monotonic() - self._failed[key] < SECONDS_BETWEEN_RETRIES:
            raise unloadable
        try:
            approval = self._approval(key)
            self._make_room(key)
            served = self.catalog.load(key[0], approval)
        except ApiError:
            raise
        except UnreachableError:
            raise ApiError(503, f"The store is out of reach, and holds {subject}") from None
        except Exception as error:  # its message could name the store's place
            logger.warning("Not loading %s: %s", subject, error)
            self._failed[key] = time.monotonic()
            raise unloadable from None
        self._held = self._held | {key: _Held(served, time.monotonic())}
        return served

    def _approval(self, key: Key) -> Approval:
        (name, number), store = key, self.catalog.store
        if not (version := store.at(name, number)).prepared:
            raise ApiError(404, f"There is no {version}", "model")
        try:
            return approval_of(store, version)
        except RefusedError:
            raise ApiError(404, f"{version} has not passed the gate", "model") from None

    def _make_room(self, key: Key) -> None:
        """Drop the least recently used. Named versions hold at most one base of their own."""
        bases = {engine.base.hash for engine in self.catalog.generators().values()}
        bases |= {served.base.hash for _, served in self.catalog.roles()}
        kept = sorted(self._held.items(), key=lambda item: item[1].used)
        if (needed := self.catalog.store.at(*key).manifest().base.hash) not in bases:
            kept = [item for item in kept if item[1].served.base.hash in bases | {needed}]
        self._held = dict(kept[max(len(kept) + 1 - MAX_NAMED, 0) :])

    def _drop_stale(self) -> None:
        def stays(key: Key) -> bool:
            try:
                self._approval(key)
            except ApiError:
                return not self.catalog.store.exists()  # a mount that is gone says nothing of it
            except GptclfError, OSError:  # as for a live version, what is loaded goes on serving
                pass
            return True

        since = time.monotonic() - SECONDS_UNTIL_UNLOADED
        self._held = {k: h for k, h in self._held.items() if h.used > since and stays(k)}
