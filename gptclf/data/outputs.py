"""Rows as CSV, TSV, JSON or JSONL."""

import base64
import csv
import datetime
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any

from gptclf.data.cells import guarded
from gptclf.data.table import ParquetTypes

Write = Callable[[Sequence[Any]], None]


@dataclass(frozen=True)
class Output:
    names: list[str]
    added: list[type]  # of the last columns
    own_cells: Callable[[], Iterable[Sequence[Any]]]  # of the other columns, to check beforehand
    count: int  # of rows
    types: ParquetTypes | None = None  # of the other columns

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
        """With each added list in one cell, in the form that `--label-separator '|'` reads."""
        if list not in self.added:
            return cells
        own = len(self.names) - len(self.added)
        rest = ("|".join(map(str, c)) if isinstance(c, list | tuple) else c for c in cells[own:])
        return [*cells[:own], *rest]


def as_text(cell: object) -> str:
    match cell:
        case str():
            return cell
        case None:
            return ""
        case float():
            return "" if cell != cell else str(cell)
        case list() | tuple() | dict() | bool():
            return _json(cell)
        case bytes():
            try:
                return cell.decode()
            except UnicodeDecodeError:
                return base64.b64encode(cell).decode()
        case datetime.date() | datetime.time():
            return cell.isoformat()
    return str(cell)


def utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON can hold half of a surrogate pair


@contextmanager
def delimited(file: IO[bytes], output: Output, separator: str) -> Iterator[Write]:
    # With CRLF as the line end, the writer quotes a cell that has either character.
    lines = SimpleNamespace(write=lambda line: file.write(utf8(line[:-2] + "\n")))
    writer = csv.writer(lines, delimiter=separator, lineterminator="\r\n")

    def write(cells: Sequence[Any]) -> None:
        writer.writerow([guarded(c if type(c) is str else as_text(c)) for c in output.flat(cells)])

    write(output.names)
    yield write


@contextmanager
def json_lines(file: IO[bytes], output: Output) -> Iterator[Write]:
    keys = output.keys

    def write(cells: Sequence[Any]) -> None:
        file.write(utf8(_json(dict(zip(keys, cells, strict=True))) + "\n"))

    yield write


@contextmanager
def json_array(file: IO[bytes], output: Output) -> Iterator[Write]:
    keys, before = output.keys, "\n"

    def write(cells: Sequence[Any]) -> None:
        nonlocal before
        file.write(utf8(before + _json(dict(zip(keys, cells, strict=True)))))
        before = ",\n"

    file.write(b"[")
    yield write
    file.write(b"\n]\n")


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_text).encode


def _json(value: object) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
