"""The labels of all rows: what a column of them means, and whether the task is multi-label."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain
from typing import Any

from gptclf.data.cells import CellError
from gptclf.data.columns import Column
from gptclf.data.label_cells import NO_LABEL, Labels, SetAside, flag_of, labels_of
from gptclf.errors import InputError
from gptclf.records.config import Reading

STRAY_SHARE, FEW_ROWS = 0.01, 20
_SEVERAL = SetAside("with several labels (--multi-label keeps them)")
_EMPTY = SetAside("with an empty list of labels (--multi-label keeps them)")
UNLABELLED = {NO_LABEL, _EMPTY}
_BRACKETED = re.compile(r"""\[[^]['"]*\]|\{[^{}'"]*\}""")
_QUOTED_LIST = re.compile(r"""[\[{]\s*['"]""")
_FRACTION = re.compile(r"-?\d*\.\d+(e-\d+)?")


@dataclass(frozen=True)
class LabelReader:
    reading: Reading
    likely: bool | None  # whether the task is multi-label, for a file that leaves it unclear
    place: Callable[[int], str]  # of a row, by its position in `rows`
    features: Mapping[str, Any]  # Hugging Face's column types

    def read(self, columns: list[Column], rows: Sequence[list[Any]]) -> tuple[list[Labels], bool]:
        """Return each row's labels, and whether the task is multi-label."""
        if columns[1:]:
            found, explicit = self._of_columns(columns, rows), True
        else:
            found = self._of_column(columns[0], rows)
            self._refuse_unsplit(found)
            names = _class_names(self.features.get(columns[0].name))
            found, explicit = self._of_vectors(found, names)
        multi_label = self._is_multi_label(found, explicit or bool(self.reading.label_separator))
        if not multi_label:
            found = _mapped(found, lambda x: x if len({*x}) == 1 else _SEVERAL if x else _EMPTY)
        return found, multi_label

    def _of_column(self, column: Column, rows: Sequence[list[Any]]) -> list[Labels]:
        separator = self.reading.label_separator
        # Spark and Postgres write a list in brackets, with no quotes around its items.
        bare = separator and all(_BRACKETED.fullmatch(str(cell).strip()) for cell in column.cells)

        def read(cell: Any) -> Labels:
            cut = bare and isinstance(cell, str) and _BRACKETED.fullmatch(cell.strip())
            return labels_of(cell.strip()[1:-1] if cut else cell, separator)

        remembered, found = lru_cache(2**16, typed=True)(read), []
        try:
            for cell in map(column.get, rows):
                found.append(read(cell) if isinstance(cell, (list, dict)) else remembered(cell))
        except CellError as error:
            raise InputError(f"{self.place(len(found))}: {error}") from None
        return found

    def _of_columns(self, columns: list[Column], rows: Sequence[list[Any]]) -> list[Labels]:
        """Each column either marks the label that is its name, or holds one of a row's labels."""
        each = [self._of_column(column, rows) for column in columns]
        values = [_distinct(found) for found in each]
        odd = [[value for value in own if flag_of(value) is None] for own in values]
        words = [any(re.search(r"[^\d.,-]", value) for value in own) for own in odd]
        if all(worded or not own for worded, own in zip(words, values, strict=True)):
            return [tuple(chain(*_given(row))) or NO_LABEL for row in zip(*each, strict=True)]
        for column, found, own in zip(columns, each, odd, strict=True):
            if own:
                raise InputError(
                    f"{self._first(found, own[0])}: {own[0][:40]!r} in column {column.shown!r} is "
                    "not 0 or 1. Give --label-column once, or once for each label's own column"
                )
        marked = {value: flag_of(value) for own in values for value in own}
        # Where a cell says no by being empty, so does a whole row.
        blank: Labels = NO_LABEL if False in marked.values() else ()

        @cache
        def labels(row: tuple[Labels, ...]) -> Labels:
            cells = zip(columns, row, strict=True)
            chosen = (c for c, cell in cells if type(cell) is tuple and any(map(marked.get, cell)))
            return tuple(str(c.shown) for c in chosen) if any(_given(row)) else blank

        return list(map(labels, zip(*each, strict=True)))

    def _of_vectors(self, found: list[Labels], names: list[str]) -> tuple[list[Labels], bool]:
        """Read vectors of 0 and 1 as positions, and positions as their `names`, if any."""
        lengths, values = {len(labels) for labels in _given(set(found)) if labels}, _distinct(found)
        alike = len(lengths) == 1 and lengths != {1}
        if alike and (score := next(filter(_FRACTION.fullmatch, values), None)):
            raise InputError(f"{self._first(found, score)}: the labels are scores, and not 0 or 1")
        if vectors := alike and all(x.casefold() in ("0", "1", "true", "false") for x in values):
            found = _mapped(found, lambda x: tuple(str(n) for n, v in enumerate(x) if flag_of(v)))
        if names and (not vectors or lengths == {len(names)}):
            named = {str(at): name for at, name in enumerate(names)}
            if unknown := [x for x in _distinct(found) if x not in named and x != "-1"]:
                place = self._first(found, unknown[0])
                raise InputError(f"{place}: the file names no class {unknown[0][:40]!r}")
            found = _mapped(found, lambda x: NO_LABEL if "-1" in x else tuple(named[n] for n in x))
        return found, vectors

    def _refuse_unsplit(self, found: list[Labels]) -> None:
        """Refuse labels that look like lists, each of which would become a class of its own."""
        if self.reading.label_separator or any(len(x) > 1 for x in _given(set(found))):
            return
        if (self.likely if self.reading.multi_label is None else self.reading.multi_label) is False:
            return
        labels = _distinct(found)
        if label := next(filter(_QUOTED_LIST.match, labels), None):
            place = self._first(found, label)
            raise InputError(f"{place}: {label[:60]!r} looks like a list that is cut or broken")
        for separator in "|#;,\n+/ ":
            if label := _joined(labels, separator):
                typed = r"$'\n'" if separator == "\n" else repr(separator)
                raise InputError(
                    f"{self._first(found, label)}: {label[:60]!r} looks like several labels. Split "
                    f"it with --label-separator {typed}, or keep it as one with "
                    "--no-multi-label"
                )

    def _is_multi_label(self, found: list[Labels], explicit: bool) -> bool:
        """If the format is `explicit` about it, a row with no label is not simply unfinished."""
        if self.reading.multi_label is not None:
            return self.reading.multi_label
        plural = {labels for labels in _given(set(found)) if len({*labels}) > 1}
        several = sum(map(plural.__contains__, found)) if plural else 0
        stray = len(found) >= FEW_ROWS and several <= max(1, len(found) * STRAY_SHARE)
        if several and (not stray or self.reading.label_separator):
            return True
        if not several and () not in found:
            return False
        if self.likely is not None or not (several or explicit):
            return bool(self.likely)
        at = min(map(found.index, plural)) if several else found.index(())
        count, what = (several, "several labels") if several else (found.count(()), "no label")
        raise InputError(
            f"{self.place(at)} has {what}, as only {count:,} of {len(found):,} rows do. Give "
            "--multi-label if that is meant, or --no-multi-label to set such rows aside"
        )

    def _first(self, found: list[Labels], label: str) -> str:
        return self.place(next(n for n, x in enumerate(found) if type(x) is tuple and label in x))


def _class_names(feature: Any) -> list[str]:
    """Return the names of Hugging Face's ClassLabel, which may be within a list."""
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            return [str(name).strip() for name in names]
        case {"feature": inner} | [inner]:
            return _class_names(inner)
    return []


def _given(found: Iterable[Labels]) -> list[tuple[str, ...]]:
    return [labels for labels in found if isinstance(labels, tuple)]


def _distinct(found: list[Labels]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(_given(dict.fromkeys(found)))))


def _mapped(found: list[Labels], change: Callable[[tuple[str, ...]], Labels]) -> list[Labels]:
    changed: dict[Labels, Labels] = {labels: change(labels) for labels in _given(set(found))}
    return list(map(changed.get, found, found, strict=True))


def _joined(labels: list[str], separator: str) -> str | None:
    """Return a label whose parts also occur alone, or in other places than they have in it."""
    parts = {x: [part.strip() for part in x.split(separator) if part.strip()] for x in labels}
    alone, places = set(labels), defaultdict(set)
    listing = separator in "|#;,"  # the others also join the words of one label
    for own in parts.values() if listing else ():
        for at, part in enumerate(own):
            places[part].add(at)
    for label, own in parts.items():
        recur = (any if listing else all)(part in alone or len(places[part]) > 1 for part in own)
        if own[1:] and (recur or (separator in ",;" and _BRACKETED.fullmatch(label))):
            return label
    return None
