"""A cell's value as a text or as labels."""

import datetime
from decimal import Decimal
from typing import Any

from gptclf.records.data import join_fields


class CellError(ValueError):
    """The caller knows the place."""


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and cell != cell)


def plain(value: Any) -> Any:
    """numpy's and pandas' values as Python's, without importing either."""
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
    raise CellError(f"a {role} must be one value, not a list or an object")


def text_of(cells: list[Any], columns: list[int]) -> str:
    return join_fields([spelled(cells[at], "text") for at in columns])


def labels_of(value: object, separator: str | None) -> tuple[str, ...] | None:
    """None if the row was not labelled. An empty list says that no label applies."""
    if separator and isinstance(value, str):
        value = value.split(separator)
    if isinstance(value, list):
        return tuple(filter(None, (spelled(item, "label") for item in value)))
    label = spelled(value, "label")
    return (label,) if label else None
