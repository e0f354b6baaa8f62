"""Any input as a local file that can be read again, and such a file as text."""

import codecs
import gzip
import hashlib
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from tempfile import NamedTemporaryFile
from typing import Any, TextIO
from zipfile import BadZipFile, ZipFile

import chardet

from gptclf.errors import InputError
from gptclf.records.config import STANDARD_INPUT, Reading, is_uri
from gptclf.store import s3

BLOCK = 2**16
MAX_FILE_BYTES, MAX_ROWS = 2**30, 5_000_000  # for what is held in memory
MAX_LINE = 2**26  # characters; it bounds the memory of a file that is streamed
# Real text packs about 4 to 1, and a sheet's XML up to 30 to 1.
MAX_EXPANSION, HARMLESS_BYTES = 200, 2**26
BAD_ARCHIVE = BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError
LITTER = re.compile(r"\..*|thumbs\.db|desktop\.ini|__macosx|", re.IGNORECASE)  # files' names
_TELLING_BYTES = 4096
_ENCODINGS = [
    *("utf-8", "utf-8-sig", "gb18030", "big5"),
    *(f"utf-{bits}{end}" for bits in (16, 32) for end in ("", "-le", "-be")),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
]


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    suffix: str  # in lower case, without .gz
    path: Path
    in_memory: bool  # whether its rows will all be held, which the limits are for

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def starts_with(self, *marks: bytes) -> bool:
        with self.path.open("rb") as file:
            return file.read(8).startswith(marks)

    def hash(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def copied_from(self, stream: Any, stack: ExitStack, packed: int | None = None) -> Source:
        """Put a stream into a temporary file, which lasts as long as the `stack`."""
        copy = stack.enter_context(NamedTemporaryFile())  # noqa: SIM115
        while block := stream.read(BLOCK):
            copy.write(block)
            self.check_size(copy.tell(), packed)
        copy.flush()
        return replace(self, path=Path(copy.name))

    def check_size(self, size: int, packed: int | None = None) -> None:
        if self.in_memory and size > MAX_FILE_BYTES:
            unpacked = ", once unpacked" if packed else ""
            raise self.over_limit(f"{MAX_FILE_BYTES:,} bytes{unpacked}")
        harmless = HARMLESS_BYTES if self.in_memory else 4 * HARMLESS_BYTES
        if packed and size > max(harmless, packed * MAX_EXPANSION):
            raise self.over_limit(f"unpacking to {MAX_EXPANSION} times its size")

    def check_rows(self, count: int) -> None:
        if self.in_memory and count > MAX_ROWS:
            raise self.over_limit(f"{MAX_ROWS:,} labelled rows. Take a sample")

    def over_limit(self, limit: str) -> InputError:
        return InputError(f"{self.name} is over the limit of {limit}")


@contextmanager
def open_source(location: str | Path, *, in_memory: bool = True) -> Iterator[Source]:
    """`location` is a file, an S3 object or a pipe, any of which may be gzipped or zipped."""
    name = "standard input" if location == STANDARD_INPUT else str(location)
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    source = Source(name, suffix, Path(location).expanduser(), in_memory)
    with ExitStack() as stack:
        try:
            if location == STANDARD_INPUT:
                source = source.copied_from(sys.stdin.buffer, stack)
            elif is_uri(location):
                source = _downloaded(source, stack)
            elif not source.path.is_file():
                source = source.copied_from(stack.enter_context(source.path.open("rb")), stack)
            if source.starts_with(b"\x1f\x8b"):
                with gzip.open(source.path) as unpacked:
                    source = source.copied_from(unpacked, stack, source.size)
            if source.starts_with(b"PK\3\4"):
                source = _unzipped(source, stack)
        except (*BAD_ARCHIVE, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is truncated, damaged or locked ({error})") from None
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror or error}") from None
        source.check_size(source.size)
        yield source


def _downloaded(source: Source, stack: ExitStack) -> Source:
    bucket, key = s3.split_uri(source.name)
    if not key:
        raise InputError(f"{source.name} names a bucket, and not a file in it")
    with s3.mapping_errors(source.name):
        found = s3.client().get_object(Bucket=bucket, Key=key)
        stack.callback(found["Body"].close)
        source.check_size(found["ContentLength"])
        return source.copied_from(found["Body"], stack)


def _unzipped(source: Source, stack: ExitStack) -> Source:
    with ZipFile(source.path) as archive:
        names = [n for n in archive.namelist() if not any(map(LITTER.fullmatch, n.split("/")))]
        if any(name.startswith("xl/") or name == "mimetype" for name in names):
            return source  # a workbook
        if len(names) != 1:
            raise InputError(f"{source.name} is a zip of {len(names):,} files. Unzip it")
        with archive.open(names[0]) as member:
            inner = source.copied_from(member, stack, source.size)
    return replace(inner, suffix=PurePath(names[0].lower()).suffix)


class TextFile:
    """Making one decodes the whole source, so that no later reading can fail."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self.source, self.name = source, source.name
        self.encoding, self.notes = _encoding(source.path, reading)
        self.lines = self.longest_line = line = 0  # the length is rounded down to whole blocks
        try:
            with source.path.open("rb") as file:
                for block in codecs.iterdecode(iter(lambda: file.read(BLOCK), b""), self.encoding):
                    if "\0" in block:
                        raise InputError(f"{self.name} is a binary file: it has NUL bytes")
                    self.lines += (ends := block.count("\n") or block.count("\r"))
                    line = 0 if ends else line + len(block)
                    self.longest_line = max(self.longest_line, line)
        except UnicodeDecodeError as error:
            number = self.lines + error.object.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{self.name}, line {number}: not {self.encoding} text. The file is truncated, "
                "binary or in another encoding: save it as UTF-8, or name that with --encoding"
            ) from None

    def open(self) -> TextIO:
        """Only CR and LF end a line, and they are kept. A BOM is skipped."""
        file = self.source.path.open(encoding=self.encoding, newline="")
        if file.read(1) != "\ufeff":
            file.seek(0)
        return file

    def __iter__(self) -> Iterator[str]:
        if self.longest_line > MAX_LINE:
            raise self.source.over_limit(f"{MAX_LINE:,} characters in a line")
        with self.open() as file:
            yield from file

    def blocks(self) -> Iterator[str]:
        with self.open() as file:
            yield from iter(lambda: file.read(BLOCK), "")

    def read(self) -> str:
        return "".join(self.blocks())

    @cached_property
    def head(self) -> str:
        return next(self.blocks(), "")

    def hash(self) -> str:
        """Hash the text, whatever its encoding. Stored plans hold the result."""
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block.encode(errors="surrogatepass"))
        return digest.hexdigest()


def read_text(path: Path) -> str:
    with open_source(path) as source:
        return TextFile(source, Reading()).read()


def _encoding(path: Path, reading: Reading) -> tuple[str, list[str]]:
    """Return the encoding that the user or else chardet names, and what to say of it."""
    sample = _telling_lines(path)
    found = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    found, given = (codecs.lookup(name).name for name in (found, reading.encoding or found))
    # An inherited encoding was given for another file, and this one may be plainly Unicode.
    if reading.is_inherited("encoding") and sample and found.startswith("utf") and found != given:
        return found, [f"read as {found}, and not in the inherited {given}"]
    return given, [] if given.startswith("utf") else [f"read as {given} (--encoding names another)"]


def _telling_lines(path: Path) -> bytes:
    """Return the first lines that are not plain ASCII, after a few that show the language."""
    with path.open("rb") as file:
        if 0 in (block := file.read(BLOCK)):  # UTF-16 or UTF-32, whose lines cannot be told yet
            return block
        file.seek(0)
        opening, lines = file.read(80) + file.readline(BLOCK), b""
        while len(lines) < _TELLING_BYTES and (block := file.read(BLOCK) + file.readline(BLOCK)):
            if not block.isascii():
                lines += b"".join(line for line in block.splitlines(True) if not line.isascii())
    return b"" if (opening + lines).isascii() else opening + lines[:_TELLING_BYTES]
