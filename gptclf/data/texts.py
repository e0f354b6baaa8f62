"""The text of each row of a table. A file that is to be scored is streamed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePath

from gptclf.data.cells import ERRORS, CellError, has_content, spelled
from gptclf.data.columns import Column, Columns
from gptclf.data.formats import open_table
from gptclf.data.table import SAMPLE_ROWS, Cells, Record, Table
from gptclf.errors import InputError, listed
from gptclf.records.config import Reading
from gptclf.records.data import FIELD_SEPARATOR, join_fields


def with_texts(
    table: Table, records: Iterable[Record], columns: list[Column], reach: int
) -> Iterator[tuple[int, Cells, str]]:
    """Give each row's number, its cells and its text. A CSV's row must `reach` that position."""
    only = None if columns[1:] else columns[0].get
    for number, cells in records:
        if table.separator and cells[reach] is None and has_content(cells):
            problem = f"{cells.index(None)} cells, but the first row has {len(cells)}"
            raise table.misfit(number, problem)
        try:
            if only and type(cell := only(cells)) is str and cell.isascii():  # the quick way
                text = cell.strip().replace(FIELD_SEPARATOR, "\n")
            else:
                fields = (spelled(column.get(cells), "text") for column in columns)
                text = join_fields(["" if field in ERRORS else field for field in fields])
        except CellError as error:
            raise InputError(f"{table.place(number)}: {error}") from None
        yield number, cells, "" if text[:1] == "#" and text in ERRORS else text


def describe(table: Table, count: int, texts: list[Column], labels: Sequence[Column] = ()) -> str:
    """Say how the rows were read."""
    name = PurePath(table.name).name or table.name
    said = f"{name}: {count:,} rows, text in column {' + '.join(repr(c.shown) for c in texts)}"
    if labels:
        said += ", labels in columns " if labels[1:] else ", label in column "
        said += listed([repr(column.shown) for column in labels], 30)
    return "; ".join([said, *table.notes])


def note_spills(table: Table, columns: Columns, last: int, label: Column | None = None) -> None:
    """An unquoted separator pushes a CSV's cells into the unnamed columns after the `last` used.

    If the `label` follows the text, it is pushed too, and a part of the text takes its place.
    """
    width, spilled = max(len(columns.own), last + 1), []
    for number, cells in table.records() if table.separator and table.names[width:] else ():
        if has_content(cells[width:]):
            spilled.append(number)
            rare = label and label.values.count(cells[label.at].strip()) <= 1
            if label and rare and not set(label.values).isdisjoint(cells[label.at + 1 :]):
                raise table.misfit(number, "the text runs on into the label's column")
    if spilled:
        table.notes.append(
            f"did not read the cells that {len(spilled):,} rows have in unnamed columns, first on "
            f"line {table.line_of(spilled[0])}: a text that holds the separator needs quotes"
        )


class Texts:
    """Iterates `(text, cells)`, once for each row and as often as wanted."""

    def __init__(self, table: Table, wanted: Sequence[str] | None, likely: Sequence[str]) -> None:
        filled = filter(has_content, (cells for _, cells in table.records()))
        self.table, self.columns = table, Columns(table, list(islice(filled, SAMPLE_ROWS)))
        self._chosen = self.columns.texts(wanted or self.columns.present(likely))
        self.text_columns = [column.shown for column in self._chosen]
        self.names, self._reach = table.names, max(0, *(column.at for column in self._chosen))
        if not any(self.names):
            lone = self.text_columns
            self.names = ["text" if [n] == lone else f"column_{n}" for n in range(len(self.names))]
            # With no header, a short row shows that the others were cut at a comma.
            self._reach = max(self._reach, len(self.columns.own) - 1)
        # A bad row is found now, and not after hours of scoring.
        self.count = sum(1 for _ in self._rows())
        note_spills(table, self.columns, self._reach)
        self.summary = describe(table, self.count, self._chosen)

    def __iter__(self) -> Iterator[tuple[str, Cells]]:
        return ((text, cells) for _, cells, text in self._rows())

    def _rows(self) -> Iterator[tuple[int, Cells, str]]:
        return with_texts(self.table, self.table.records(), self._chosen, self._reach)


@contextmanager
def open_texts(
    location: str | Path, reading: Reading, likely: Sequence[str] = (), *, labelled: bool = False
) -> Iterator[Texts]:
    """`likely` names the text columns to prefer, if the file has them all."""
    if not labelled:  # a run's settings may name a label column that this file lacks
        reading = reading.model_copy(update={"label_column": None})
    with open_table(location, reading, likely, labelled=labelled) as table:
        yield Texts(table, reading.text_column, likely)
