"""The texts of a file that is to be scored, streamed, each with its row's cells."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from gptclf.data.cells import CellError, text_of
from gptclf.data.columns import choose_text
from gptclf.data.formats import open_table
from gptclf.data.layout import Layout, find_layout, has_content
from gptclf.data.lines import lines_or_table
from gptclf.errors import InputError
from gptclf.records.config import Reading

_SAMPLE_ROWS = 1000


class Texts:
    """Iterates `(text, cells)`, once for each row and as often as wanted."""

    def __init__(self, layout: Layout, text_at: list[int]) -> None:
        self._layout = replace(layout, overflow=max(layout.overflow, max(text_at) + 1))
        self._text_at, self._mended = text_at, 0
        self.names = layout.names
        if layout.header is None and layout.table.keys is None:
            width = len(layout.names)
            self.names = ["text" if [at] == text_at else f"column_{at}" for at in range(width)]
        self.schema = layout.table.schema  # pyarrow's, of a Parquet file
        self.omits = layout.table.omits or ("title" if layout.title_rows else None)
        self.bytes_hash = layout.table.bytes_hash
        # A bad row is found now, and not after hours of scoring.
        self.count = sum(1 for _ in self)
        self.text_columns = [layout.shown[at] for at in text_at]
        source, columns = layout.table.source, map(repr, self.text_columns)
        summary = [
            f"{PurePath(source).name or source}: {self.count:,} rows, "
            f"text in column {' + '.join(columns)}",
            *layout.notes,
            *[f"joined {self._mended:,} texts that ran on into unnamed columns"]
            * bool(self._mended),
        ]
        self.summary = "; ".join(summary)

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        layout, text_at = self._layout, self._text_at
        width, first = len(layout.names), layout.first
        # With no header, a short row is a sign that the others were cut at a comma.
        needed = max(text_at) + 1 if layout.header else layout.overflow
        mends = layout.mends(text_at) and layout.overflow < width
        for number, cells in layout.table.records():
            if number < first:
                continue
            if len(cells) != width:
                blank = not has_content((number, cells))
                if blank and len(cells) <= 1 < width:
                    continue  # an empty line is a row only where a row is one cell
                cells = layout.fitted(number, cells, 0 if blank else needed)
            whole = cells
            if mends and layout.spills(cells):
                whole = layout.mended(cells)
                self._mended += 1
            try:
                text = text_of(whole, text_at)
            except CellError as error:
                raise InputError(f"{layout.table.place(number)}: {error}") from None
            yield text, cells


@contextmanager
def open_texts(
    location: str | Path, reading: Reading, likely: Sequence[str] = ()
) -> Iterator[Texts]:
    """`likely` names the text columns to prefer, if the file has them all."""
    # A label column is no concern here, and a run's settings may name one that the file lacks.
    reading = reading.model_copy(update={"label_column": None})
    with open_table(
        location, reading, labelled=False, plain=lambda text: lines_or_table(text, reading, likely)
    ) as table:
        records = list(islice(filter(has_content, table.records()), _SAMPLE_ROWS))
        layout = find_layout(table, records, reading, likely)
        usable = likely if layout.has(likely) else None
        yield Texts(layout, choose_text(layout, reading.text_column or usable))
