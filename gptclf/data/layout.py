"""A table's named columns and its rows, each made as wide as the table or refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gptclf.data.cells import is_blank
from gptclf.data.header import as_name, find_start, sample
from gptclf.data.names import is_unnamed
from gptclf.data.table import Record, Table
from gptclf.errors import InputError
from gptclf.records.config import Reading


@dataclass(frozen=True)
class Layout:
    table: Table
    names: list[str]  # all empty if the table has none
    header: list[Any] | None  # the row, as typed
    title_rows: int
    first: int  # the number of the first record that can be a row
    sample: list[list[Any]]  # of rows, none narrower than the table
    overflow: int  # from here on, columns are unnamed and mostly empty

    @property
    def notes(self) -> list[str]:
        notes = list(self.table.notes)
        if self.title_rows:
            notes.append(f"skipped a title of {self.title_rows} {self.table.unit}(s)")
        return notes if self.header or self.table.keys is not None else [*notes, "no header"]

    def fitted(self, number: int, cells: list[Any], needed: int = 0) -> list[Any]:
        """A row may leave out the empty cells at its end, unless they are `needed`."""
        width, separator = len(self.names), self.table.separator
        if len(cells) < needed or not all(map(is_blank, cells[width:])):
            hint = '. A cell that holds the separator needs quotes (--quote names other than ")'
            raise InputError(
                f"{self.table.place(number)}: {len(cells)} cells, but the first row has {width}"
                + (hint if separator else "")
            )
        return cells[:width] + ["" if separator else None] * (width - len(cells))


def has_content(record: Record) -> bool:
    return not all(map(is_blank, record[1]))


def find_layout(
    table: Table, records: Sequence[Record], reading: Reading, likely: Sequence[str] = ()
) -> Layout:
    """`records` are the table's non-blank ones, or the first of them."""
    rows = [cells for _, cells in records]
    if table.keys is not None:
        return Layout(table, table.keys, None, 0, 0, sample(rows), len(table.keys))
    if not rows:
        raise InputError(f"{table.source} is empty")
    title, headed = find_start(rows, reading, likely)
    if reading.is_inherited("header"):  # a file that contradicts it leaves the matter unclear
        _, apparent = find_start(rows, reading.model_copy(update={"header": None}), likely)
        headed = headed if apparent in (None, headed) else None
    number, top = records[title]
    if headed is None:
        raise InputError(
            f"{table.place(number)} could be a header or a row: "
            f"{', '.join(repr(as_name(cell)[:30]) for cell in top[:10])}. Say which with --header "
            "or --no-header; --text-column and --label-column choose the columns"
        )
    names = [as_name(cell) if headed else "" for cell in top]
    body = [row + [None] * (len(top) - len(row)) for row in sample(rows[title + headed :])]
    filled = Counter(at for row in body for at, cell in enumerate(row) if not is_blank(cell))
    # With no header, only its being nearly empty tells a column that is none.
    overflow, few = len(names), len(body) / (2 if headed else 20)
    while overflow > 1 and is_unnamed(names[overflow - 1]) and filled[overflow - 1] <= few:
        overflow -= 1
    first = number + 1 if headed else number
    return Layout(table, names, top if headed else None, title, first, body, overflow)
