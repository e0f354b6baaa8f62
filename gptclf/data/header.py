"""Finds where a table's rows start: below any title, and below the header if it has one."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, islice
from statistics import median

from gptclf.data.cells import as_text, has_content
from gptclf.data.names import is_usual, looks_like_name, rank
from gptclf.data.table import SAMPLE_ROWS, Record, Table
from gptclf.errors import InputError
from gptclf.records.config import Reading

MAX_TITLE_ROWS = 30

Rows = list[list[str]]


def below_header(table: Table, reading: Reading, likely: Sequence[str]) -> Table:
    """Name the columns, and give each row a cell for each. One that the row lacks is None."""
    top = list(
        islice((record for record in table.records() if has_content(record[1])), SAMPLE_ROWS)
    )
    if not (rows := [[as_text(cell).strip() for cell in cells] for _, cells in top]):
        raise InputError(f"{table.name} is empty")
    title, headed = _find_start(rows, reading, likely)
    if reading.is_inherited("header"):  # a file that contradicts it leaves the matter unclear
        _, apparent = _find_start(rows, reading.model_copy(update={"header": None}), likely)
        headed = headed if apparent in (None, headed) else None
    start, width = top[title][0], len(rows[title])
    if headed is None:
        raise InputError(
            f"{table.place(start)} could be a header or a row: "
            f"{', '.join(repr(cell[:30]) for cell in rows[title][:10])}. Say which with --header "
            "or --no-header; --text-column and --label-column choose the columns"
        )

    def records() -> Iterator[Record]:
        for record in dropwhile(lambda record: record[0] < start + headed, table.records()):
            number, cells = record
            if len(cells) == width:
                yield record
            elif has_content(cells[width:]):
                raise table.misfit(number, f"{len(cells)} cells, but the first row has {width}")
            elif has_content(cells) or len(cells) > 1 or width == 1:  # else it is an empty line
                yield number, cells[:width] + [None] * (width - len(cells))

    table.notes.extend([f"skipped a title of {title} {table.unit}(s)"] if title else [])
    table.notes.extend([] if headed else ["no header"])
    names, omits = rows[title] if headed else [""] * width, "title" if title else None
    return replace(table, records=records, names=names, omits=table.omits or omits)


def _find_start(rows: Rows, reading: Reading, likely: Sequence[str]) -> tuple[int, bool | None]:
    """Return how many rows are a title, and whether a header follows. None means unclear."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = max(set(filled), key=lambda count: (filled.count(count), count))
    full = next((at for at, count in enumerate(filled[:MAX_TITLE_ROWS]) if count >= usual), 0)
    asked = [*(reading.text_column or []), *reading.label_columns]
    wanted = {name.strip().casefold() for name in asked if not name.isdecimal()}

    def follows_title(at: int) -> bool:
        return not any(filled[n] > 1 and _has_data(rows[n], rows[at:]) for n in range(at))

    if reading.header is not False:
        for at, row in enumerate(rows[:MAX_TITLE_ROWS]):
            if _names_the_columns(row, wanted) and (at <= full or follows_title(at)):
                return at, True
        for at in range(full, 0, -1):
            if (
                filled[at] > 1
                and follows_title(at)
                and _is_header(rows[at], rows[at + 1 :], likely)
            ):
                return at, True
    # Without a header, only a line with no separator is surely not a row with an empty cell.
    title = next(at for at, row in enumerate(rows) if len(row) > 1 or at == full)
    lone = filled[title] == 1 < usual and bool(rows[title][0])
    if reading.header is not None:
        return full if reading.header and lone else title, reading.header
    if lone and not is_usual(rows[title][0]) and _has_data(rows[full], rows[full + 1 :]):
        return title, False
    headed = bool(wanted) or _is_header(rows[title], rows[title + 1 :], likely)
    by_position = reading.text_column and reading.label_columns
    return title, True if headed is None and by_position else headed


def _names_the_columns(row: list[str], wanted: set[str]) -> bool:
    if wanted:
        return wanted <= {cell.casefold() for cell in row} and len(row) > 1
    usual = [cell for cell in row if is_usual(cell)]
    return all(any(rank(cell, role) is not None for cell in usual) for role in ("text", "label"))


def _is_header(row: list[str], below: Rows, likely: Sequence[str]) -> bool | None:
    """A header is known by its names, or by being unlike the rows below it."""
    columns = _columns(row, below)
    cells = [cell for cell, _ in columns]
    for cell, values in columns:
        is_class = cell in values and len(set(values)) < max(5, len(values) * 0.8)
        if is_usual(cell, likely) and not is_class:
            return True
    if len(cells) > 1 and cells == [str(at) for at in range(len(cells))]:  # pandas' own names
        return True
    if _has_data(row, below):
        return False
    if any(set(map(_shape, values)) == {"0"} for _, values in columns):  # a word above numbers
        return True
    has_classes = len(cells) > 1 and any(_is_closed(values) for _, values in columns)
    named = any(rank(cell, "label") is not None for cell in cells)
    if not all(map(looks_like_name, cells)):
        return named or (None if has_classes else False)
    named = named or any(rank(cell, "text") is not None for cell in cells)
    terse = len(cells) > 1 and not any(" " in cell for cell in cells)
    longer = any(values and median(map(len, values)) >= 2 * len(cell) for cell, values in columns)
    return has_classes or (longer and (named or terse)) or None


def _columns(row: list[str], below: Rows) -> list[tuple[str, list[str]]]:
    """Pair each of the row's cells with the values below it."""
    below = [other for other in below if other != row]
    return [
        (cell, [other[at] for other in below if len(other) > at and other[at]])
        for at, cell in enumerate(row)
        if cell
    ]


def _has_data(row: list[str], below: Rows) -> bool:
    """Return whether a cell is one of its column's values, or differs from one only in digits."""
    return any(_shape(cell) in map(_shape, values) for cell, values in _columns(row, below))


def _shape(cell: str) -> str:
    return re.sub(r"-?\d+([.,]\d+)*", "0", cell[:100].casefold())


def _is_closed(values: list[str]) -> bool:
    """Return whether so few values occur only once that a new one is unlikely to be a row's."""
    return sum(count == 1 for count in Counter(values).values()) < len(values) / 10
