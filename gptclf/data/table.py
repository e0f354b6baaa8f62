"""A CSV, TSV or JSONL file as rows of cells, exactly as typed."""

import csv
import io
import json
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gptclf.errors import InputError
from gptclf.hashing import hash_bytes

MAX_FILE_BYTES = 2**30
_JSON_LINES = {".jsonl", ".ndjson"}
_DELIMITED = {".csv", ".tsv", ".tab", ".txt", ""}

Record = tuple[int, list[object]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class Table:
    path: Path
    hash: str
    keys: list[str] | None  # of JSON objects; a delimited file's header is just its first record
    records: list[Record]  # no blank ones


def read_table(path: Path, encoding: str | None = None) -> Table:
    suffix = path.suffix.lower()
    if suffix not in _JSON_LINES | _DELIMITED:
        raise InputError(f"{path}: {suffix} files are not supported; use CSV, TSV or JSONL")
    text = read_text(path, encoding)
    keys, records = (_json_table if suffix in _JSON_LINES else _delimited)(path, text)
    if not records:
        raise InputError(f"{path} is empty")
    return Table(path, hash_bytes(text.encode(errors="surrogatepass")), keys, records)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Without an `encoding`, the file must be UTF-8, UTF-16 or UTF-32."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
        raw = path.read_bytes()
        text = raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not {error.encoding} text. Save it as UTF-8, or name its "
            "encoding, for example --encoding cp1252"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is a binary file, not text")
    return text


def json_lines(path: Path, text: str) -> list[tuple[int, dict[str, object]]]:
    """Each object, with the number of its line."""
    objects = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise InputError(f"{path}, line {number}: not JSON ({cause})") from None
            if not isinstance(value, dict):
                raise InputError(f"{path}, line {number}: not a JSON object")
            objects.append((number, value))
    return objects


def _json_table(path: Path, text: str) -> tuple[list[str] | None, list[Record]]:
    objects = json_lines(path, text)
    keys = list(dict.fromkeys(key for _, value in objects for key in value))
    return keys, [(number, [value.get(key) for key in keys]) for number, value in objects]


def _delimited(path: Path, text: str) -> tuple[list[str] | None, list[Record]]:
    csv.field_size_limit(MAX_FILE_BYTES)
    tabbed = "\t" in text[:100_000].lstrip("\r\n").partition("\n")[0]
    separator = "\t" if tabbed and path.suffix.lower() != ".csv" else _separator(text)
    if separator == "\t":
        # Spreadsheets quote the cells of a TSV, and most scripts leave quotes as they are.
        # Quotes are syntax only if reading them so loses none of a file's complete lines.
        literal = _parse(path, text, separator, quoted=False)
        if len({len(cells) for _, cells in literal}) == 1:
            try:
                quoted = _parse(path, text, separator, quoted=True)
            except InputError:
                return None, literal
            same = [len(cells) for _, cells in quoted] == [len(cells) for _, cells in literal]
            return None, quoted if same else literal
    return None, _parse(path, text, separator, quoted=True)


def _separator(text: str) -> str:
    """The one that cuts the most of the first rows into the same number of cells."""

    def agreement(separator: str) -> int:
        rows = islice(csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=separator), 50)
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    return max("\t,;|", key=agreement)


def _parse(path: Path, text: str, separator: str, *, quoted: bool) -> list[Record]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    records: list[Record] = []
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, list(cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error})"
        ) from None
    return records
