"""A source as text."""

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

MAX_LINE = 2**26  # characters; it bounds the memory of a file that is streamed
_UNICODE = [
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
]
_WINDOWS = ["gb18030", "big5", *(f"cp{n}" for n in (874, 932, 949, *range(1250, 1258)))]
# Below this, a Western file with a few accents is as likely as what chardet took it for.
_LEAST_CONFIDENCE = 0.12


class Document:
    """Making one reads the source through, so that no later reading can fail."""

    def __init__(
        self, source: Source, encoding: str | None = None, *, inherited: bool = False
    ) -> None:
        """An `inherited` encoding was given for another file, and yields to one that is plain."""
        self.source, self.name, self._passed_over = source, source.name, None
        if inherited and encoding and _is_unicode(_sample(source)):
            self._passed_over, encoding = codecs.lookup(encoding).name, None
        self.encoding = codecs.lookup(encoding or _encoding(source)).name
        try:
            # Nearly any bytes are valid UTF-16, but a first line has a separator or a space.
            guessed = not encoding and self.encoding.endswith(("-le", "-be"))
            unlikely = guessed and not re.match(r".*[\t -~]", self.head.lstrip())
            if unlikely or any("\0" in block for block in self.blocks()):
                raise self._binary()
        except UnicodeError:
            raise self._undecodable() from None

    @property
    def notes(self) -> list[str]:
        if self._passed_over not in (None, self.encoding):
            return [f"read as {self.encoding}, and not in the inherited {self._passed_over}"]
        unicode = self.encoding.startswith(("utf", "ascii"))
        return [] if unicode else [f"read as {self.encoding} (--encoding names another)"]

    @cached_property
    def head(self) -> str:
        return self.open().read(100_000)

    def open(self, errors: str = "strict") -> io.TextIOWrapper:
        """Only CR and LF end a line, and they are kept."""
        text = io.TextIOWrapper(self.source.open(), self.encoding, errors, newline="")
        if text.read(1) != "\ufeff":
            text.seek(0)
        return text

    def blocks(self) -> Iterator[str]:
        text = self.open()
        while block := text.read(BLOCK):
            yield block

    def check_lines(self) -> None:
        run = 0
        for block in self.blocks():
            run = 0 if "\n" in block or "\r" in block else run + len(block)
            if run > MAX_LINE:
                raise InputError(
                    f"{self.name} has a line over the limit of {MAX_LINE:,} characters"
                )

    def hash(self) -> str:
        """Of the text, whatever its encoding. Stored plans hold it."""
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block.encode(errors="surrogatepass"))
        return digest.hexdigest()

    def _binary(self) -> InputError:
        return InputError(f"{self.name} is a binary file, not text: it has NUL bytes")

    def _undecodable(self) -> InputError:
        if not self.encoding.startswith(("utf-16", "utf-32")) and 0 in self.source.open().read(
            BLOCK
        ):
            return self._binary()
        place = self.name
        if self.encoding not in ("utf-16", "utf-32"):  # these can fail for want of a BOM
            lines = enumerate(self.open("replace"), 1)
            place += next((f", line {n}" for n, line in lines if "\ufffd" in line), "")
        return InputError(
            f"{place}: not {self.encoding} text. The file is truncated, binary or in another "
            "encoding: save it as UTF-8, or name that with --encoding"
        )


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_source(path) as source:
        return Document(source, encoding).open().read()


def _sample(source: Source) -> bytes:
    file = source.open()
    # Plain ASCII says nothing, and the first accent can come megabytes into a file.
    while (block := file.read(BLOCK)) and block.isascii() and 0 not in block:
        pass
    return block + file.read(BLOCK)


def _is_unicode(sample: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(sample).isascii()
    except UnicodeDecodeError:
        return sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _encoding(source: Source) -> str:
    sample = _sample(source)
    as_utf8 = sample.decode(errors="replace")
    if len(re.findall("[^\0-\x7f]", as_utf8)) > 4 * as_utf8.count("\ufffd") > 0:
        return "utf-8"  # with a few damaged bytes, which then get an error that names their line
    found = chardet.detect(sample, include_encodings=_UNICODE + _WINDOWS)
    name = found["encoding"] or "utf-8"
    return (
        name
        if name.lower().startswith("utf") or found["confidence"] >= _LEAST_CONFIDENCE
        else "cp1252"
    )
