"""CSV and TSV, which the `csv` module parses once their dialect is known, and bare lines."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, islice, zip_longest
from statistics import fmean
from typing import Any

from gptclf.data import source as limits
from gptclf.data.header import MAX_TITLE_ROWS
from gptclf.data.names import BELIEVED, is_usual, looks_like_name, rank
from gptclf.data.source import TextFile
from gptclf.data.table import Record, Table
from gptclf.errors import InputError
from gptclf.records.config import Reading

SUFFIXES = (".csv", ".tsv", ".tab")
MIN_TO_TELL = 5  # lines that split alike, before that is no accident
_NO_SEPARATOR = "\x1f"  # for a file of one column
_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?![\w@-]|\.\w)")  # and no id, address or date
_WITHIN_PROSE = re.compile(r"[,;|] |\d,\d| ;[-()]")  # as in "well, yes", "12,50" and a smiley

Rows = list[list[str]]


@dataclass(frozen=True)
class _Dialect:
    file: TextFile
    separator: str
    quote: str | None
    spaced: bool = False  # a space may come before an opening quote; otherwise spaces are kept

    def reader(self, lines: Any = None) -> Any:
        """Read the file strictly, or else these `lines` leniently."""
        csv.field_size_limit(max(limits.MAX_LINE, csv.field_size_limit()))
        return csv.reader(
            lines or self.file,
            delimiter=self.separator,
            quotechar=self.quote,
            skipinitialspace=self.spaced,
            strict=lines is None,
        )

    def first_rows(self) -> Rows:
        rows = self.reader(io.StringIO(self.file.head, newline=""))
        return [row for row in rows if "".join(row).strip()] or [[""]]

    def records(self) -> Iterator[Record]:
        try:
            yield from enumerate(self.reader(), 1)
        except csv.Error as error:
            place = f"{self.file.name}, line {self.line_of(sys.maxsize)}"
            raise InputError(f"{place}: a quoted cell is not closed properly ({error})") from None

    def line_of(self, number: int) -> int:
        """Return the line on which a row starts, or else the first row that cannot be read."""
        reader, line = self.reader(), 1
        with suppress(csv.Error):
            for _ in islice(reader, number - 1):
                line = reader.line_num + 1
        return line


def delimited_table(file: TextFile, reading: Reading, likely: Sequence[str]) -> Table:
    dialect = _dialect(file, reading) if file.source.in_memory else _to_score(file, reading, likely)
    if dialect is None:
        table = Table.of_text(file, lambda: _lines(file), ["text"])
        return replace(
            table, notes=["one text a line", *file.notes], options={"encoding", "header"}
        )
    table = Table.of_text(file, dialect.records)
    table.options.add("quote")
    return replace(table, separator=dialect.separator, line_of=dialect.line_of)


def _lines(file: TextFile) -> Iterator[Record]:
    return ((number, [line.rstrip("\r\n")]) for number, line in enumerate(file, 1))


def _dialect(file: TextFile, reading: Reading) -> _Dialect:
    quote = reading.quote or '"'
    dialect = max((_Dialect(file, separator, quote) for separator in ",\t;|"), key=_fit)
    if any(cell.startswith(f" {quote}") for row in dialect.first_rows() for cell in row):
        dialect = replace(dialect, spaced=True)
    if not reading.quote and _has_single_quotes(dialect):
        raise InputError(
            f'{file.name} seems to put its cells in single quotes. If so, give --quote "\'", '
            "and if they are part of the text, --quote '\"'"
        )
    if file.source.in_memory and file.lines > limits.MAX_ROWS:
        with suppress(csv.Error):  # rows are counted before any is kept, and faults named later
            rows = islice(dialect.reader(file), 1, limits.MAX_ROWS + 2)
            file.source.check_rows(sum(1 for _ in rows))
    if not reading.quote and dialect.separator == "\t" and _quotes_are_literal(dialect):
        file.source.check_rows(file.lines - 1)
        return replace(dialect, quote=None)
    return dialect


def _fit(dialect: _Dialect) -> tuple[bool, int, bool, bool]:
    """The best separator cuts the most of the first rows into the same number of cells."""
    tab = dialect.separator == "\t"
    rows = (replace(dialect, quote=None) if tab else dialect).first_rows()[:50]
    cut = [row for row in rows if len(row) > 1]
    # Prose has many commas, with a space after each, and hardly any tabs.
    tabbed = tab and (len(rows[0]) > 1 or len(cut) > len(rows) * 0.8)
    tight = bool(cut) and not any(cell.startswith(" ") for row in cut for cell in row[1:])
    alike = max(Counter(map(len, cut)).values(), default=0)
    return tabbed and dialect.file.source.suffix != ".csv", alike, tight, tabbed


def _has_single_quotes(dialect: _Dialect) -> bool:
    """Return whether they enclose every cell of the first row, or make ragged rows even."""
    usual, single = (
        [row for row in one.first_rows()[:50] if len(row) > 1]
        for one in (dialect, replace(dialect, quote="'"))
    )
    if usual and all(re.fullmatch("'.*'", cell.strip()) for cell in usual[0]):
        return True
    return len(usual) == len(single) and len({*map(len, single)}) == 1 < len({*map(len, usual)})


def _quotes_are_literal(tsv: _Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV, and most scripts leave quotes as they are.

    Quotes are syntax, unless reading them so fails or swallows lines that are whole rows.
    """
    if not any('"' in block for block in tsv.file.blocks()):
        return False
    lines = filter(str.strip, tsv.file)
    below_title = dropwhile(lambda line: "\t" not in line and line[0] != '"', lines)
    tabs = {line.count("\t") for line in below_title}
    reader = tsv.reader()
    try:
        return sum(1 for _ in reader) < reader.line_num and len(tabs) == 1
    except csv.Error:
        return 0 not in tabs


def _to_score(file: TextFile, reading: Reading, likely: Sequence[str]) -> _Dialect | None:
    """Texts may stand one to a line, and must then not be cut at their commas. That gives None."""
    declared = file.source.suffix in SUFFIXES
    if reading.header is False and not (declared or reading.text_column):
        return None
    dialect = _dialect(file, reading)
    rows, known = dialect.first_rows()[:200], [*likely, *(reading.text_column or [])]
    if _has_header(rows, known):
        return dialect
    one_column = replace(dialect, separator=_NO_SEPARATOR)
    names_text = rows[0][0] in known or rank(rows[0][0], "text") in range(BELIEVED + 1)
    if len(rows[0]) == 1 and (reading.header or (names_text and len(rows) > 1)):
        return one_column
    asked = reading.header or (reading.text_column or ["0"]) not in (["0"], ["text"])
    if asked or _splits_alike(rows, dialect.separator, declared):
        return dialect
    return one_column if declared else None


def _has_header(rows: Rows, known: Sequence[str]) -> bool:
    """Return whether a row of names stands above rows that are as wide."""
    for at, row in enumerate(rows[:MAX_TITLE_ROWS]):
        wide = [len(other) >= len(row) for other in rows[at + 1 :]]
        if len(row) > 1 and all(map(looks_like_name, row)) and sum(wide) >= len(wide) / 2:
            names = sum(is_usual(cell, known) for cell in row)
            terse = at == 0 and len(wide) >= MIN_TO_TELL and " " not in "".join(map(str.strip, row))
            # One usual name may be just the end of a text, as in "thanks, review".
            if terse or names > 1 or (names and wide and not row[1].startswith(" ")):
                return True
    return False


def _splits_alike(rows: Rows, separator: str, declared: bool) -> bool:
    """Return whether most rows have a text, with cells beside it that are no part of it."""
    split = [row for row in rows if len(row) > 1 and (declared or sum(map(bool, row)) > 1)]
    if len(split) <= len(rows) / 2:
        return False
    if declared:
        return separator == "\t" or sum(row[1].startswith(" ") for row in split) <= len(rows) / 2
    columns = list(zip_longest(*split, fillvalue=""))
    words = [fmean(len(_WORD.findall(cell)) for cell in column) for column in columns]
    text_at = words.index(max(words))
    for at, column in enumerate(columns):  # ids, numbers and dates have no words, and labels repeat
        if at != text_at and words[at] > (3 if len({*column}) <= len(column) * 0.8 else 0.5):
            return False
    if separator == "\t":
        return len(rows) > 1
    clean = 0
    for row in split:
        before, text, after = ["", *row, "", ""][text_at : text_at + 3]
        joints = f"{before[-1:]}{separator}{text[:1]}_{text[-1:]}{separator}{after[:1]}"
        clean += not _WITHIN_PROSE.search(joints)
    alike = len({*map(len, split[:-1])}) == 1  # the last may be cut short
    return alike and len(rows) >= MIN_TO_TELL and clean > len(rows) * 0.8
