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
    sample: list[list[Any]]
    overflow: int  # from here on, columns are unnamed and mostly empty

    @property
    def shown(self) -> list[str | int]:
        """What a user calls each column."""
        return [name or at for at, name in enumerate(self.names)]

    @property
    def notes(self) -> list[str]:
        title = [f"skipped a title of {self.title_rows} {self.table.unit}(s)"]
        headless = not self.header and self.table.keys is None
        return self.table.notes + title * bool(self.title_rows) + ["no header"] * headless

    def has(self, names: Sequence[str] | None) -> bool:
        """Whether there are any, and each names a column, in any letter case."""
        present = {name.strip().casefold() for name in self.names if name}
        return bool(names) and present >= {name.strip().casefold() for name in names or ()}

    def fitted(self, number: int, cells: list[Any], needed: int) -> list[Any]:
        """A row may leave out the empty cells at its end, unless they are `needed`."""
        width = len(self.names)
        if len(cells) == width:
            return cells
        separator = self.table.separator
        if len(cells) < needed or not all(map(is_blank, cells[width:])):
            hint = ". A cell that holds the separator needs quotes" if separator else ""
            place = self.table.place(number)
            raise InputError(f"{place}: {len(cells)} cells, but the first row has {width}{hint}")
        return cells[:width] + ["" if separator else None] * (width - len(cells))

    def spills(self, cells: list[Any]) -> bool:
        return self.overflow < len(cells) and not all(map(is_blank, cells[self.overflow :]))

    def mends(self, text_at: Sequence[int]) -> bool:
        """A text cut at its separators runs on into the columns to its right."""
        return bool(self.table.separator) and self.overflow - 1 in text_at

    def mended(self, cells: list[Any]) -> list[Any]:
        parts = cells[self.overflow - 1 :]
        while is_blank(parts[-1]):
            parts.pop()
        return [*cells[: self.overflow - 1], (self.table.separator or "").join(parts)]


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
    body = sample(rows[title + headed :])
    filled = Counter(at for row in body for at, cell in enumerate(row) if not is_blank(cell))
    # With no header, only its being nearly empty tells a column that is none.
    overflow, few = len(names), len(body) / (2 if headed else 20)
    while overflow > 1 and is_unnamed(names[overflow - 1]) and filled[overflow - 1] <= few:
        overflow -= 1
    first = number + 1 if headed else number
    return Layout(table, names, top if headed else None, title, first, body, overflow)
