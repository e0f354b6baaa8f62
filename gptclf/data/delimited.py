"""CSV and TSV: which separator a file has, and whether its quotes are syntax."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice, pairwise, zip_longest

from gptclf.data.decoding import MAX_LINE, Document
from gptclf.data.table import Record, Table
from gptclf.errors import InputError

NO_SEPARATOR = "\x1f"  # for a file of one column


@dataclass(frozen=True)
class _Dialect:
    document: Document
    separator: str
    spaced: bool  # a space may come before an opening quote; otherwise spaces are kept
    quoted: bool = True

    def records(self) -> Iterator[Record]:
        reader = csv.reader(
            self.document.open(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.document.name}, line {line}: a quoted cell is not closed properly ({error})"
            ) from None

    def filled(self) -> Iterator[list[str]]:
        return (cells for _, cells in self.records() if "".join(cells).strip())


def delimited_table(document: Document, separator: str | None = None) -> Table:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    separator = separator or _separator(document)
    dialect = _Dialect(document, separator, _has_spaced_quotes(document, separator))
    if separator == "\t" and _quotes_are_literal(dialect):
        dialect = replace(dialect, quoted=False)
    return Table(
        document.name, dialect.records, document.hash, separator=separator, notes=document.notes
    )


def _separator(document: Document) -> str:
    """The one that cuts the most of the first rows into the same number of cells."""
    head = document.head
    if document.source.suffix != ".csv":
        lines = islice(filter(str.strip, io.StringIO(head, newline="")), 50)
        tabbed = ["\t" in line for line in lines]
        if any(tabbed[:1]) or sum(tabbed) > len(tabbed) * 0.8:
            return "\t"

    def fit(separator: str) -> tuple[int, bool]:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
        cut = [row for row in islice(rows, 50) if len(row) > 1]
        # The commas of prose have a space after them.
        tight = not any(cell.startswith(" ") for row in cut for cell in row[1:])
        return max(Counter(map(len, cut)).values(), default=0), tight and bool(cut)

    best = max("\t,;|", key=fit)
    return best if fit(best)[0] else ","


def _has_spaced_quotes(document: Document, separator: str) -> bool:
    spaced = re.compile(rf'[\r\n{separator}] +"')
    pairs = pairwise(block for part in (["\n"], document.blocks()) for block in part)
    windows = (before[-200:] + block for before, block in pairs)
    return any(' "' in window and spaced.search(window) for window in windows)


def _quotes_are_literal(dialect: _Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV, and most scripts leave quotes as they are.

    Quotes are syntax only if reading them so loses none of a file's complete lines.
    """
    if not any('"' in block for block in dialect.document.blocks()):
        return False
    literal = replace(dialect, quoted=False)
    below_title = dropwhile(lambda cells: len(cells) == 1 and cells[0][0] != '"', literal.filled())
    widths = set(map(len, below_title))
    if 1 in widths:  # part of a cell of several lines
        return False
    try:
        pairs = zip_longest(map(len, literal.filled()), map(len, dialect.filled()))
        return bool(sum(ours != theirs for ours, theirs in pairs)) and len(widths) == 1
    except InputError:
        return True
