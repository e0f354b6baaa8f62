"""A store in a folder, local or shared. Each file is written aside and then moved into place."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gptclf.errors import GptclfError
from gptclf.staging import beside, remove, replacing, sync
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
        with self._writing(key) as path, beside(path) as staged:
            staged.write_bytes(content)
            sync(staged)
            try:
                os.link(staged, path)  # unlike a rename, this never replaces
            except FileExistsError:
                return path.samefile(staged)  # NFS can repeat a link that it has made
        return True

    @contextmanager
    def replacing(self, key: str) -> Iterator[IO[bytes]]:
        with self._writing(key) as path, replacing(path) as file:
            yield file

    def create_copies(self, key: str, files: Iterable[Path]) -> None:
        if not self.exists(key):
            with self.filling(key) as staged:
                for file in files:
                    shutil.copyfile(file, staged / file.name)

    @contextmanager
    def filling(self, key: str) -> Iterator[Path]:
        """An empty folder, which takes the key as the block ends, unless another was first."""
        with self._writing(key) as path, beside(path) as staged:
            staged.mkdir()
            yield staged
            for part in (*staged.iterdir(), staged):
                sync(part)
            try:
                staged.rename(path)
            except OSError:
                if not self.exists(key):
                    raise

    def load_copies(self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        return load(self.path(key))

    def delete(self, key: str) -> None:
        remove(self.path(key))

    @contextmanager
    def _writing(self, key: str) -> Iterator[Path]:
        path = self.path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
            sync(path.parent)
        except OSError as error:
            raise GptclfError(f"cannot write to the store {self.root}: {error.strerror}") from None
