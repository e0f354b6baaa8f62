"""The store's few operations on a folder. Nothing is overwritten, and nothing shows in part."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from pydantic import ValidationError

from gptclf.errors import DamagedError, GptclfError
from gptclf.hashing import hash_bytes
from gptclf.schema import Schema, describe

Record = TypeVar("Record", bound=Schema)


class Folder:
    """Keys are relative paths. Names that start with a dot are unfinished writes."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, key: str) -> Path:
        return self.root / key

    def exists(self, key: str) -> bool:
        return self.path(key).exists()

    def names(self, key: str) -> list[str]:
        if not self.path(key).is_dir():
            return []
        return sorted(p.name for p in self.path(key).iterdir() if not p.name.startswith("."))

    def numbers(self, key: str) -> list[int]:
        """Of the entries named N or N.json, in order."""
        stems = (name.removesuffix(".json") for name in self.names(key))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read(self, key: str, expected_hash: str | None = None) -> bytes:
        try:
            content = self.path(key).read_bytes()
        except OSError as error:
            raise DamagedError(f"cannot read {self.path(key)}: {error.strerror}") from None
        if expected_hash not in (None, hash_bytes(content)):
            raise DamagedError(f"{self.path(key)} has changed: it does not match its hash")
        return content

    def load(self, key: str, kind: type[Record], expected_hash: str | None = None) -> Record:
        try:
            return kind.model_validate_json(self.read(key, expected_hash))
        except ValidationError as error:
            raise DamagedError(
                f"{self.path(key)} is damaged, or is from a newer gptclf: "
                + describe(error.errors())
            ) from None

    def create(self, key: str, content: bytes) -> bool:
        """Write a new file. False if the key is taken, even by a writer in the same instant."""
        with self._staged(key) as staged:
            staged.write_bytes(content)
            _sync(staged)
            try:
                os.link(staged, self.path(key))  # unlike a rename, this never replaces
            except FileExistsError:
                return False
        return True

    def append(self, key: str, content: bytes) -> int:
        """Add the next of the files 1.json, 2.json and so on, and give its number."""
        number = max(self.numbers(key), default=0) + 1
        while not self.create(f"{key}/{number}.json", content):
            number += 1
        return number

    def create_copies(self, key: str, files: Iterable[Path]) -> None:
        """Copy files into a new subfolder, unless it is there already."""
        if self.exists(key):
            return
        with self._staged(key) as staged:
            staged.mkdir()
            for file in files:
                _sync(shutil.copyfile(file, staged / file.name))
            _sync(staged)
            try:
                staged.rename(self.path(key))
            except OSError:
                if not self.exists(key):
                    raise

    @contextmanager
    def _staged(self, key: str) -> Iterator[Path]:
        parent = self.path(key).parent
        staged = parent / f".{uuid4().hex}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            try:
                yield staged
                _sync(parent)
            finally:
                if staged.is_dir():
                    shutil.rmtree(staged)
                staged.unlink(missing_ok=True)
        except OSError as error:
            raise GptclfError(f"cannot write to the store {self.root}: {error.strerror}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
