"""Surveys a store in the background, and answers scrapes from the last survey."""

import logging
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gptclf.errors import GptclfError, UnreachableError
from gptclf.monitoring.series import Sample, as_text, gate_samples, job_samples, live_samples
from gptclf.records import Schema
from gptclf.records.config import is_uri
from gptclf.records.data import Assignments
from gptclf.records.gate import Baseline, GateReport
from gptclf.records.version import Job, Manifest, Plan, Pointer
from gptclf.store.bucket import Bucket
from gptclf.store.files import MissingError, Stat
from gptclf.store.store import Store, is_name

SECONDS_TO_WAIT = 0.4  # for a fresh survey, before the previous one is given
SECONDS_UNTIL_HUNG = 120  # a mount that hangs raises no error
SECONDS_COSTLY = 0.1  # of CPU time
_REST_FACTOR = 50  # a sparing collector rests this many times the cost
_MAX_REST_SECONDS = 60
MAX_CHECKS = 500  # of records in one survey. The next survey goes on with the rest
_S3_READERS = 8  # who mostly wait for the network

_ROWS = r"classifiers/([^/]+)/versions/([1-9]\d*)/rows\.json"
_RECORDS: dict[str, type[Schema]] = {
    r"baselines/[^./][^/]*": Baseline,
    r"classifiers/[^/]+/live/[1-9]\d*\.json": Pointer,
    r"classifiers/[^/]+/jobs/[1-9]\d*\.json": Job,
    r"classifiers/[^/]+/versions/[1-9]\d*/plan\.json": Plan,
    r"classifiers/[^/]+/versions/[1-9]\d*/classifier\.json": Manifest,
    r"classifiers/[^/]+/versions/[1-9]\d*/gate/[1-9]\d*\.json": GateReport,
    _ROWS: Assignments,
}
_ANY_RECORD = re.compile("|".join(_RECORDS))
_UNREADABLE = as_text([Sample("store_readable", 0)])

logger = logging.getLogger(__name__)


class StoreCollector:
    """A scrape starts a survey, unless one is under way. The text is kept, being slow to make."""

    def __init__(self, location: str, *, sparing: bool = False) -> None:
        """A `sparing` collector rests after a costly survey, so that requests get the GIL."""
        self._sparing = sparing
        self._survey = Survey(location)
        self._info = as_text([Sample("store_info", 1, (location,))])
        self._text = _UNREADABLE
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._began = self._rested = 0.0

    def start_survey(self) -> threading.Thread:
        with self._starting:
            if not self._thread or not (self._thread.is_alive() or time.monotonic() < self._rested):
                self._began = time.monotonic()
                self._thread = threading.Thread(target=self._take, daemon=True)
                self._thread.start()
            return self._thread

    def scrape(self) -> bytes:
        thread = self.start_survey()
        thread.join(SECONDS_TO_WAIT)
        hung = thread.is_alive() and time.monotonic() - self._began > SECONDS_UNTIL_HUNG
        return self._info + (_UNREADABLE if hung else self._text)

    def _take(self) -> None:
        before = time.thread_time()
        samples, readable = self._survey.take()
        self._text = as_text([*samples, Sample("store_readable", readable)])
        if self._sparing and (cost := time.thread_time() - before) > SECONDS_COSTLY:
            self._rested = time.monotonic() + min(cost * _REST_FACTOR, _MAX_REST_SECONDS)


@dataclass(frozen=True)
class Listing:
    """One pass over a store's file names, which tells what has changed."""

    store: Store
    files: dict[str, Stat]


def list_store(location: str, name: str = "") -> Listing:
    """List one classifier, or else all. It gives up within seconds if S3 does not answer."""
    store = Store.open(location, patient=False)
    walk = store.folder.walk
    files = walk(f"classifiers/{name}") if name else walk("classifiers") | walk("baselines")
    return Listing(Store(_ListedBucket(location, files)) if is_uri(location) else store, files)


@dataclass
class _Exported:
    """What is exported of one classifier."""

    stamp: int  # changes when any of its files does
    samples: list[Sample] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    running: bool = False  # a job that is killed changes no file


class Survey:
    """Reads a store again and again, but only what has changed since the last time."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._exported: dict[str, _Exported] = {}
        self._sound: dict[str, Stat] = {}  # the records that have been checked, as they then were
        self._damaged: dict[str, str] = {}  # what is wrong, by key
        self._faults: set[str] = set()

    def take(self) -> tuple[list[Sample], bool]:
        """Return the samples, and whether every record could be read."""
        now = datetime.now(UTC)
        try:
            listing = list_store(self.location)
            listing.store.folder.logs_skips = False  # `_report` logs each fault once
            with ThreadPoolExecutor(_S3_READERS if is_uri(self.location) else 1) as readers:
                self._read_classifiers(listing, now, readers)
                self._check_records(listing, readers)
        except Exception as error:
            self._report({_describe(error)})
            return [], False
        faults = {fault for one in self._exported.values() for fault in one.faults}
        old = {why for why in self._damaged.values() if not any(why in fault for fault in faults)}
        self._report(faults | old)
        damaged = Counter(map(_owner, self._damaged))
        samples = [Sample("store_read_timestamp_seconds", now.timestamp())]
        samples.append(Sample("damaged_records", damaged[""]).of(""))
        for name, exported in sorted(self._exported.items()):
            if exported.samples or exported.faults or damaged[name]:
                samples += [sample.of(name) for sample in exported.samples]
                samples.append(Sample("classifier_readable", not exported.faults).of(name))
                samples.append(Sample("damaged_records", damaged[name]).of(name))
        return samples, not self._faults

    def _read_classifiers(
        self, listing: Listing, now: datetime, readers: ThreadPoolExecutor
    ) -> None:
        files = defaultdict(list)
        for key, stat in listing.files.items():
            files[key.split("/")[1]].append((key, stat))
        names = filter(is_name, listing.store.folder.names("classifiers"))
        stamps = {name: hash(frozenset(files[name])) for name in names}

        def refresh(name: str) -> None:
            self._exported[name] = self._read(listing.store, name, stamps[name], now)

        self._exported = {
            name: known
            for name, known in self._exported.items()
            if known.stamp == stamps.get(name) and not (known.faults or known.running)
        }
        list(readers.map(refresh, [name for name in stamps if name not in self._exported]))

    def _read(self, store: Store, name: str, stamp: int, now: datetime) -> _Exported:
        exported = _Exported(stamp)
        for samples in gate_samples, live_samples:
            with self._noting(exported.faults):  # `extend` keeps what came before a damaged record
                exported.samples.extend(samples(store, name))
        with self._noting(exported.faults):
            jobs = list(store.jobs(name))
            exported.samples.extend(job_samples(jobs, now))
            exported.running = any(job.alive(now) for job in jobs)
        return exported

    def _check_records(self, listing: Listing, readers: ThreadPoolExecutor) -> None:
        """Read each record once, however old it is, and again only if it changes or is damaged."""
        files = listing.store.folder

        def check(key: str) -> None:
            faults: list[str] = []
            kind = next(kind for pattern, kind in _RECORDS.items() if re.fullmatch(pattern, key))
            named_by = key.split("/")[1].removesuffix(".json") if kind is Baseline else None
            with self._noting(faults), suppress(MissingError):
                files.load(key, kind, named_by)
            if faults:
                self._damaged[key] = faults[0]
            else:
                self._sound[key] = listing.files[key]
                self._damaged.pop(key, None)

        records = _records(listing)
        self._sound = {key: stat for key, stat in self._sound.items() if records.get(key) == stat}
        self._damaged = {key: why for key, why in self._damaged.items() if key in records}
        due = sorted(records.keys() - self._sound.keys(), key=lambda key: key in self._damaged)
        list(readers.map(check, due[:MAX_CHECKS]))
        for stray in (name for name in files.names("classifiers") if not is_name(name)):
            key = f"classifiers/{stray}"
            if files.names(f"{key}/versions"):
                self._damaged[key] = f"{files.location(key)!r} does not have a classifier's name"

    @contextmanager
    def _noting(self, faults: list[str]) -> Iterator[None]:
        """A fault in one record leaves the others to be read. An outage ends the survey."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UnreachableError):
                # This raises in an outage, and not if a single request timed out.
                Store.open(self.location, patient=False)
            faults.append(_describe(error))

    def _report(self, faults: set[str]) -> None:
        for fault in sorted(faults - self._faults):
            logger.warning("Cannot read the store: %s", fault)
        self._faults = faults


class _ListedBucket(Bucket):
    """A request lists 1,000 keys, where asking each version if it was gated would take two."""

    def __init__(self, uri: str, files: dict[str, Stat]) -> None:
        super().__init__(uri, patient=False)
        self._files = files
        self._children: dict[str, set[str]] = defaultdict(set)
        for key in files:
            while "/" in key:
                key, _, name = key.rpartition("/")
                self._children[key].add(name)

    def exists(self, key: str) -> bool:
        return key in self._files

    def names(self, key: str) -> list[str]:
        return sorted(name for name in self._children.get(key, ()) if name[:1] not in ("", "."))


def _records(listing: Listing) -> dict[str, Stat]:
    """Choose the files to check. Lists of rows are large, and a run reads only the newest."""
    keys, rows = [], defaultdict(list)
    for key in filter(_ANY_RECORD.fullmatch, listing.files):
        if found := re.fullmatch(_ROWS, key):
            rows[found[1]].append((int(found[2]), key))
        else:
            keys.append(key)
    keys += [max(numbered)[1] for numbered in rows.values()]
    return {key: listing.files[key] for key in keys if key.startswith("baselines/") or _owner(key)}


def _owner(key: str) -> str:
    """Return the classifier that a file belongs to, or an empty name."""
    top, name = key.split("/")[:2]
    return name if top == "classifiers" and is_name(name) else ""


def _describe(error: Exception) -> str:
    """An unforeseen error's message could quote a record."""
    return str(error) if isinstance(error, GptclfError | OSError) else type(error).__name__
