"""A store in a folder, local or shared. Each file is written aside and then moved into place."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from uuid import uuid4

from gptclf.errors import GptclfError
from gptclf.store.files import Files, Loaded


class Folder(Files):
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, key: str) -> Path:
        return self.root / key

    def location(self, key: str) -> str:
        return str(self.path(key))

    def exists(self, key: str) -> bool:
        return self.path(key).exists()

    def names(self, key: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.path(key)) if name[0] != ".")  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def reading(self, key: str) -> IO[bytes]:
        return self.path(key).open("rb")

    def create(self, key: str, content: bytes) -> bool:
        with self._staged(key) as staged:
            staged.write_bytes(content)
            _sync(staged)
            try:
                os.link(staged, self.path(key))  # unlike a rename, this never replaces
            except FileExistsError:
                return self.path(key).samefile(staged)  # NFS can repeat a link that it has made
        return True

    @contextmanager
    def replacing(self, key: str) -> Iterator[IO[bytes]]:
        with self._staged(key) as staged:
            with staged.open("wb") as file:
                yield file
            _sync(staged)
            staged.replace(self.path(key))

    def create_copies(self, key: str, files: Iterable[Path]) -> None:
        if not self.exists(key):
            with self.filling(key) as staged:
                for file in files:
                    shutil.copyfile(file, staged / file.name)

    @contextmanager
    def filling(self, key: str) -> Iterator[Path]:
        """An empty folder, which takes the key as the block ends, unless another was first."""
        with self._staged(key) as staged:
            staged.mkdir()
            yield staged
            for path in (*staged.iterdir(), staged):
                _sync(path)
            try:
                staged.rename(self.path(key))
            except OSError:
                if not self.exists(key):
                    raise

    def load_copies(self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        return load(self.path(key))

    def delete(self, key: str) -> None:
        _remove(self.path(key))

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
                _remove(staged)
        except OSError as error:
            raise GptclfError(f"cannot write to the store {self.root}: {error.strerror}") from None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
