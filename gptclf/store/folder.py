"""A store in a folder, local or shared. Each file is written aside and then moved into place."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from gptclf.errors import GptclfError
from gptclf.records import Content, hash_bytes
from gptclf.store.files import Files, Stat

SECONDS_UNTIL_ABANDONED = 3600  # with no write
_STAGED = re.compile(r"\.([0-9a-f]{16}-)?[0-9a-f]{32}")  # earlier releases wrote no prefix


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
        except FileNotFoundError, NotADirectoryError:
            return []

    def walk(self, key: str) -> dict[str, Stat]:
        """It passes over what it cannot open, which then fails only for those who need it."""
        top, found = str(self.path(key)), {}
        for parent, _, names in os.walk(top):
            for name in names:
                with suppress(OSError):
                    stat = os.stat(f"{parent}/{name}")  # noqa: PTH116 (pathlib doubles the time)
                    stamp = f"{stat.st_ino} {stat.st_size} {stat.st_ctime_ns}"
                    found[f"{key}{parent[len(top) :]}/{name}"] = Stat(stamp, stat.st_mtime)
        return found

    def reading(self, key: str) -> IO[bytes]:
        return self.path(key).open("rb")

    def create(self, key: str, content: Content) -> bool:
        with self._writing(key) as path, beside(path) as staged:
            staged.write_bytes(content)
            _sync(staged)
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
        def copy(staged: Path) -> None:
            for file in files:
                shutil.copyfile(file, staged / file.name)

        self.create_folder(key, copy)

    def create_folder(self, key: str, fill: Callable[[Path], None]) -> None:
        """Have `fill` write into an empty folder, which then takes the key, unless it is taken."""
        path = self.path(key)
        remove_abandoned(path.parent)
        if not path.exists():
            with self._writing(key):
                try:
                    with beside(path) as staged:
                        staged.mkdir()
                        fill(staged)
                        for part in (*staged.iterdir(), staged):
                            _sync(part)
                        staged.rename(path)
                except OSError:
                    if not path.exists():  # or else another writer was first
                        raise
        for staged in path.parent.glob(f"{_prefix(path)}*"):  # none can take the key any more
            with suppress(OSError):
                remove(staged)

    def load_copies[Loaded](self, key: str, load: Callable[[Path], Loaded]) -> Loaded:
        return load(self.path(key))

    def delete(self, key: str) -> None:
        remove(self.path(key))

    def clean_up(self) -> list[str]:
        return [str(path) for path in remove_abandoned(self.root)]

    @contextmanager
    def _writing(self, key: str) -> Iterator[Path]:
        path = self.path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
            _sync(path.parent)
        except OSError as error:
            raise GptclfError(f"cannot write to the store {self.root}: {error.strerror}") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the path's place, and its permissions, as the block ends."""
    with beside(path) as staged:
        with staged.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, staged)
            yield file
        _sync(staged)
        staged.replace(path)


@contextmanager
def beside(path: Path) -> Iterator[Path]:
    """Yield a hidden name in the same folder, and remove whatever has it as the block ends."""
    staged = path.with_name(_prefix(path) + uuid4().hex)
    try:
        yield staged
    finally:
        remove(staged)


def remove(path: Path) -> None:
    """Remove a file or a whole folder, which another process may be removing too."""
    while path.is_dir():
        with suppress(FileNotFoundError):
            shutil.rmtree(path)
    path.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> list[Path]:
    """Remove what killed writers staged in a folder or below it, and return those paths."""
    removed = []
    for path in [path for path in folder.rglob(".*") if _STAGED.fullmatch(path.name)]:
        with suppress(OSError):  # its writer has just finished, or it is another user's
            written = max(part.stat().st_mtime for part in (path, *path.glob("*")))
            if time.time() - written > SECONDS_UNTIL_ABANDONED:
                remove(path)
                removed.append(path)
    return removed


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prefix(path: Path) -> str:
    """Stand for the path's name, which could itself be too long to add to."""
    return f".{hash_bytes(os.fsencode(path.name))[:16]}-"
