"""The store's few operations, wherever it lies. Nothing that is being written shows in part."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, TypeVar

from pydantic import ValidationError

from gptclf.errors import DamagedError
from gptclf.hashing import hash_bytes
from gptclf.schema import Schema, describe

Record = TypeVar("Record", bound=Schema)
Loaded = TypeVar("Loaded")

MARKER = "store.json"  # what makes a place a store


class Files(ABC):
    """Keys are relative paths. Names that start with a dot are unfinished writes."""

    def __str__(self) -> str:
        return self.location("")

    @abstractmethod
    def location(self, key: str) -> str:
        """A path or a URI, for people."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Of a file."""

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """Of the files and folders in a folder, in order."""

    @abstractmethod
    def reading(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """A seekable file. FileNotFoundError if there is none."""

    @abstractmethod
    def create(self, key: str, content: bytes) -> bool:
        """Write a new file. False if the key is taken, even by a writer in the same instant."""

    @abstractmethod
    def replacing(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """What is written takes the key's place as the block ends. Not for a version's files."""

    @abstractmethod
    def create_copies(self, key: str, files: Iterable[Path]) -> None:
        """Copy files into a folder, unless they are there already."""

    @abstractmethod
    def load_copies(self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        """`load` gets a local folder with those files, which has the key's last name."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """A file or a whole folder, if it is there."""

    def numbers(self, key: str) -> list[int]:
        """Of the entries named N or N.json, in order."""
        stems = (name.removesuffix(".json") for name in self.names(key))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read(self, key: str, expected_hash: str | None = None) -> bytes:
        try:
            content = self._read(key)
        except OSError as error:
            raise DamagedError(f"cannot read {self.location(key)}: {error.strerror}") from None
        if expected_hash not in (None, hash_bytes(content)):
            raise DamagedError(f"{self.location(key)} has changed: it does not match its hash")
        return content

    def load(self, key: str, kind: type[Record], expected_hash: str | None = None) -> Record:
        try:
            return kind.model_validate_json(self.read(key, expected_hash))
        except ValidationError as error:
            raise DamagedError(
                f"{self.location(key)} is damaged, or is from a newer gptclf: "
                + describe(error.errors())
            ) from None

    def append(self, key: str, content: bytes) -> int:
        """Add the next of the files 1.json, 2.json and so on, and give its number."""
        number = max(self.numbers(key), default=0) + 1
        while not self.create(f"{key}/{number}.json", content):
            number += 1
        return number

    def _read(self, key: str) -> bytes:
        with self.reading(key) as file:
            return file.read()
