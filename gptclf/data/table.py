"""What every format is read into, and written from: rows of cells, exactly as typed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gptclf.data.names import rank
from gptclf.data.source import Source, TextFile
from gptclf.errors import InputError, listed

SAMPLE_ROWS = 1000  # from which the header and the columns are told
MAX_NOTE_ROWS = 20  # of a sheet that may hold only notes

Cells = list[Any]
Record = tuple[int, Cells]  # a row's number as a spreadsheet counts, and its cells
Records = Callable[[], Iterable[Record]]  # each call starts again; blank rows are included
Write = Callable[[Sequence[Any]], None]  # takes one row's cells


@dataclass
class Table:
    name: str  # for messages
    records: Records
    hash: Callable[[], str]
    names: list[str] = field(default_factory=list)  # of the columns, once they are known
    unit: str = "line"
    notes: list[str] = field(default_factory=list)  # how it was read
    options: set[str] = field(default_factory=set)  # those of `Reading` that applied to it
    omits: str | None = None  # what the file holds beside these rows
    source: Source | None = None  # unless it is a folder, or in memory
    separator: str | None = None  # of a CSV or TSV
    line_of: Callable[[int], int] = int  # a row of a CSV may take several lines
    features: Mapping[str, Any] = field(default_factory=dict)  # Hugging Face's column types
    first_batch: Any = None  # of a Parquet file. It has the columns' types and categories

    @classmethod
    def of_text(cls, file: TextFile, records: Records, names: Iterable[str] = ()) -> Table:
        return cls(file.name, records, file.hash, [*names], "line", [*file.notes], {"encoding"})

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {self.line_of(number)}"

    def misfit(self, number: int, problem: str) -> InputError:
        hint = '. A cell that holds the separator needs quotes (--quote names other than ")'
        return InputError(f"{self.place(number)}: {problem}{hint if self.separator else ''}")


@dataclass(frozen=True)
class Output:
    """What a writer must know beforehand. A row has its own cells, and then the added ones."""

    own: list[str]
    added: Mapping[str, type]
    count: int  # of rows
    own_cells: Callable[[], Iterable[Cells]] = list
    table: Table | None = None  # from which they come

    @property
    def names(self) -> list[str]:
        return [*self.own, *self.added]

    @property
    def keys(self) -> list[str]:
        """The names, for formats in which no two can be the same."""
        keys: list[str] = []
        for at, name in enumerate(self.names):
            key = name or f"column_{at}"
            while key in keys or (key != name and key in self.names):
                key += f"_{at}"
            keys.append(key)
        return keys

    def flat(self, cells: Sequence[Any]) -> Sequence[Any]:
        """Put each added list into one cell, in the form that `--label-separator '|'` reads."""
        if list not in self.added.values():
            return cells
        own, added = cells[: len(self.own)], cells[len(self.own) :]
        return [*own, *("|".join(c) if isinstance(c, list | tuple) else c for c in added)]


class NoSuchPartError(InputError):
    """No one sheet or array is the one to read."""


def choose_part(name: str, parts: Mapping[str, tuple[list[Cells], int]], wanted: str | None) -> str:
    """Choose among sheets or JSON arrays, each given by its first rows or keys and its length.

    Unasked, only the largest is chosen, and only if the others look like notes or lists.
    """

    def names(key: str, role: str) -> bool:
        return any(rank(str(cell), role) is not None for row in parts[key][0] for cell in row)

    largest = max(parts, key=lambda key: (parts[key][1], names(key, "text")))
    if wanted is not None:
        found = [wanted] if wanted in parts else [k for k in parts if k.lower() == wanted.lower()]
    elif names(largest, "text") and names(largest, "label"):
        found = [key for key in parts if names(key, "text") and names(key, "label")]
    else:
        alike = [key for key, (top, _) in parts.items() if top[:1] == parts[largest][0][:1]]
        found = [k for k in parts if k in alike or names(k, "text") or parts[k][1] > MAX_NOTE_ROWS]
    if len(found) != 1:
        problem = "several tables" if wanted is None else f"no table {wanted!r}"
        keys = listed([repr(key[:40]) for key in parts], 20)
        raise NoSuchPartError(f"{name} has {problem}. Choose one of {keys} with --sheet NAME")
    return found[0]
