"""The store's few operations, wherever it lies. Nothing that is being written shows in part."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path
from typing import IO, NamedTuple, cast

from pydantic import ValidationError
from pydantic_core import from_json

from gptclf.errors import DamagedError, InputError
from gptclf.progress import printable
from gptclf.records import Content, Schema, describe, hash_bytes
from gptclf.records.config import is_uri
from gptclf.store.upgrade import upgrade

MARKER = "store.json"  # what makes a place a store

logger = logging.getLogger(__name__)


class MissingError(DamagedError):
    """A file is not in the store. If it was listed a moment ago, it has just been deleted."""


class Stat(NamedTuple):
    stamp: str  # changes when the file does
    modified: float  # seconds since the epoch


class Files(ABC):
    """Keys are relative paths. Names that start with a dot are unfinished writes."""

    logs_skips = True

    def __str__(self) -> str:
        return self.location("")

    @abstractmethod
    def location(self, key: str) -> str:
        """Return a path or a URI, to show to people."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Return whether there is a file with this key."""

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """List the files and folders in a folder, in order."""

    @abstractmethod
    def walk(self, key: str) -> dict[str, Stat]:
        """List every file below a folder, by its key. On S3, one request lists 1,000."""

    @abstractmethod
    def reading(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """Open a seekable file, or raise FileNotFoundError."""

    @abstractmethod
    def create(self, key: str, content: Content) -> bool:
        """Write a new file. Return False if the key is taken, even in the same instant."""

    @abstractmethod
    def replacing(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file that takes the key's place as the block ends. No version's file may."""

    @abstractmethod
    def create_copies(self, key: str, files: Iterable[Path]) -> None:
        """Copy files into a folder, unless they are there already."""

    @abstractmethod
    def load_copies[Loaded](self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        """Call `load` with a local folder of those files, named like the key's last part."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file or a whole folder, if it is there."""

    @abstractmethod
    def clean_up(self) -> list[str]:
        """Remove the unfinished writes of killed processes, and return their locations."""

    @cached_property
    def skipped(self) -> list[str]:
        """What was wrong with each record that has been skipped."""
        return []

    def skip(self, problem: str) -> None:
        if problem not in self.skipped:
            self.skipped.append(problem)
            if self.logs_skips:
                logger.warning("Skipped: %s", printable(problem))

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """End the block at a damaged record, and name that record. An outage is still raised."""
        try:
            yield
        except DamagedError as error:
            self.skip(str(error))

    def numbers(self, key: str, suffix: str = r"\.json") -> list[int]:
        """List the numbers that name entries, in order. `suffix` is a pattern for what follows."""
        found = (re.fullmatch(rf"([1-9][0-9]*){suffix}", name) for name in self.names(key))
        return sorted({int(match[1]) for match in found if match})

    def read(self, key: str, expected_hash: str | None = None) -> bytes:
        with self._damage_named(key):
            content = self._read(key)
        if expected_hash is not None:
            self._require_hash(key, hash_bytes(content), expected_hash)
        return content

    @contextmanager
    def verified(self, key: str, expected_hash: str) -> Iterator[IO[bytes]]:
        """Open a file that may be too large to read whole, once it has matched its hash."""
        with ExitStack() as stack:
            with self._damage_named(key):
                file = stack.enter_context(self.reading(key))
                found = hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()
            self._require_hash(key, found, expected_hash)
            yield file

    def load[Stored: Schema](
        self, key: str, kind: type[Stored], expected_hash: str | None = None
    ) -> Stored:
        content = self.read(key, expected_hash)
        try:
            return kind.model_validate(upgrade(kind, from_json(content), str(self)))
        except ValidationError as error:
            cause = describe(error.errors())
        except ValueError, LookupError, TypeError, AttributeError:
            cause = "it is not the JSON of such a record"
        raise DamagedError(f"{self.location(key)} is damaged, or is from a newer gptclf: {cause}")

    def replace(self, key: str, content: bytes) -> None:
        with self.replacing(key) as file:
            file.write(content)

    def append(self, key: str, content: bytes) -> int:
        """Add the next of the files 1.json, 2.json and so on, and return its number."""
        number = max(self.numbers(key), default=0) + 1
        while not self.create(f"{key}/{number}.json", content):
            number += 1
        return number

    @contextmanager
    def _damage_named(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = MissingError if isinstance(error, FileNotFoundError) else DamagedError
            raise kind(f"cannot read {self.location(key)}: {error.strerror}") from None

    def _require_hash(self, key: str, found: str, expected: str) -> None:
        if found != expected:
            raise DamagedError(f"{self.location(key)} has changed: it does not match its hash")

    def _read(self, key: str) -> bytes:
        with self.reading(key) as file:
            return file.read()


def files_at(location: str | Path, *, patient: bool = True) -> Files:
    """Return the files of a folder or an S3 URI, untouched. See `s3.client` for `patient`."""
    if is_uri(location):
        from gptclf.store.bucket import Bucket

        return Bucket(str(location), patient=patient)
    from gptclf.store.folder import Folder

    root = Path(location).expanduser().absolute()
    if "working_dir_files" in root.parts:
        raise InputError(
            f"the store {location} would lie in the job's working folder, which Ray deletes: "
            "give --store an S3 URI or the full path of a shared folder"
        )
    return Folder(root)
