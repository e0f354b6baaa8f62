"""The bytes of a file, an S3 object or a pipe, unpacked, and readable any number of times."""

import gzip
import hashlib
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZipFile

from gptclf.errors import InputError
from gptclf.records.config import STANDARD_INPUT, is_uri
from gptclf.store import s3

MAX_FILE_BYTES, MAX_ROWS = 2**30, 5_000_000  # for what is held in memory
MAX_OBJECTS = 10_000_000  # of a JSON file that is loaded whole
BLOCK = 2**16
# Real text packs about 4 to 1, and a sheet's XML up to 30 to 1.
MAX_EXPANSION, HARMLESS_BYTES = 200, 2**26


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    suffix: str  # in lower case, without .gz
    file: IO[bytes]
    limited: bool  # to MAX_FILE_BYTES
    is_unzipped: bool = False

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self.file), BLOCK)

    def size(self) -> int:
        return self.file.seek(0, io.SEEK_END)

    def hash(self) -> str:
        return hashlib.file_digest(_Cursor(self.file), "sha256").hexdigest()

    def unzipped(self, archive: ZipFile, member: str, stack: ExitStack) -> Source:
        check_size(self.name, archive.getinfo(member).file_size, self.limited, self.size())
        file = _spool(archive.open(member), self.name, self.limited, stack)
        return Source(self.name, PurePath(member.lower()).suffix, file, self.limited, True)


class _Cursor(io.RawIOBase):
    """A position of its own in a shared file, which a nameless file cannot get by reopening."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.file.seek(self.position)
        self.position = self.file.seek(offset, whence)
        return self.position

    def readinto(self, buffer: Any) -> int:
        self.file.seek(self.position)
        block = self.file.read(len(buffer))
        buffer[: len(block)] = block
        self.position += len(block)
        return len(block)


@contextmanager
def open_source(location: str | Path, *, limited: bool = True) -> Iterator[Source]:
    name = "standard input" if location == STANDARD_INPUT else str(location)
    with ExitStack() as stack:
        try:
            file = _fetch(location, name, limited, stack)
            if _Cursor(file).read(2) == b"\x1f\x8b":
                file.seek(0)
                file = _spool(gzip.GzipFile(fileobj=file), name, limited, stack, packed=file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is a truncated or damaged gzip file ({error})") from None
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror or error}") from None
        source = Source(name, PurePath(name.lower().removesuffix(".gz")).suffix, file, limited)
        check_size(name, source.size(), limited)
        yield source


def check_size(name: str, size: int, limited: bool, packed: int | None = None) -> None:
    if limited and size > MAX_FILE_BYTES:
        unpacked = "" if packed is None else ", once unpacked"
        raise InputError(f"{name} is over the limit of {MAX_FILE_BYTES:,} bytes{unpacked}")
    harmless = HARMLESS_BYTES if limited else 4 * HARMLESS_BYTES  # what is streamed costs only disk
    if packed is not None and size > max(harmless, packed * MAX_EXPANSION):
        raise InputError(f"{name} is over the limit of unpacking to {MAX_EXPANSION} times its size")


def check_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name} is over the limit of {MAX_ROWS:,} labelled rows. Take a sample")


def _fetch(location: str | Path, name: str, limited: bool, stack: ExitStack) -> IO[bytes]:
    if location == STANDARD_INPUT:
        return _spool(sys.stdin.buffer, name, limited, stack)
    if is_uri(location):
        bucket, key = s3.split_uri(name)
        if not key:
            raise InputError(f"{name} names a bucket, and not a file in it")
        with s3.mapping_errors(name):
            found = s3.client().get_object(Bucket=bucket, Key=key)
            stack.callback(found["Body"].close)
            check_size(name, found["ContentLength"], limited)
            return _spool(found["Body"], name, limited, stack)
    file = stack.enter_context(Path(location).expanduser().open("rb"))
    return file if file.seekable() else _spool(file, name, limited, stack)


def _spool(
    stream: Any, name: str, limited: bool, stack: ExitStack, packed: IO[bytes] | None = None
) -> IO[bytes]:
    copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
    while block := stream.read(4 * BLOCK):
        copy.write(block)
        check_size(name, copy.tell(), limited, packed.tell() if packed else None)
    return copy
