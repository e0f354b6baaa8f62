"""Finds the texts and labels in a table. No row is dropped without being counted."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gptclf.data.reading import Reading
from gptclf.data.table import Table, read_table
from gptclf.errors import InputError

SAMPLE = Path(__file__).with_name("sample.csv")

_USUAL_NAMES = {
    "text": ("text", "message", "sentence", "review", "content"),
    "label": ("label", "labels", "class", "category", "intent", "sentiment", "target"),
}


class Row(NamedTuple):
    text: str
    labels: tuple[str, ...]  # exactly one, unless the file lists them


@dataclass(frozen=True)
class Labelled:
    rows: list[Row]
    hash: str  # of the file
    summary: str  # how it was read


def read_labelled(location: str | Path, reading: Reading = Reading()) -> Labelled:  # noqa: B008
    """A column is a name, in any letter case, or a 0-based position."""
    path, label_separator = Path(location), reading.label_separator
    text_column, label_column = (reading.text_column or [None])[0], reading.label_column
    table = read_table(path, reading.encoding)
    records = table.records
    names = [str(cell).strip() for cell in records[0][1]] if table.keys is None else table.keys
    text_at, text_named = _find(table, names, "text", text_column)
    label_at, label_named = _find(table, names, "label", label_column)
    if text_at == label_at:
        raise InputError(f"{path}: the text and the label cannot both be column {text_at}")
    has_header = table.keys is None and (
        text_named or label_named or _starts_with_header(table, names, text_at, label_at)
    )
    rows = []
    set_aside: Counter[str] = Counter()
    for line, cells in records[has_header:]:
        if len(cells) <= max(text_at, label_at) or any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the first row has {len(names)}. "
                "A cell that holds the separator needs quotes"
            )
        place = f"{path}, line {line}"
        text = _cell(place, cells[text_at], "text")
        labels = _labels(place, cells[label_at], label_separator)
        if has_header and (text, cells[label_at]) == (names[text_at], records[0][1][label_at]):
            set_aside["repeating the header"] += 1
        elif not text or labels is None:
            set_aside["with no label" if text else "with no text"] += 1
        else:
            rows.append(Row(text, labels))
    if not rows:
        raise InputError(f"{path} has no row with both a text and a label")
    shown: list[object] = [*names] if has_header or table.keys else [*range(len(names))]
    summary = (
        f"{path.name}: {len(rows):,} rows, text in column {shown[text_at]!r}, "
        f"label in column {shown[label_at]!r}"
    )
    summary += "".join(f"; set aside {count:,} {why}" for why, count in set_aside.items())
    return Labelled(rows, table.hash, summary)


def _find(table: Table, names: list[str], role: str, wanted: str | None) -> tuple[int, bool]:
    """A column's position, and whether it was found by name."""
    if wanted is not None and wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted), False
    usual = _USUAL_NAMES[role]
    found: list[int] = []
    for choices in [usual[:1], usual] if wanted is None else [(wanted.strip().casefold(),)]:
        found = found or [at for at, name in enumerate(names) if name.strip().casefold() in choices]
    if exact := [at for at in found if names[at] == wanted]:
        found = exact
    if len(found) == 1:
        return found[0], True
    problem = "several columns could be" if found else "no column is"
    problem += f" the {role}" if wanted is None else f" {wanted!r}"
    listed = ", ".join(f"{at}: {name[:30]!r}" for at, name in enumerate(names[:20]))
    raise InputError(
        f"{table.path}: {problem}. Line {table.records[0][0]} has {listed}. "
        f"Choose with --{role}-column NAME or POSITION; a header must be the first row"
    )


def _starts_with_header(table: Table, names: list[str], text_at: int, label_at: int) -> bool:
    """With both columns given by position: the first row is data if its label is seen again."""
    for _, cells in table.records[1:]:
        if len(cells) > max(text_at, label_at) and str(cells[label_at]).strip() == names[label_at]:
            repeated_header = str(cells[text_at]).strip() == names[text_at]
            if not repeated_header:
                return False
    return True


def _labels(place: str, value: object, separator: str | None) -> tuple[str, ...] | None:
    """None if the row was not labelled. An empty list says that no label applies."""
    if separator and isinstance(value, str):
        value = value.split(separator)
    if isinstance(value, list):
        return tuple(filter(None, (_cell(place, item, "label") for item in value)))
    label = _cell(place, value, "label")
    return (label,) if label else None


def _cell(place: str, value: object, role: str) -> str:
    match value:
        case None:
            return ""
        case str():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise InputError(f"{place}: the {role} has a lone surrogate") from None
            return value.strip()
        case float():  # data frames write whole numbers as 1.0, and an empty cell as NaN
            return "" if value != value else str(value).removesuffix(".0")
        case int():
            return str(value).lower()  # true and false, as JSON spells them
    raise InputError(f"{place}: a {role} must be one value, not a list or an object")
