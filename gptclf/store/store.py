"""A store: bases, suites and baselines by hash, and classifiers' versions by number.

Reading its records needs no torch, so what does is imported on use.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal, Self, TypeVar

from gptclf.config import check_name, store_location
from gptclf.data.splits import Assignments, Side
from gptclf.errors import DamagedError, InputError
from gptclf.gate.records import Baseline, BaseRef
from gptclf.hashing import hash_bytes
from gptclf.s3 import is_uri
from gptclf.schema import Schema
from gptclf.store.files import MARKER, Files, files_at
from gptclf.store.jobs import Jobs
from gptclf.store.records import Pinned, Plan
from gptclf.store.version import Version

if TYPE_CHECKING:
    from gptclf.gate.suite import Suite
    from gptclf.model.checkpoint import Base

Hashed = TypeVar("Hashed", "Base", "Suite")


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
    def of(cls, given: "str | PathLike[str] | Store | None", *, create: bool = False) -> "Store":
        """By default that of $GPTCLF_STORE, or else the one in this folder."""
        if isinstance(given, Store):
            return given
        return cls.open(store_location(fspath(given) if given else None), create=create)

    def exists(self) -> bool:
        return self.folder.exists(MARKER)

    def add_base(self, base: "Base") -> None:
        self.folder.create_copies(f"bases/{base.hash}", base.files)

    def base(self, ref: BaseRef) -> "Base":
        from gptclf.model.checkpoint import load_base

        return self._verified(load_base, f"bases/{ref.hash}")

    def add_suite(self, suite: "Suite") -> None:
        with TemporaryDirectory() as folder:
            self.folder.create_copies(f"suites/{suite.hash}", suite.save(Path(folder)))

    def suite(self, key: str) -> "Suite":
        from gptclf.gate.suite import load_suite

        return self._verified(load_suite, f"suites/{key}")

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
        """Newest first."""
        for number in reversed(self._numbers(name)):
            version = self.at(name, number)
            if version.prepared:
                yield version

    def version(self, name: str, number: int | None = None) -> Version:
        """The newest one, if no number is given."""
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

    def earlier_sides(self, name: str) -> dict[str, Side]:
        """Return each row's side in the newest version whose record of them can be read."""
        for version in self.versions(name):
            with self.folder.skipping():
                return version.assignments().sides()
        return {}

    def add_version(self, name: str, plan: Plan, assignments: Assignments) -> Version:
        """Runs that start together get different numbers."""
        number = max(self._numbers(name), default=0) + 1
        while not (version := self.at(name, number)).claim(plan, assignments):
            number += 1
        return version

    def _add(self, kind: str, record: Schema) -> str:
        content = record.to_bytes()
        key = hash_bytes(content)
        path = f"{kind}/{key}.json"
        if not self.folder.create(path, content):
            try:
                self.folder.read(path, key)
            except DamagedError:  # its name says what it must hold, so it can be restored
                with self.folder.replacing(path) as file:
                    file.write(content)
        return key

    def _verified(self, load: Callable[[Path], Hashed], key: str) -> Hashed:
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

    def _numbers(self, name: str) -> list[int]:
        return self.folder.numbers(_versions(check_name(name)), suffix="")


def is_name(folder: str) -> bool:
    with suppress(InputError):
        return bool(check_name(folder))
    return False


def _versions(name: str) -> str:
    return f"classifiers/{name}/versions"
