"""What every format is read into: rows of cells, exactly as typed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gptclf.data.names import rank
from gptclf.errors import InputError

Record = tuple[int, list[Any]]  # the line or row on which it starts, and its cells


@dataclass(frozen=True)
class Table:
    source: str  # for messages
    records: Callable[[], Iterable[Record]]  # each call starts again; blank ones are included
    hash: Callable[[], str]
    keys: list[str] | None = None  # if the format names its columns, and so has no header row
    unit: str = "line"
    separator: str | None = None
    notes: list[str] = field(default_factory=list)  # how it was read
    schema: Any = None  # a Parquet file's column types

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {number}"


def choose_part(source: str, parts: Mapping[str, Sequence[object]], wanted: str | None) -> str:
    """One of a file's sheets or arrays, each given with the cells that may name its columns."""
    if wanted is None:
        found = list(parts)
        for role in ("text", "label"):
            named = [p for p in found if any(rank(str(n), role) is not None for n in parts[p])]
            found = named or found
    else:
        found = [name for name in parts if name.casefold() == wanted.casefold()]
        found = [wanted] if wanted in parts else found
    if len(found) != 1:
        problem = "several tables" if wanted is None else f"no table {wanted!r}"
        listed = ", ".join(repr(name[:40]) for name in list(parts)[:20])
        raise InputError(f"{source} has {problem}. Choose one of {listed} with --sheet NAME")
    return found[0]
