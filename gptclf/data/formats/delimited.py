"""CSV and TSV: which separator a file has, and whether its quotes are syntax."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice, pairwise, zip_longest
from typing import Any

from gptclf.data import source as limits
from gptclf.data.decoding import MAX_LINE, Document
from gptclf.data.table import Record, Table
from gptclf.errors import InputError
from gptclf.records.config import Reading

SUFFIXES = (".csv", ".tsv", ".tab")
NO_SEPARATOR = "\x1f"  # for a file of one column


@dataclass(frozen=True)
class _Dialect:
    document: Document
    separator: str
    quote: str | None
    spaced: bool  # a space may come before an opening quote; otherwise spaces are kept

    def records(self) -> Iterator[Record]:
        number = 0
        try:
            for number, cells in enumerate(self._reader(), 1):
                yield number, cells
        except csv.Error as error:
            place = f"{self.document.name}, line {self.line_of(number + 1)}"
            raise InputError(f"{place}: a quoted cell is not closed properly ({error})") from None

    def line_of(self, number: int) -> int:
        deque(islice(reader := self._reader(), number - 1), 0)
        return int(reader.line_num) + 1

    def filled(self) -> Iterator[list[str]]:
        return (cells for _, cells in self.records() if "".join(cells).strip())

    def _reader(self) -> Any:
        return csv.reader(
            self.document.open(),
            delimiter=self.separator,
            quotechar=self.quote,
            skipinitialspace=self.spaced,
            strict=True,
        )


def delimited_table(document: Document, reading: Reading, separator: str | None = None) -> Table:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    quote = reading.quote or '"'
    many = document.source.limited and document.lines > limits.MAX_ROWS
    if many and not any(quote in block for block in document.blocks()):
        limits.check_rows(document.name, document.lines - 2)  # each line is a row, or the header
    separator = separator or _separator(document, quote)
    dialect = _Dialect(document, separator, quote, _has_spaced_quotes(document, separator, quote))
    if not reading.quote and _has_single_quotes(document, separator):
        raise InputError(
            f'{document.name} seems to put its cells in single quotes. If so, give --quote "\'", '
            "and if they are part of the text, --quote '\"'"
        )
    if not reading.quote and separator == "\t" and _quotes_are_literal(dialect):
        dialect = replace(dialect, quote=None)
    return Table(
        document.name,
        dialect.records,
        document.hash,
        separator=separator,
        notes=document.notes,
        options=["encoding", "quote"],
        most_rows=document.lines,
        line_of=dialect.line_of,
    )


def _first_rows(document: Document, separator: str, quote: str) -> list[list[str]]:
    """Return those of the first rows that the separator cuts."""
    rows = csv.reader(io.StringIO(document.head, newline=""), delimiter=separator, quotechar=quote)
    return [row for row in islice(rows, 50) if len(row) > 1]


def _separator(document: Document, quote: str) -> str:
    """Return the one that cuts the most of the first rows into the same number of cells."""
    if document.source.suffix != ".csv":
        lines = islice(filter(str.strip, io.StringIO(document.head, newline="")), 50)
        tabbed = ["\t" in line for line in lines]
        if any(tabbed[:1]) or sum(tabbed) > len(tabbed) * 0.8:
            return "\t"

    def fit(separator: str) -> tuple[int, bool]:
        cut = _first_rows(document, separator, quote)
        # The commas of prose have a space after them.
        tight = not any(cell.startswith(" ") for row in cut for cell in row[1:])
        return max(Counter(map(len, cut)).values(), default=0), tight and bool(cut)

    best = max("\t,;|", key=fit)
    return best if fit(best)[0] else ","


def _has_single_quotes(document: Document, separator: str) -> bool:
    """Return whether they enclose every cell of the first row, or make ragged rows even."""
    usual, single = (_first_rows(document, separator, quote) for quote in "\"'")
    if usual and all(re.fullmatch("'.*'", cell.strip()) for cell in usual[0]):
        return True
    return len(usual) == len(single) and len({*map(len, single)}) == 1 < len({*map(len, usual)})


def _has_spaced_quotes(document: Document, separator: str, quote: str) -> bool:
    spaced = re.compile(rf"[\r\n{separator}] +{re.escape(quote)}")
    pairs = pairwise(block for part in (["\n"], document.blocks()) for block in part)
    windows = (before[-200:] + block for before, block in pairs)
    return any(f" {quote}" in window and spaced.search(window) for window in windows)


def _quotes_are_literal(dialect: _Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV, and most scripts leave quotes as they are.

    Quotes are syntax only if reading them so loses none of a file's complete lines.
    """
    if not any('"' in block for block in dialect.document.blocks()):
        return False
    literal = replace(dialect, quote=None)
    below_title = dropwhile(lambda cells: len(cells) == 1 and cells[0][0] != '"', literal.filled())
    widths = set(map(len, below_title))
    if 1 in widths:  # part of a cell of several lines
        return False
    try:
        pairs = zip_longest(map(len, literal.filled()), map(len, dialect.filled()))
        return bool(sum(ours != theirs for ours, theirs in pairs)) and len(widths) == 1
    except InputError:
        return True
