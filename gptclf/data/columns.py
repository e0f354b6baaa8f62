"""Chooses the text and label columns: as asked, by a usual name, or by what they hold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from statistics import fmean
from typing import Any

from gptclf.data.cells import CellError, is_blank
from gptclf.data.label_cells import flag_of, labels_of, parsed
from gptclf.data.layout import Layout
from gptclf.data.names import BELIEVED, SPLIT_NAMES, is_bookkeeping, rank, words
from gptclf.data.nested import Getter, answer_column, find_export, getter, if_accepted
from gptclf.errors import InputError

_DATE_OR_FRACTION = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(\b|T).*|\d\d?:\d\d\W*\w{0,2}|.*\d\d:\d\d:\d\d.*"
    r"|(\w{3,9}\.? \d\d?,? |\d\d?[ -]\w{3,9}\.?[ -])(19|20)\d\d\b.*"
    r"|-?(\d{1,3}[.,\s])*\d*[.,]\d*[1-9]\d*([eE][-+]\d+)?|-?\d[eE]-\d+"
)
_WORD = re.compile(r"[^\W\d_]\S*")
_UNSPACED_LETTERS = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}")
_CHOICES = {"choices", "taxonomy"}
_PROSE = 2.5  # words in a cell, on average


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    get: Getter
    layout: Layout
    at: int = -1  # which is where a field within a record is
    class_names: list[str] = field(default_factory=list)  # if its cells are their positions
    separator: str | None = None  # of labels

    @property
    def shown(self) -> str | int:
        return self.name or self.at

    @property
    def rows(self) -> int:
        return len(self.layout.sample)

    @cached_property
    def cells(self) -> list[Any]:
        """A sample, without the blank ones."""
        try:
            return [cell for cell in map(self.get, self.layout.sample) if not is_blank(cell)]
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
    def could_be_labels(self) -> bool:
        splits = {value.casefold() for value in self.values} <= SPLIT_NAMES
        return not (splits or self.is_measure or is_bookkeeping(self.name))

    @property
    def has_objects(self) -> bool:
        """Whether it holds objects, such as a user or entities, and not a tool's choices."""
        cells = map(parsed, self.cells)
        items = (item for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
        return any(isinstance(item, dict) and _CHOICES.isdisjoint(item) for item in items)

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

    def __init__(self, layout: Layout) -> None:
        self._layout, features = layout, layout.table.features
        self.all = [
            Column(name, itemgetter(at), layout, at, _class_names(features.get(name)))
            for at, name in enumerate(layout.names)
        ]
        self._own = self.all[: layout.overflow]
        self._texts, self._labels = (
            [Column(name, get, layout) for name, get in fields.items()]
            for fields in find_export(layout)
        )

    def has(self, names: Sequence[str] | None) -> bool:
        """Return whether there are any names, and each is a column's."""
        return bool(names) and all(map(self._named, names or ()))

    def texts(self, wanted: Sequence[str] | None, taken: Sequence[Column] = ()) -> list[Column]:
        if wanted:
            return self._find(wanted, "text")
        among = self._own if _believed(self._own, "text") else self._texts
        among = among if any(column.words for column in among) else self._own
        columns = [c for c in among if c.at < 0 or c.at not in [other.at for other in taken]]
        free = [c for c in columns if c.words and not is_bookkeeping(c.name)]
        free = [c for c in free if c.rank("label") not in range(3)]
        prose = [c for c in free if c.words >= _PROSE and len(c.cells) > c.rows / 10]
        named = _believed(among, "text")
        if named and named[0].rank("text") and prose:
            # `review` can be a number of stars, and `content` the kind of a post.
            named = [c for c in named if c.words >= _PROSE or (c.words and not c.repeats)]
        if not named:
            named = [c for c in prose or free if c.rank("text") is not None]
            longest = max((c.words for c in prose), default=0)
            rivals = [c for c in prose if c.words > 2 * max((n.words for n in named), default=0)]
            named += rivals if named else []
            prose = [c for c in prose if not c.repeats] or prose
            prose = [c for c in prose if c.words >= min(4, longest / 3)]
        varied = [c for c in free if not c.repeats]
        only = columns if len(columns) == 1 else []
        return [self._only(named or prose or only or varied or free, "text")]

    def labels(
        self, wanted: Sequence[str], taken: Sequence[Column] = (), separator: str | None = None
    ) -> list[Column]:
        found = self._find(wanted, "label") if wanted else self._guess_labels(taken, separator)
        at = answer_column(self._layout)
        if at is None or found[1:]:
            return found
        if found[0].at != at and len(set(found[0].values)) == 1:
            raise InputError(
                f"{self._layout.table.source} accepts or rejects one label, "
                f"{found[0].values[0]!r}. To learn which, give --label-column answer"
            )
        return [replace(found[0], get=partial(if_accepted, found[0].get, at))]

    def _guess_labels(self, taken: Sequence[Column], separator: str | None) -> list[Column]:
        named = [column for column in _believed(self._own, "label") if column.cells]
        if (self._labels and not named) and not self._labels[1:]:
            return self._labels
        among = self._own if named else self._labels or self._own
        if named := _believed(among, "label"):
            return [self._only(named, "label")]
        free = [replace(c, separator=separator) for c in among if c not in taken]
        columns = [c for c in free if c.could_be_labels]
        columns = [c for c in columns if c.at < 0 or not c.has_objects] or columns
        classes = [c for c in columns if c.repeats and len(set(c.values)) > 1]
        named = [c for c in columns if c.rank("label") is not None]
        named = [c for c in named if c.repeats or c.words < _PROSE]
        named = [c for c in named if len(c.cells) > c.rows / 2] or named
        named = [c for c in named if c in classes] or named
        named = [c for c in columns if any(words(c.name) == words(n.name) for n in named)]  # tag2
        flags = [c for c in free if c.is_flag]
        if _mark_labels(flags) and all(c in flags for c in named):
            rivals = [c for c in classes if c not in flags]
            if not rivals and len(named) in (0, len(flags)):
                return flags
            return [self._only([c for c in free if c in flags + rivals], "label")]
        if not (named or classes) and len(columns) == 1:
            # A small file with many classes, or with one, and no other column to mistake for them.
            short = [c for c in columns if c.words < _PROSE]
            classes = [
                c for c in short if len({*c.values}) < len(c.values) or (c.words and c.rows <= 20)
            ]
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
        for columns in (self._labels + self._texts, self._own):
            found = [c for c in columns if c.name.strip().casefold() == name.strip().casefold()]
            if name and found:
                return [c for c in found if c.name == name] or found
        get = getter(self._layout.names, name)
        inner = [Column(name, get, self._layout)] if get else []
        return [column for column in inner if any(cell != [] for cell in column.cells)]

    def _only(self, found: list[Column], role: str, wanted: str | None = None) -> Column:
        if len(found) == 1:
            return found[0]
        problem = "several columns could be" if found else "no column is"
        problem += f" the {role}" if wanted is None else f" {wanted!r}"
        columns = found or self._texts + self._labels + self._own
        several = {"text": "to join several", "label": "if each label has a column"}[role]
        raise InputError(
            f"{self._layout.table.source}: {problem}. {'They' if found else 'The columns'} are "
            f"{', '.join(map(_described, columns[:20])) or 'none'}. Choose with --{role}-column "
            + (f"NAME or POSITION; repeat it {several}" if found else "NAME, POSITION or A.B.PATH")
        )


def _believed(columns: list[Column], role: str) -> list[Column]:
    ranks = ([c for c in columns if c.rank(role) == best] for best in range(BELIEVED + 1))
    return next(filter(None, ranks), [])


def _mark_labels(flags: list[Column]) -> bool:
    """Two columns of 0 and 1 may well be a label and something else, unless they are opposites."""
    marks = [[flag_of(c.get(row)) is True for row in c.layout.sample] for c in flags]
    used = list(filter(any, marks))
    return len(used) > 2 or (len(used) == 2 and all(a != b for a, b in zip(*used, strict=True)))


def _class_names(feature: Any) -> list[str]:
    """Return the names of Hugging Face's ClassLabel, which may be within a list."""
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            return [str(name).strip() for name in names]
        case {"feature": inner} | [inner]:
            return _class_names(inner)
    return []


def _described(column: Column) -> str:
    if column.at < 0:
        return repr(column.name[:60])
    if column.name:
        return f"{column.at}: {column.name[:30]!r}"
    return f"{column.at} (such as {''.join(map(str, column.cells[:1]))[:30]!r})"
