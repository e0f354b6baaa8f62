"""Local files that appear whole, or not at all."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from gptclf.hashing import hash_bytes

SECONDS_UNTIL_ABANDONED = 3600  # with no write

_STAGED = re.compile(r"\.([0-9a-f]{16}-)?[0-9a-f]{32}")  # earlier releases wrote no prefix


@contextmanager
def beside(path: Path) -> Iterator[Path]:
    """A hidden name in the same folder. Whatever still has it is removed as the block ends."""
    staged = path.with_name(_prefix(path) + uuid4().hex)
    try:
        yield staged
    finally:
        remove(staged)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """What is written takes the file's place, and its permissions, as the block ends."""
    with beside(path) as staged:
        with staged.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, staged)
            yield file
        sync(staged)
        staged.replace(path)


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


def remove_staged_for(path: Path) -> None:
    """Remove every staged copy of a path that is now in place, since none can take it any more."""
    for staged in path.parent.glob(f"{_prefix(path)}*"):
        with suppress(OSError):
            remove(staged)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prefix(path: Path) -> str:
    """The name itself could be too long to add to."""
    return f".{hash_bytes(os.fsencode(path.name))[:16]}-"
