"""The text of each row of a table. A file that is to be scored is streamed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from gptclf.data.cells import ERRORS, CellError, is_blank, spelled
from gptclf.data.columns import Column, Columns
from gptclf.data.formats import open_table
from gptclf.data.formats.lines import lines_or_table
from gptclf.data.layout import Layout, find_layout, has_content
from gptclf.data.table import Record
from gptclf.errors import InputError
from gptclf.records.config import Reading
from gptclf.records.data import FIELD_SEPARATOR, as_lines, join_fields

_SAMPLE_ROWS = 1000


class TextReader:
    """Finds each row's text. A row must reach the `texts` and the `others` of its columns."""

    def __init__(self, layout: Layout, texts: list[Column], others: Sequence[Column] = ()) -> None:
        self._layout, self._texts = layout, texts
        self._needed = max(column.at for column in [*texts, *others]) + 1
        self._overflow = max(layout.overflow, self._needed)
        if not (others or layout.header):  # a short row shows that the others were cut at a comma
            self._needed = self._overflow
        # A text that was cut at its separators runs on into the columns to its right.
        self._joins = bool(layout.table.separator) and self._overflow - 1 in [c.at for c in texts]
        self._spilled = 0

    def rows(self, records: Iterable[Record]) -> Iterator[tuple[int, list[Any], str]]:
        """Give each row's number, its cells and its text."""
        layout, getters = self._layout, [column.get for column in self._texts]
        width, first, only = len(layout.names), layout.first, None if getters[1:] else getters[0]
        may_spill, self._spilled = self._overflow < width, 0
        for number, cells in records:
            if number < first:
                continue
            if len(cells) != width:
                blank = not has_content((number, cells))
                if blank and len(cells) <= 1 < width:
                    continue  # an empty line is a row only where a row is one cell
                cells = layout.fitted(number, cells, 0 if blank else self._needed)
            whole = self._joined(cells) if may_spill and self.spills(cells) else cells
            try:
                if only and type(cell := only(whole)) is str and cell.isascii():  # the quick way
                    text = cell.strip().replace(FIELD_SEPARATOR, "\n")
                elif only:
                    text = as_lines(spelled(cell, "text"))
                else:
                    fields = (spelled(get(whole), "text") for get in getters)
                    text = join_fields(["" if field in ERRORS else field for field in fields])
            except CellError as error:
                raise InputError(f"{layout.table.place(number)}: {error}") from None
            yield number, cells, "" if text[:1] == "#" and text in ERRORS else text

    def spills(self, cells: list[Any]) -> bool:
        return self._overflow < len(cells) and not all(map(is_blank, cells[self._overflow :]))

    def summary(self, count: int, labels: str = "") -> list[str]:
        """Say how the rows were read, once they have been."""
        source, names = self._layout.table.source, (repr(c.shown) for c in self._texts)
        found = f"{PurePath(source).name or source}: {count:,} rows, text in column "
        said = [found + " + ".join(names) + labels, *self._layout.notes]
        if self._spilled and self._joins:
            said.append(f"joined {self._spilled:,} texts that ran on into unnamed columns")
        elif self._spilled and labels:
            said.append(
                f"did not read the cells that {self._spilled:,} rows have in unnamed columns"
            )
        return said

    def _joined(self, cells: list[Any]) -> list[Any]:
        self._spilled += 1
        if not self._joins:
            return cells
        parts = cells[self._overflow - 1 :]
        while is_blank(parts[-1]):
            parts.pop()
        return [*cells[: self._overflow - 1], str(self._layout.table.separator).join(parts)]


class Texts:
    """Iterates `(text, cells)`, once for each row and as often as wanted."""

    def __init__(self, layout: Layout, columns: list[Column]) -> None:
        self.table, self.names, self._reader = (
            layout.table,
            layout.names,
            TextReader(layout, columns),
        )
        if layout.header is None and self.table.keys is None:
            lone = [column.at for column in columns]
            self.names = ["text" if [n] == lone else f"column_{n}" for n in range(len(self.names))]
        self.omits = self.table.omits or ("title" if layout.title_rows else None)
        self.text_columns = [column.shown for column in columns]
        # A bad row is found now, and not after hours of scoring.
        self.count = sum(1 for _ in self._reader.rows(self.table.records()))
        self.summary = "; ".join(self._reader.summary(self.count))

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        return ((text, cells) for _, cells, text in self._reader.rows(self.table.records()))


@contextmanager
def open_texts(
    location: str | Path, reading: Reading, likely: Sequence[str] = ()
) -> Iterator[Texts]:
    """`likely` names the text columns to prefer, if the file has them all."""
    # A label column is no concern here, and a run's settings may name one that the file lacks.
    reading = reading.model_copy(update={"label_column": None})
    plain = partial(lines_or_table, likely=likely)
    with open_table(location, reading, labelled=False, plain=plain) as table:
        records = list(islice(filter(has_content, table.records()), _SAMPLE_ROWS))
        layout = find_layout(table, records, reading, likely)
        columns = Columns(layout)
        usable = likely if columns.has(likely) else None
        yield Texts(layout, columns.texts(reading.text_column or usable))
