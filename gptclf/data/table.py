"""What every format is read into: rows of cells, exactly as typed."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gptclf.data.names import rank
from gptclf.errors import InputError

MAX_NOTE_ROWS = 20

Record = tuple[int, list[Any]]  # its number as a spreadsheet counts, and its cells


class ParquetTypes(NamedTuple):
    schema: Any  # pyarrow's
    categories: Mapping[int, Iterable[Any]]  # of a column, in order, once the rows have been read


@dataclass(frozen=True)
class Table:
    source: str  # for messages
    records: Callable[[], Iterable[Record]]  # each call starts again; blank ones are included
    hash: Callable[[], str]
    keys: list[str] | None = None  # if the format names its columns, and so has no header row
    unit: str = "line"
    separator: str | None = None
    notes: list[str] = field(default_factory=list)  # how it was read
    options: Collection[str] = ()  # those of `Reading` that applied to this format
    most_rows: int = 0  # a bound, where that is known sooner than the rows themselves
    line_of: Callable[[int], int] = int  # a record of a CSV may take several lines
    types: ParquetTypes | None = None
    features: Mapping[str, Any] = field(default_factory=dict)  # Hugging Face's column types
    omits: str | None = None  # what the file holds beside these rows
    bytes_hash: Callable[[], str] | None = None  # of the file, unless it is a folder

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {self.line_of(number)}"


class NoSuchPartError(InputError):
    """No one sheet or array is the one to read."""


class Part(NamedTuple):
    """One of a workbook's sheets, of a JSON file's arrays, or of a zip's files."""

    top: list[list[Any]]  # its first rows that are not blank, or its keys
    rows: int

    def names(self, *roles: str) -> bool:
        cells = ([cell for cell in row if isinstance(cell, str)] for row in self.top)
        return any(
            all(any(rank(cell, role) is not None for cell in row) for role in roles)
            for row in cells
        )


def choose_part(source: str, parts: Mapping[str, Part], wanted: str | None) -> str:
    """Unasked, only the largest is chosen, and only if the others look like notes or lists."""
    if wanted is None:
        largest = max(parts.values(), key=lambda part: (part.rows, part.names("text")))
        roles = ("text", "label") if largest.names("text", "label") else ("text",)
        found = [
            name
            for name, part in parts.items()
            if part.top[:1] == largest.top[:1]
            or part.names(*roles)
            or (part.rows > MAX_NOTE_ROWS and len(roles) == 1)
        ]
    else:
        found = [name for name in parts if name.casefold() == wanted.casefold()]
        found = [wanted] if wanted in parts else found
    if len(found) != 1:
        problem = "several tables" if wanted is None else f"no table {wanted!r}"
        listed = ", ".join(repr(name[:40]) for name in list(parts)[:20])
        raise NoSuchPartError(f"{source} has {problem}. Choose one of {listed} with --sheet NAME")
    return found[0]
