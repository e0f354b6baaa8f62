"""Chooses the text and label columns: as asked, by a usual name, or by what they hold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from gptclf.data.cells import is_blank
from gptclf.data.layout import Layout
from gptclf.data.names import BELIEVED, is_bookkeeping, rank
from gptclf.errors import InputError

_SIDES = {"train", "training", "test", "dev", "val", "valid", "validation"}
_DATE_OR_FRACTION = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(\b|T).*|\d\d?:\d\d\W*\w{0,2}|.*\d\d:\d\d:\d\d.*"
    r"|(\w{3,9}\.? \d\d?,? |\d\d?[ -]\w{3,9}\.?[ -])(19|20)\d\d\b.*|-?\d*[.,]\d*[1-9]\d*"
)
_WORD = re.compile(r"[^\W\d_]\S*")
_UNSPACED_LETTERS = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}")


@dataclass(frozen=True)
class _Column:
    at: int
    name: str
    cells: list[Any]  # a sample, without the blank ones
    rows: int

    @cached_property
    def values(self) -> list[str]:
        items = (i for cell in self.cells for i in (cell if isinstance(cell, list) else [cell]))
        return [str(item).strip()[:300] for item in items]

    @cached_property
    def words(self) -> float:
        """A text's mean length in words. 0 for a column that is not of texts."""
        if not self.cells or self.is_measure or any(isinstance(c, list | dict) for c in self.cells):
            return 0
        return fmean(
            len(_WORD.findall(value)) + len(_UNSPACED_LETTERS.findall(value))
            for value in self.values
        )

    @cached_property
    def is_measure(self) -> bool:
        found = sum(len(v) <= 35 and bool(_DATE_OR_FRACTION.fullmatch(v)) for v in self.values)
        return found > len(self.values) / 2

    @property
    def repeats(self) -> bool:
        return len(set(self.values)) <= len(self.values) * (0.5 if self.rows > 20 else 0.8)

    @property
    def could_be_labels(self) -> bool:
        nested = any(value.startswith("{") for value in self.values)
        splits = {value.casefold() for value in self.values} <= _SIDES
        return not (nested or splits or self.is_measure or is_bookkeeping(self.name))


def choose_text(
    layout: Layout, wanted: Sequence[str] | None, taken: Sequence[int] = ()
) -> list[int]:
    if wanted:
        return list(dict.fromkeys(find_column(layout, name, "text") for name in wanted))
    columns = [column for column in _columns(layout) if column.at not in taken]
    free = [c for c in columns if c.words and not is_bookkeeping(c.name)]
    free = [c for c in free if rank(c.name, "label") not in range(3)]
    prose = [c for c in free if c.words >= 2.5 and len(c.cells) > c.rows / 10]
    named = _believed(_columns(layout), "text")
    if named and rank(named[0].name, "text") and prose:  # `review` can be a number of stars
        named = [column for column in named if column.words]
    if not named:
        named = [c for c in prose or free if rank(c.name, "text") is not None]
        longest = max((c.words for c in prose), default=0)
        rivals = [c for c in prose if c.words > 2 * max((n.words for n in named), default=0)]
        named += rivals if named else []
        prose = [c for c in prose if not c.repeats] or prose
        prose = [c for c in prose if c.words >= min(4, longest / 3)]
    varied = [c for c in free if not c.repeats]
    only = columns if len(columns) == 1 else []
    return [_only(layout, named or prose or only or varied or free, "text")]


def choose_label(layout: Layout, taken: Sequence[int], separator: str | None) -> int:
    if named := _believed(_columns(layout), "label"):
        return _only(layout, named, "label")
    columns = [c for c in _columns(layout) if c.at not in taken and c.could_be_labels]
    if separator:
        columns = [_split(column, separator) for column in columns]
    classes = [c for c in columns if c.repeats and len(set(c.values)) > 1]
    named = [c for c in columns if rank(c.name, "label") is not None]
    named = [c for c in named if c.repeats or c.words < 2.5]
    named = [c for c in named if len(c.cells) > c.rows / 2] or named
    named = [c for c in named if c in classes] or named
    if not (named or classes) and len(columns) == 1:
        # A small file with many classes, or with one, and no other column to mistake for them.
        short = [c for c in columns if c.words < 2.5]
        classes = [
            c for c in short if len(set(c.values)) < len(c.values) or (c.words and c.rows <= 20)
        ]
    return _only(layout, named or classes, "label")


def find_column(layout: Layout, wanted: str, role: str) -> int:
    """`wanted` is a name, in any letter case, or a 0-based position."""
    if wanted.isdecimal() and int(wanted) < len(layout.names):
        return int(wanted)
    columns = _columns(layout)
    found = [c for c in columns if c.name.strip().casefold() == wanted.strip().casefold()]
    return _only(layout, [c for c in found if c.name == wanted] or found, role, wanted)


def _columns(layout: Layout) -> list[_Column]:
    rows = layout.sample
    return [
        _Column(at, name, [r[at] for r in rows if len(r) > at and not is_blank(r[at])], len(rows))
        for at, name in enumerate(layout.names)
        if at < layout.overflow
    ]


def _split(column: _Column, separator: str) -> _Column:
    cells = [cell.split(separator) if isinstance(cell, str) else cell for cell in column.cells]
    return _Column(column.at, column.name, cells, column.rows)


def _believed(columns: list[_Column], role: str) -> list[_Column]:
    ranks = ([c for c in columns if rank(c.name, role) == best] for best in range(BELIEVED + 1))
    return next(filter(None, ranks), [])


def _only(layout: Layout, found: list[_Column], role: str, wanted: str | None = None) -> int:
    if len(found) == 1:
        return found[0].at
    problem = "several columns could be" if found else "no column is"
    problem += f" the {role}" if wanted is None else f" {wanted!r}"
    listed = ", ".join(
        f"{c.at}: {c.name[:30]!r}" if c.name else f"{c.at} (such as {''.join(c.values[:1])[:30]!r})"
        for c in (found or _columns(layout))[:20]
    )
    joining = "; repeat it to join several" if found and role == "text" else ""
    raise InputError(
        f"{layout.table.source}: {problem}. {'They' if found else 'The columns'} are "
        f"{listed or 'none'}. Choose with --{role}-column NAME or POSITION{joining}"
    )
