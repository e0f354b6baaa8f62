"""A store: bases, suites and baselines by hash, and classifiers' versions by number."""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Literal, Protocol, Self

from gptclf.errors import DamagedError, InputError
from gptclf.records import Content, Schema, hash_bytes
from gptclf.records.config import check_name, is_uri, store_location
from gptclf.records.data import Assignments, Split
from gptclf.records.gate import Baseline, GateReport
from gptclf.records.training import Prediction
from gptclf.records.version import (
    SECONDS_UNTIL_CRASHED,
    Job,
    Manifest,
    Pinned,
    Plan,
    Predictions,
    split_version,
)
from gptclf.store.files import MARKER, Files, MissingError, files_at

KEPT = 20  # job records, for each classifier


class HasHash(Protocol):
    @property
    def hash(self) -> str: ...


@dataclass(frozen=True)
class Version:
    """One version of a classifier. Each stage adds files to it, and none is ever changed."""

    folder: Files
    key: str
    name: str
    number: int

    def __str__(self) -> str:
        return f"{self.name} version {self.number}"

    @property
    def prepared(self) -> bool:
        return self.folder.exists(f"{self.key}/plan.json")

    @property
    def trained(self) -> bool:
        return self.folder.exists(f"{self.key}/classifier.json")

    def plan(self) -> Plan:
        return self.folder.load(f"{self.key}/plan.json", Plan)

    def assignments(self) -> Assignments:
        return self.folder.load(f"{self.key}/rows.json", Assignments)

    def require_in_sight(self) -> None:
        """Require that this node sees the version, which another node may have prepared."""
        if not self.prepared:
            raise InputError(
                f"the node {socket.gethostname()} does not see the store {self.folder}: "
                "it must be on S3, or in a folder that every node has at that path"
            )

    def require_untrained(self) -> None:
        if self.trained:
            raise InputError(f"{self} is trained already and cannot change: prepare a new one")

    def add_artifact(self, manifest: Manifest, weights: Content, predictions: bytes) -> None:
        self.folder.create(
            f"{self.key}/predictions-{hash_bytes(predictions)[:16]}.json", predictions
        )
        self.folder.create(self._weights_key(manifest), weights)
        if not self.folder.create(f"{self.key}/classifier.json", manifest.to_bytes()):
            self.require_untrained()

    def artifact_hash(self) -> str:
        if not self.trained:
            raise InputError(f"{self} is not trained: run `gptclf finetune {self.name}`")
        return hash_bytes(self.folder.read(f"{self.key}/classifier.json"))

    def manifest(self, artifact: str | None = None) -> Manifest:
        """If `artifact` is given, the manifest must have that hash."""
        return self.folder.load(f"{self.key}/classifier.json", Manifest, artifact)

    def weights(self, manifest: Manifest) -> AbstractContextManager[IO[bytes]]:
        return self.folder.verified(self._weights_key(manifest), manifest.weights)

    def verify_weights(self, manifest: Manifest) -> None:
        with self.weights(manifest):
            pass

    def predictions(self, manifest: Manifest) -> list[Prediction]:
        if not (key := manifest.predictions):
            return []
        return self.folder.load(f"{self.key}/predictions-{key[:16]}.json", Predictions, key).rows

    def reports(self) -> list[int]:
        """List the numbers of its reports. Each run of the gate adds one."""
        return self.folder.numbers(f"{self.key}/gate")

    def add_report(self, report: GateReport, page: str) -> None:
        """Only the page holds users' texts. No hash covers it, so it can be deleted."""
        number = self.folder.append(f"{self.key}/gate", report.to_bytes())
        self.folder.create(f"{self.key}/gate/{number}.html", page.encode())

    def report(self, number: int, expected_hash: str | None = None) -> GateReport:
        return self.folder.load(f"{self.key}/gate/{number}.json", GateReport, expected_hash)

    def latest_report(self) -> GateReport | None:
        return self.report(numbers[-1]) if (numbers := self.reports()) else None

    def report_hash(self, number: int) -> str:
        return hash_bytes(self.folder.read(f"{self.key}/gate/{number}.json"))

    def page(self, number: int) -> bytes:
        return self.folder.read(f"{self.key}/gate/{number}.html")

    def latest_page(self) -> str:
        """Return the path or URI of the latest report's page."""
        return self.folder.location(f"{self.key}/gate/{self.reports()[-1]}.html")

    def delete(self) -> None:
        """Delete the plan first, since nothing sees the rest without it."""
        self.folder.delete(f"{self.key}/plan.json")
        self.folder.delete(self.key)

    def _weights_key(self, manifest: Manifest) -> str:
        # Named by hash, so that an interrupted attempt cannot block the next one.
        return f"{self.key}/weights-{manifest.weights[:16]}.safetensors"


class _Marker(Schema):
    format: Literal[1] = 1


class Store:
    def __init__(self, folder: Files) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    @classmethod
    def open(cls, location: str | Path, *, create: bool = False, patient: bool = True) -> Self:
        store = cls(files_at(location, patient=patient))
        if not store.exists():
            if not create:
                raise InputError(f"there is no store at {store}: see --store")
            store.folder.create(MARKER, _Marker().to_bytes())
        store.folder.load(MARKER, _Marker)
        if create and is_uri(location) and store.folder.create(MARKER, _Marker().to_bytes()):
            raise InputError(
                f"the server of {store} ignores If-None-Match, so jobs could overwrite each other"
            )
        return store

    @classmethod
    def of(cls, given: str | PathLike[str] | Store | None, *, create: bool = False) -> Store:
        """Open the given store, or else that of $GPTCLF_STORE, or else the one in this folder."""
        if isinstance(given, Store):
            return given
        return cls.open(store_location(fspath(given) if given else None), create=create)

    def exists(self) -> bool:
        return self.folder.exists(MARKER)

    def add_baseline(self, baseline: Baseline) -> str:
        return self._add("baselines", baseline)

    def baseline(self, key: str) -> Baseline:
        if not self.folder.exists(f"baselines/{key}.json"):
            raise DamagedError(f"the baseline {key} is missing from {self}")
        return self.folder.load(f"baselines/{key}.json", Baseline, key)

    def baselines(self) -> list[Baseline]:
        """Return those that can be read, newest first."""
        found = []
        for name in self.folder.names("baselines"):
            with self.folder.skipping():
                key = name.removesuffix(".json")
                found.append(self.folder.load(f"baselines/{name}", Baseline, key))
        return sorted(found, key=lambda baseline: baseline.created, reverse=True)

    def add_pinned(self, pinned: Pinned) -> str:
        return self._add("pinned", pinned)

    def pinned(self, key: str) -> Pinned:
        return self.folder.load(f"pinned/{key}.json", Pinned, key)

    def jobs(self, name: str) -> Jobs:
        return Jobs(self.folder, name)

    def names(self) -> list[str]:
        """List the classifiers that have a version."""
        found = []
        for name in self.folder.names("classifiers"):
            if is_name(name):
                if any(self.versions(name)):
                    found.append(name)
            elif self.folder.names(_versions(name)):
                place = self.folder.location(f"classifiers/{name}")
                self.folder.skip(f"{place} does not have a classifier's name")
        return found

    def versions(self, name: str) -> Iterator[Version]:
        """Yield the newest first."""
        for number in reversed(self._numbers(name)):
            version = self.at(name, number)
            if version.prepared:
                yield version

    def version(self, name: str, number: int | None = None) -> Version:
        """Return the newest if no number is given, beside the name or as NAME@VERSION."""
        name, number = split_version(name, number)
        found = next(self.versions(name), None)
        if found is None:
            known = ", ".join(self.names()) or "none"
            raise InputError(f"{self} has no classifier {name!r}. It has: {known}")
        if number is not None and not (found := self.at(name, number)).prepared:
            raise InputError(f"{name} has no version {number}")
        return found

    def at(self, name: str, number: int) -> Version:
        """Return a version without looking whether it exists."""
        return Version(self.folder, f"{_versions(name)}/{number}", name, number)

    def earlier_splits(self, name: str) -> dict[str, Split]:
        """Return each row's split in the newest version whose record of them can be read."""
        for version in self.versions(name):
            with self.folder.skipping():
                return version.assignments().splits()
        return {}

    def add_version(self, name: str, plan: Plan, assignments: Assignments) -> Version:
        """Runs that start together get different numbers. The plan makes the version visible."""
        create, number = self.folder.create, max(self._numbers(name), default=0)
        while True:
            number += 1
            version = self.at(name, number)
            claimed = create(f"{version.key}/rows.json", assignments.to_bytes())
            if claimed and create(f"{version.key}/plan.json", plan.to_bytes()):
                return version

    def load_verified[Hashed: HasHash](self, key: str, load: Callable[[Path], Hashed]) -> Hashed:
        """Load a folder that is named by the hash of its content."""

        def checked(path: Path) -> Hashed:
            try:
                loaded = load(path)
                if loaded.hash == path.name:
                    return loaded
                how = "does not match its hash"
            except InputError as error:
                how = f"cannot be loaded ({error})"
            raise DamagedError(
                f"{self.folder.location(key)} {how}. "
                "Delete it, and the next `gptclf prepare` copies it anew"
            )

        return self.folder.load_copies(key, checked)

    def _add(self, kind: str, record: Schema) -> str:
        content = record.to_bytes()
        key = hash_bytes(content)
        path = f"{kind}/{key}.json"
        if not self.folder.create(path, content):
            try:
                self.folder.read(path, key)
            except DamagedError:  # its name says what it must hold, so it can be restored
                self.folder.replace(path, content)
        return key

    def _numbers(self, name: str) -> list[int]:
        return self.folder.numbers(_versions(check_name(name)), suffix="")


class Jobs:
    """The records of one classifier's jobs. Unlike a version's files, they are rewritten."""

    def __init__(self, files: Files, name: str) -> None:
        self.files = files
        self.key = f"classifiers/{check_name(name)}/jobs"

    def __iter__(self) -> Iterator[Job]:
        """Yield the readable records, newest first."""
        for number in reversed(self.files.numbers(self.key)):
            with self.files.skipping(), suppress(MissingError):  # a new job has just dropped it
                yield self.files.load(self._key(number), Job)

    def versions_in_use(self, now: datetime) -> set[int]:
        """Raise DamagedError if an unreadable record is recent enough to be a running job's."""
        jobs, stats = [], self.files.walk(self.key)
        for key in map(self._key, self.files.numbers(self.key)):
            try:
                jobs.append(self.files.load(key, Job))
            except MissingError:
                continue
            except DamagedError as error:
                if key in stats and now.timestamp() - stats[key].modified < SECONDS_UNTIL_CRASHED:
                    raise DamagedError(f"{error}. Its job may still be running") from None
                self.files.skip(str(error))
        return {job.version for job in jobs if job.version and job.alive(now)}

    def add(self, job: Job) -> int:
        number = self.files.append(self.key, job.to_bytes())
        for old in self.files.numbers(self.key)[:-KEPT]:
            with suppress(OSError):
                self.files.delete(self._key(old))
        return number

    def update(self, number: int, job: Job) -> None:
        self.files.replace(self._key(number), job.to_bytes())

    def _key(self, number: int) -> str:
        return f"{self.key}/{number}.json"


def is_name(folder: str) -> bool:
    with suppress(InputError):
        return bool(check_name(folder))
    return False


def _versions(name: str) -> str:
    return f"classifiers/{name}/versions"
