"""Chooses the text and label columns: as asked, by a usual name, or by what they hold."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from statistics import fmean
from typing import Any

from gptclf.data.cells import CellError, is_blank
from gptclf.data.exports import Getter, answer_column, find_export, getter, if_accepted
from gptclf.data.label_cells import flag_of, labels_of
from gptclf.data.names import (
    AMONG_WORDS,
    BELIEVED,
    SPLIT_NAMES,
    is_bookkeeping,
    is_unnamed,
    rank,
    words,
)
from gptclf.data.table import Cells, Table
from gptclf.errors import InputError
from gptclf.records.config import Reading

_DATE_OR_FRACTION = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(\b|T).*|\d\d?:\d\d\W*\w{0,2}|.*\d\d:\d\d:\d\d.*"
    r"|(\w{3,9}\.? \d\d?,? |\d\d?[ -]\w{3,9}\.?[ -])(19|20)\d\d\b.*"
    r"|-?(\d{1,3}[.,\s])*\d*[.,]\d*[1-9]\d*([eE][-+]\d+)?|-?\d[eE]-\d+"
)
_WORD = re.compile(r"[^\W\d_]\S*")
_UNSPACED_LETTERS = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}")
_PROSE = 2.5  # words in a cell, on average


@dataclass(frozen=True)
class Column:
    name: str
    get: Getter = field(compare=False)
    sample: list[Cells] = field(compare=False)  # of the table's rows
    at: int = -1  # its position, unless it is a field within a record
    separator: str | None = field(default=None, compare=False)  # of labels

    @property
    def shown(self) -> str | int:
        return self.name or self.at

    @property
    def rows(self) -> int:
        return len(self.sample)

    @cached_property
    def cells(self) -> list[Any]:
        """A sample, without the blank ones."""
        try:
            return [cell for cell in map(self.get, self.sample) if not is_blank(cell)]
        except CellError:  # it is raised again, with its place, if the column is chosen
            return []

    @cached_property
    def values(self) -> list[str]:
        """The sample as labels. There are none if a cell cannot be read so."""
        try:
            found = [labels_of(cell, self.separator) for cell in self.cells]
        except CellError:
            return []
        return [label[:300] for labels in found if isinstance(labels, tuple) for label in labels]

    @cached_property
    def words(self) -> float:
        """A text's mean length in words. 0 for a column that is not of texts."""
        if self.is_measure or any(isinstance(cell, list | tuple | dict) for cell in self.cells):
            return 0
        texts = [str(cell)[:300] for cell in self.cells]
        return fmean([len(_WORD.findall(x) + _UNSPACED_LETTERS.findall(x)) for x in texts] or [0])

    @cached_property
    def is_measure(self) -> bool:
        found = sum(len(v) <= 35 and bool(_DATE_OR_FRACTION.fullmatch(v)) for v in self.values)
        return found > len(self.values) / 2

    @property
    def repeats(self) -> bool:
        values = self.values or list(map(str, self.cells))
        return len(set(values)) <= len(values) * (0.5 if self.rows > 20 else 0.8)

    @property
    def could_be_text(self) -> bool:
        names_labels = self.rank("label") in range(AMONG_WORDS)
        return bool(self.words) and not (names_labels or is_bookkeeping(self.name))

    @property
    def could_be_labels(self) -> bool:
        splits = {value.casefold() for value in self.values} <= SPLIT_NAMES
        return not (splits or self.is_measure or is_bookkeeping(self.name))

    @cached_property
    def is_flag(self) -> bool:
        """Whether it says yes or no for each row, and not yes for all."""
        if self.at < 0 or not self.name or not SPLIT_NAMES.isdisjoint(words(self.name)):
            return False
        flags = list(map(flag_of, self.cells))
        return None not in flags and flags != [True] * self.rows

    def rank(self, role: str) -> int | None:
        return rank(self.name.rpartition(".")[2] if self.at < 0 else self.name, role)


class Columns:
    """Those of a table, and the fields that a labelling tool keeps within them."""

    def __init__(self, table: Table, sample: list[Cells]) -> None:
        self._table, self._sample = table, sample
        self.all = [Column(name, itemgetter(at), sample, at) for at, name in enumerate(table.names)]
        self._texts, self._labels = (
            [Column(name, get, sample) for name, get in fields.items()]
            for fields in find_export(table.names, sample)
        )
        # The last columns are none of the table's own if they are unnamed and mostly empty.
        self.own, few = list(self.all), len(sample) / (2 if any(table.names) else 20)
        while self.own[1:] and is_unnamed(self.own[-1].name) and len(self.own[-1].cells) <= few:
            self.own.pop()

    def choose(self, reading: Reading, likely: Reading) -> tuple[list[Column], list[Column]]:
        """Return the text columns and the label columns."""
        label_names = reading.label_columns or self.present(likely.label_columns)
        labels = self._find(label_names, "label")
        texts = self.texts(reading.text_column or self.present(likely.text_column), labels)
        labels = labels or self._guess_labels(texts, reading.label_separator)
        name, answer = self._table.name, answer_column(self._table.names, self._sample)
        if both := [column.shown for column in labels if column in texts]:
            raise InputError(f"{name}: the text and the label cannot both be column {both[0]!r}")
        if answer is None or labels[1:]:
            return texts, labels
        if labels[0].at != answer and len(set(labels[0].values)) == 1:
            raise InputError(
                f"{name} accepts or rejects one label, {labels[0].values[0]!r}. To learn which, "
                "give --label-column answer"
            )
        return texts, [replace(labels[0], get=partial(if_accepted, labels[0].get, answer))]

    def present(self, names: Sequence[str] | None) -> Sequence[str]:
        """Return the names if each is a column's, and else none."""
        return names if names and all(map(self._named, names)) else []

    def texts(self, wanted: Sequence[str], taken: Sequence[Column] = ()) -> list[Column]:
        return self._find(wanted, "text") or [self._only(self._likely_texts(taken), "text")]

    def _likely_texts(self, taken: Sequence[Column]) -> list[Column]:
        exported = any(c.words for c in self._texts) and not _believed(self.own, "text")
        among = self._texts if exported else self.own
        free = [c for c in among if c not in taken]
        wordy = [c for c in free if c.could_be_text]
        prose = [c for c in wordy if c.words >= _PROSE and len(c.cells) > c.rows / 10]
        named = _believed(among, "text")
        if named and named[0].rank("text") and prose:
            # `review` can be a number of stars, and `content` the kind of a post.
            named = [c for c in named if c.words >= _PROSE or (c.words and not c.repeats)]
        if named:
            return named
        if named := [c for c in prose or wordy if c.rank("text") is not None]:
            return named + [c for c in prose if c.words > 2 * max(n.words for n in named)]
        if prose := _preferring(prose, lambda c: not c.repeats):
            return [c for c in prose if c.words >= min(4, max(p.words for p in prose) / 3)]
        return free if len(free) == 1 else _preferring(wordy, lambda c: not c.repeats)

    def _guess_labels(self, taken: Sequence[Column], separator: str | None) -> list[Column]:
        filled = any(column.cells for column in _believed(self.own, "label"))
        among = self.own if filled or not self._labels else self._labels
        if among is self._labels and len(among) == 1:
            return among
        if named := _believed(among, "label"):
            return [self._only(named, "label")]
        free = [replace(c, separator=separator) for c in among if c not in taken]
        able = [c for c in free if c.could_be_labels]
        classes = [c for c in able if c.repeats and len(set(c.values)) > 1]
        named = [c for c in able if c.rank("label") is not None and (c.repeats or c.words < _PROSE)]
        named = _preferring(named, lambda c: len(c.cells) > c.rows / 2)
        named = _preferring(named, classes.__contains__)
        named = [c for c in able if any(words(c.name) == words(n.name) for n in named)]  # tag2
        flags = [c for c in free if c.is_flag]
        if _mark_labels(flags) and all(c in flags for c in named):
            if all(c in flags for c in classes) and len(named) in (0, len(flags)):
                return flags
            return [self._only([c for c in free if c in flags + classes], "label")]
        if not classes and len(able) == 1 and (only := able[0]).words < _PROSE:
            # A small file with many classes, or with one, and no other column to mistake for them.
            recur = len(set(only.values)) < len(only.values)
            classes = able if recur or (only.words and only.rows <= 20) else []
        return [self._only(named or classes, "label")]

    def _find(self, wanted: Sequence[str], role: str) -> list[Column]:
        """Each of `wanted` is a position from 0, a name in any letter case, or a dotted path."""
        found = [
            self.all[int(name)]
            if name.isdecimal() and int(name) < len(self.all)
            else self._only(self._named(name), role, name)
            for name in wanted
        ]
        return list(dict.fromkeys(found))

    def _named(self, name: str) -> list[Column]:
        # A tool's field comes first, since it may be a better reading of a column of its name.
        for columns in (self._labels + self._texts, self.own):
            found = [c for c in columns if c.name.strip().casefold() == name.strip().casefold()]
            if name and found:
                return [c for c in found if c.name == name] or found
        get = getter(self._table.names, name)
        inner = [Column(name, get, self._sample)] if get else []
        return [column for column in inner if any(cell != [] for cell in column.cells)]

    def _only(self, found: list[Column], role: str, wanted: str | None = None) -> Column:
        if len(found) == 1:
            return found[0]
        problem = "several columns could be" if found else "no column is"
        problem += f" the {role}" if wanted is None else f" {wanted!r}"
        columns = found or self._texts + self._labels + self.own
        several = {"text": "to join several", "label": "if each label has a column"}[role]
        raise InputError(
            f"{self._table.name}: {problem}. {'They' if found else 'The columns'} are "
            f"{', '.join(map(_described, columns[:20])) or 'none'}. Choose with --{role}-column "
            + (f"NAME or POSITION; repeat it {several}" if found else "NAME, POSITION or A.B.PATH")
        )


def _believed(columns: list[Column], role: str) -> list[Column]:
    ranks = ([c for c in columns if c.rank(role) == best] for best in range(BELIEVED + 1))
    return next(filter(None, ranks), [])


def _preferring(columns: list[Column], test: Callable[[Column], bool]) -> list[Column]:
    return list(filter(test, columns)) or columns


def _mark_labels(flags: list[Column]) -> bool:
    """Two columns of 0 and 1 may well be a label and something else, unless they are opposites."""
    marks = [[flag_of(c.get(row)) is True for row in c.sample] for c in flags]
    used = list(filter(any, marks))
    return len(used) > 2 or (len(used) == 2 and all(a != b for a, b in zip(*used, strict=True)))


def _described(column: Column) -> str:
    if column.at < 0:
        return repr(column.name[:60])
    if column.name:
        return f"{column.at}: {column.name[:30]!r}"
    return f"{column.at} (such as {''.join(map(str, column.cells[:1]))[:30]!r})"
