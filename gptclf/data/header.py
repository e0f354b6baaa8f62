"""Finds where a table's rows start: below any title, and below the header if it has one."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from gptclf.data.cells import is_blank
from gptclf.data.names import is_usual, looks_like_name, rank
from gptclf.records.config import Reading

MAX_TITLE_ROWS = 30
Cells = list[Any]


def as_name(cell: object) -> str:
    return "" if is_blank(cell) else str(cell).strip()


def find_start(
    rows: Sequence[Cells], reading: Reading, likely: Sequence[str] = ()
) -> tuple[int, bool | None]:
    """How many of the non-blank rows are a title, and whether a header follows (None: unclear)."""
    top = [[as_name(cell) for cell in row] for row in rows[:1000]]
    filled = [sum(map(bool, row)) for row in top]
    counts = Counter(filled)
    usual = max(counts, key=lambda count: (counts[count], count))
    body = next(at for at, count in enumerate(filled) if count >= usual)  # the first full row
    columns = [*(reading.text_column or [""]), *(reading.label_columns or [""])]
    wanted = {name.strip().casefold() for name in columns if name and not name.isdecimal()}
    known = {name.casefold() for name in likely}
    by_position = all(map(str.isdecimal, columns))

    def below_title(at: int) -> bool:
        """A row with labels like those further down is no title."""
        return not any(filled[n] > 1 and _has_data(top[n], top[at:]) for n in range(at))

    if reading.header is not False:
        for at, row in enumerate(top[:MAX_TITLE_ROWS]):
            if _names_the_columns(row, wanted) and (at <= body or below_title(at)):
                return at, True
        for at in range(min(body, MAX_TITLE_ROWS), 0, -1):
            fits = filled[at] > 1 and (not by_position or all(map(looks_like_name, top[at])))
            if fits and below_title(at) and _is_header(top[at], top[at + 1 :], known):
                return at, True
    # Without a header, only a line with no separator is surely not a row with an empty cell.
    title = next(at for at, row in enumerate(top) if len(row) > 1 or at == body)
    lone = filled[title] == 1 < usual and bool(top[title][0])
    if reading.header is not None:
        return body if reading.header and lone else title, reading.header
    if by_position:
        return title, not _label_recurs(rows[title:], int(columns[0]), int(columns[-1]))
    if lone and not is_usual(top[title][0]) and _has_data(top[body], top[body + 1 :]):
        return title, False
    return title, bool(wanted) or _is_header(top[title], _spread(rows[title + 1 :]), known)


def _spread(rows: Sequence[Cells]) -> list[list[str]]:
    return [[as_name(cell) for cell in row] for row in sample(rows)]


def sample(rows: Sequence[Cells]) -> list[Cells]:
    """From the start and from all through, as a file may be sorted by its labels."""
    return [*rows[:200], *rows[200 :: max(1, len(rows) // 800)]]


def _names_the_columns(row: list[str], wanted: set[str]) -> bool:
    if wanted:
        return wanted <= {cell.casefold() for cell in row} and len(row) > 1
    usual = [cell for cell in row if is_usual(cell)]
    return len(usual) > 1 and all(
        any(rank(cell, role) is not None for cell in usual) for role in ("text", "label")
    )


def _label_recurs(rows: Sequence[Cells], text_at: int, label_at: int) -> bool:
    pairs = (
        (as_name(row[text_at]), as_name(row[label_at]))
        for row in rows
        if len(row) > max(text_at, label_at)
    )
    first = next(pairs, ("", ""))
    return any(label == first[1] and text != first[0] for text, label in pairs)


def _columns(row: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    below = [other for other in below if other != row]
    return [
        (cell, [other[at] for other in below if len(other) > at and other[at]])
        for at, cell in enumerate(row)
        if cell
    ]


def _shape(cell: str) -> str:
    return re.sub(r"-?\d+([.,]\d+)*", "0", cell.casefold())


def _has_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether a cell is one of its column's values, or differs from one only in its digits."""
    return any(_shape(cell) in map(_shape, values) for cell, values in _columns(row, below))


def _is_closed(values: list[str]) -> bool:
    """Whether so few values occur only once that a new one is unlikely to be a row's."""
    return sum(count == 1 for count in Counter(values).values()) < len(values) / 10


def _is_header(row: list[str], below: list[list[str]], known: set[str]) -> bool | None:
    columns = _columns(row, below)
    for cell, values in columns:
        is_class = cell in values and len(set(values)) < max(5, len(values) * 0.8)
        if (is_usual(cell) or cell.casefold() in known) and not is_class:
            return True
    cells = [cell for cell, _ in columns]
    if len(cells) > 1 and cells == [str(at) for at in range(len(cells))]:  # pandas' own names
        return True
    if _has_data(row, below):
        return False
    if any(values and set(map(_shape, values)) == {"0"} for _, values in columns):
        return True
    has_classes = len(cells) > 1 and any(_is_closed(values) for _, values in columns)
    if not all(map(looks_like_name, cells)):
        named = any(rank(cell, "label") is not None for cell in cells)
        return named or (None if has_classes else False)
    longer = any(values and median(map(len, values)) >= 2 * len(cell) for cell, values in columns)
    named = any(rank(cell, role) is not None for cell in cells for role in ("text", "label"))
    terse = len(cells) > 1 and not any(" " in cell for cell in cells)
    return has_classes or (longer and (named or terse)) or None
