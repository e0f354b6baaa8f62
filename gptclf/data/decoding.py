"""A source as text. chardet names the encoding, unless the user has."""

import codecs
import hashlib
import io
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import chardet

from gptclf.data.source import BLOCK, Source, open_source
from gptclf.errors import InputError
from gptclf.records.config import Reading

MAX_LINE = 2**26  # characters; it bounds the memory of a file that is streamed
_ENCODINGS = [
    *("utf-8", "utf-8-sig", "gb18030", "big5"),
    *(f"utf-{bits}{end}" for bits in (16, 32) for end in ("", "-le", "-be")),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
]


class Document:
    """Making one reads the source through, so that no later reading can fail."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self.source, self.name, given = source, source.name, reading.encoding
        evidence = _evidence(source)
        detected = chardet.detect(evidence, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        self.encoding = codecs.lookup(detected).name
        self.notes = []
        # An inherited encoding was given for another file, and this one may be plainly Unicode.
        if given and reading.is_inherited("encoding") and evidence and self.is_unicode:
            if (inherited := codecs.lookup(given).name) != self.encoding:
                self.notes.append(f"read as {self.encoding}, and not in the inherited {inherited}")
        elif given:
            self.encoding = codecs.lookup(given).name
        elif not self.is_unicode and _is_damaged_utf8(evidence):
            raise self._undecodable("utf-8")
        if not self.is_unicode:
            self.notes.append(f"read as {self.encoding} (--encoding names another)")
        self.lines, self.longest_line = self._measure()

    @property
    def is_unicode(self) -> bool:
        return self.encoding.startswith(("utf", "ascii"))

    @cached_property
    def head(self) -> str:
        return self.open().read(100_000)

    def open(self) -> io.TextIOWrapper:
        """Only CR and LF end a line, and they are kept."""
        text = io.TextIOWrapper(self.source.open(), self.encoding, newline="")
        if text.read(1) != "\ufeff":
            text.seek(0)
        return text

    def blocks(self) -> Iterator[str]:
        text = self.open()
        while block := text.read(BLOCK):
            yield block

    def check_lines(self) -> None:
        if self.longest_line > MAX_LINE:
            raise InputError(f"{self.name} has a line over the limit of {MAX_LINE:,} characters")

    def hash(self) -> str:
        """Hash the text, whatever its encoding. Stored plans hold the result."""
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block.encode(errors="surrogatepass"))
        return digest.hexdigest()

    def _measure(self) -> tuple[int, int]:
        """Return about how many lines there are, and about how long the longest is."""
        lines = run = longest = 0
        try:
            # Nearly any bytes are valid UTF-16, but a first line has a separator or a space.
            unmarked = self.encoding.endswith(("-le", "-be"))
            if unmarked and not re.match(r".*[\t -~]", self.head.lstrip()):
                raise self._binary()
            for block in self.blocks():
                if "\0" in block:
                    raise self._binary()
                ends = block.count("\n") or block.count("\r")
                lines, run = lines + ends, 0 if ends else run + len(block)
                longest = max(longest, run)
        except UnicodeError:
            raise self._undecodable(self.encoding) from None
        return lines + 1, longest

    def _binary(self) -> InputError:
        return InputError(f"{self.name} is a binary file, not text: it has NUL bytes")

    def _undecodable(self, encoding: str) -> InputError:
        place = self.name
        if not encoding.startswith(("utf-16", "utf-32")):
            if 0 in self.source.open().read(BLOCK):
                return self._binary()
            lines = enumerate(io.TextIOWrapper(self.source.open(), encoding, "replace"), 1)
            place += next((f", line {n}" for n, line in lines if "\ufffd" in line), "")
        return InputError(
            f"{place}: not {encoding} text. The file is truncated, binary or in another "
            "encoding: save it as UTF-8, or name that with --encoding"
        )


def read_text(path: Path) -> str:
    with open_source(path) as source:
        return Document(source, Reading()).open().read()


def _evidence(source: Source) -> bytes:
    """Return the file's first words, and its first lines that not every code page reads alike."""
    file, found = source.open(), b""
    if 0 in (block := file.read(BLOCK)) or block.startswith((codecs.BOM_LE, codecs.BOM_BE)):
        return block  # the lines of UTF-16 cannot be told yet
    opening = re.split(rb"[\x80-\xff]", block[:80])[0].split()
    while block and len(found) < BLOCK:
        block += file.readline(BLOCK)
        if not block.isascii():
            found += b"".join(line for line in block.splitlines(True) if not line.isascii())
        block = file.read(BLOCK)
    return b" ".join([*opening, found]) if found else b""


def _is_damaged_utf8(evidence: bytes) -> bool:
    """Return whether most lines are UTF-8, which a code page would garble for a stray byte."""
    damaged = ["\ufffd" in line.decode(errors="replace") for line in evidence.splitlines()]
    return sum(damaged) < len(damaged) / 2
