"""A cell's value as text, for the classifier or for an output."""

import base64
import datetime
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

# What a spreadsheet shows when a formula fails. It is neither a text nor a label.
ERRORS = frozenset(["#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"])
# Spreadsheets skip spaces before a formula, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_SIGNS_OR_NUMBER = re.compile(r"[-+][-+/| ]*| *[-+]?(\d+([.,]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?%? *")


class CellError(ValueError):
    """A cell cannot be read. The caller adds its place."""


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and cell != cell)


def has_content(cells: Iterable[object]) -> bool:
    return not all(map(is_blank, cells))


def plain(value: Any) -> Any:
    """Convert numpy's and pandas' values to Python's, without importing either."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def spelled(value: object, role: str) -> str:
    match value:
        case str():
            try:
                value.isascii() or value.encode()
            except UnicodeEncodeError:
                raise CellError(f"the {role} has a lone surrogate") from None
            return value.strip()
        case None:
            return ""
        case float():  # data frames write whole numbers as 1.0, and an empty cell as NaN
            return "" if value != value else str(value).removesuffix(".0")
        case int():
            return str(value).lower()  # true and false, as JSON spells them
        case Decimal() | datetime.date() | datetime.time() | datetime.timedelta():
            return str(value)
        case bytes():  # some Parquet writers do not mark their strings
            try:
                return value.decode().strip()
            except UnicodeDecodeError:
                raise CellError(f"the {role} is binary, not text") from None
    raise CellError(
        f"a {role} must be one value, not a list or an object. "
        f"--{role}-column takes a dotted path to one, such as data.{role}"
    )


def as_text(cell: object) -> str:
    """Spell a cell of any type for an output that has only texts."""
    match cell:
        case str():
            return cell
        case float():
            return "" if cell != cell else str(cell)
        case None:
            return ""
        case list() | tuple() | dict() | bool():
            return as_json(cell)
        case bytes():
            try:
                return cell.decode()
            except UnicodeDecodeError:
                return base64.b64encode(cell).decode()
        case datetime.date() | datetime.time():
            return cell.isoformat()
    return str(cell)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_text).encode


def as_json(value: object) -> str:
    try:
        return _encode(value)
    except ValueError:  # JSON has no NaN or infinity, so they become null
        text = json.dumps(value, default=as_text)
        return _encode(json.loads(text, parse_constant=lambda _: None))


def utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON can hold half of a surrogate pair


def guarded(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would calculate."""
    if text[:1].isalnum() or not _FORMULA.match(text) or _SIGNS_OR_NUMBER.fullmatch(text):
        return text
    return f"'{text}"


def unguarded(text: str) -> str:
    """Undo `guarded`, for a file that gptclf wrote and is given back."""
    return text[1:] if text[:1] == "'" and _FORMULA.match(text, 1) else text
