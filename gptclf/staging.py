"""Local files that appear whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4


@contextmanager
def beside(path: Path) -> Iterator[Path]:
    """A hidden name in the same folder. Whatever still has it is removed as the block ends."""
    staged = path.with_name(f".{uuid4().hex}")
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
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
