"""The labels in one cell, in the forms that programs save them."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from gptclf.data.cells import ERRORS, CellError, is_blank, plain, spelled, unguarded


class SetAside(str):
    """Why a row has no labels to learn from, in words that follow a count of such rows."""


Labels = tuple[str, ...] | SetAside  # an empty tuple says that no label applies
NO_LABEL = SetAside("with no label")
YES, NO = {"1", "true", "yes", "y", "x", "✓"}, {"0", "false", "no", "n"}

_MAX_LITERAL = 100_000  # characters
_ITEM = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|-?\d+\.?\d*(?:e[-+]\d+)?|True|False|None|nan"""
)
_FLAT_LIST = re.compile(rf"(?:[\[{{]|\((?=.*,))\s*(?:(?>{_ITEM.pattern})[,\s]*+)*+[\]}})]")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_ITEM.pattern})\)")
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d*)\.0+|-?\d(\.\d+)?[eE][-+]\d\d?")
_WRAPPERS = ("choices", "cats", "labels", "label", "value", "name")


def parsed(cell: Any) -> Any:
    """Return the list or object that JSON, Python or numpy wrote into a cell, or the cell."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{", "(")):
        return [] if cell == "set()" else cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _MAX_LITERAL:
        faults = ValueError, SyntaxError, TypeError, MemoryError, RecursionError
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            # numpy writes no commas, and Python would join its strings into one.
            if _FLAT_LIST.fullmatch(text := _NUMPY_SCALAR.sub(r"\1", text)):
                return [ast.literal_eval(item) for item in _ITEM.findall(text) if item != "nan"]
            if isinstance(value := plain(ast.literal_eval(text)), list | dict):
                return value
    return cell


def whole_number(label: str) -> str:
    """Spell 1.0 and 1E+00 as 1, and leave any other label as it is."""
    if len(label) > 50 or not _WHOLE_NUMBER.fullmatch(label):
        return label
    return str(int(number)) if (number := Decimal(label)) == int(number) else label


def labels_of(cell: Any, separator: str | None = None) -> Labels:
    if isinstance(cell, SetAside | tuple):  # a tool's field, which has been read
        return cell
    match cell := parsed(cell):
        case str() if separator and cell not in ERRORS:
            return _labels(cell.split(separator))
        case [{"user_id": _}, *_] if all(isinstance(one, dict) for one in cell):  # Argilla's
            return agreed(one.get("value") for one in cell if is_submitted(one.get("status")))
        case [{"taxonomy": list(paths)}] | {"taxonomy": list(paths)}:  # Label Studio's
            return tuple("/".join(_labels(path)) for path in paths if isinstance(path, list))
        case list() if cell and all(isinstance(item, dict) for item in cell):
            return tuple(label for one in map(_marked, cell) if type(one) is tuple for label in one)
        case list():
            return _labels(cell)
        case dict():
            return _marked(cell)
    return _labels([cell]) or NO_LABEL


def agreed(votes: Iterable[Any]) -> Labels:
    """Return what most of a row's annotators chose."""
    given = (labels_of(vote) for vote in votes)
    counts = Counter(tuple(sorted(x)) for x in given if isinstance(x, tuple)).most_common(2)
    if counts[1:] and counts[0][1] == counts[1][1]:
        return SetAside("on which the annotators are evenly divided")
    return counts[0][0] if counts else NO_LABEL


def is_submitted(status: object) -> bool:
    return status not in ("draft", "discarded")


def flag_of(cell: object) -> bool | None:
    """Return whether a cell says yes or no. None means that it says neither."""
    word = whole_number(str(cell).strip()).casefold()
    return word in YES if word in YES or word in NO else None


def _labels(items: Iterable[Any]) -> tuple[str, ...]:
    words = (whole_number(unguarded(spelled(item, "label"))) for item in items)
    return tuple(word for word in words if word and word not in ERRORS)


def _marked(cell: dict[str, Any]) -> Labels:
    """Read an object that marks each label with 0 or 1, or that wraps the labels."""
    given = {key: value for key, value in cell.items() if not is_blank(value)}
    marks = {key: flag_of(value) for key, value in given.items()}
    if not marks:
        return NO_LABEL
    if None not in marks.values() and (len(marks) > 1 or marks.keys().isdisjoint(_WRAPPERS[:4])):
        return _labels(key for key, mark in marks.items() if mark)
    if key := next((key for key in _WRAPPERS if key in given), None):
        return labels_of(given[key])
    if len(given) == 1 and isinstance(only := next(iter(given.values())), str | list):
        return labels_of(only)
    raise CellError(
        "the label is an object, and does not mark its labels with 0 and 1. "
        "--label-column takes a dotted path into it"
    )
