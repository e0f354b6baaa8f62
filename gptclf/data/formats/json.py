"""JSON and JSONL as tables. The `json` module parses both, and all but an object is streamed."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from gptclf.data import source as limits
from gptclf.data.names import rank
from gptclf.data.source import TextFile
from gptclf.data.table import Record, Table, choose_part
from gptclf.errors import InputError

MAX_OBJECTS = 10_000_000  # of a file that is held in memory
_FAULTS = ValueError, RecursionError
_OBJECT_LINES = re.compile(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{")
_AFTER_ITEM = re.compile(r"\s*(?:,\s*(?=\S)|(\]))")
_decode = json.JSONDecoder().raw_decode

Items = Callable[[], Iterable[tuple[int, Any]]]  # each with its number


def json_table(file: TextFile, wanted: str | None) -> Table:
    with file.open() as stream:
        start = stream.read(2**20).lstrip()
    if start.startswith("["):
        if file.source.in_memory:
            _check_objects(file)
        return _table(file, lambda: enumerate(_array_items(file), 1), "item")
    if file.source.suffix in (".jsonl", ".ndjson") or _OBJECT_LINES.match(start):
        file.source.check_rows(file.lines)
        return _table(file, partial(_objects, file.name, file), "line")
    return _object_table(file, wanted)


def json_lines(path: Path, text: str) -> list[tuple[int, dict[str, Any]]]:
    """Return each object, with the number of its line."""
    return list(_objects(str(path), io.StringIO(text, newline="")))


def _objects(name: str, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line:
            try:
                value, end = _decode(line)  # `loads` takes half as long again
            except _FAULTS as error:
                raise _not_json(name, error, number) from None
            if end < len(line) or not isinstance(value, dict):
                raise InputError(f"{name}, line {number}: not a JSON object")
            yield number, value


def _array_items(file: TextFile) -> Iterator[Any]:
    """Decode a top-level array an item at a time, reading on when an item is incomplete."""
    with file.open() as stream:
        text, line = stream.read(limits.BLOCK), 1
        at = len(text) - len(text.lstrip()[1:].lstrip())
        after = re.compile(r"(\])").match(text, at)  # the array may be empty
        while not (after and after[1]):
            try:
                item, end = _decode(text, at)
                if not (after := _AFTER_ITEM.match(text, end)):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
            except _FAULTS as error:
                held = len(text) - at
                if held > limits.MAX_LINE or not (more := stream.read(limits.BLOCK + held)):
                    raise _not_json(file.name, error, line) from None
                text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
            else:
                at = after.end()
                yield item
        if (text[after.end() :] + stream.read(limits.BLOCK)).strip():
            raise InputError(f"{file.name} is not JSON: more follows its array")


def _not_json(name: str, error: Exception, first_line: int = 1) -> InputError:
    line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
    return InputError(f"{name}, line {line}: not JSON, or truncated ({cause})")


def _check_objects(file: TextFile) -> None:
    if sum(block.count("{") + block.count("[") for block in file.blocks()) > MAX_OBJECTS:
        raise file.source.over_limit(f"{MAX_OBJECTS:,} objects and arrays")


def _table(file: TextFile, items: Items, unit: str) -> Table:
    """Items are objects, whose keys name the columns, or arrays of cells, or bare texts."""
    kind = next((type(item) for _, item in items() if item is not None), dict)
    keys: dict[str, Any] = {}
    in_memory = file.source.in_memory

    def records() -> Iterator[Record]:
        for number, item in items():
            if type(item) is kind is dict:
                if in_memory:
                    keys.update(item)
                yield number, [*map(item.get, keys)] or [None]
            elif item is None:
                yield number, [None] * (len(keys) or 1)
            elif type(item) is kind:
                yield number, item if isinstance(item, list) else [item]
            else:
                raise InputError(f"{file.name}, {unit} {number}: not of the first item's JSON type")

    # Any row may bring a new key, so all are read before the columns are known.
    if in_memory:
        held = list(islice(records(), limits.MAX_ROWS + 1))
        file.source.check_rows(len(held))
        for _, cells in takewhile(lambda record: len(record[1]) < len(keys), held):
            cells += [None] * (len(keys) - len(cells))
    elif kind is dict:
        for _, item in items():
            keys.update(item if type(item) is dict else {})
    names = [] if kind is list else keys or ["text"]
    return replace(Table.of_text(file, held.__iter__ if in_memory else records, names), unit=unit)


def _object_table(file: TextFile, wanted: str | None) -> Table:
    replace(file.source, in_memory=True).check_size(file.source.size)
    _check_objects(file)
    try:
        value = json.loads(file.read())
        arrays = dict(_arrays(value)) or {"": [value]}
    except _FAULTS as error:
        raise _not_json(file.name, error) from None
    if not isinstance(value, dict):
        raise InputError(f"{file.name} holds one JSON value, and not an array of rows")
    parts = {
        key: ([[*row] for row in rows[:1] if isinstance(row, dict)], len(rows))
        for key, rows in arrays.items()
    }
    key = choose_part(file.name, parts, wanted if len(parts) > 1 else None)
    table = _table(file, lambda: enumerate(arrays[key], 1), "item")
    table.notes.extend([f"rows under the key {key!r}"] if key else [])
    table.options.update(["sheet"] if len(parts) > 1 or wanted == key else [])
    return replace(table, omits="outer keys")


def _arrays(value: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Find the rows that each path of keys leads to: an array, or a layout of a data frame."""
    match value:
        case [dict() | list(), *_]:
            yield path, value
        case {"text": str()}:  # one row, whose arrays are its own cells
            return
        case {"columns": list(names), "data": list(rows)} if _are_arrays(rows, len(names)):
            named = [dict(zip(map(str, names), row, strict=True)) for row in rows]
            yield path, _with_ids(named, value.get("index") or [], "index")
        case dict() if _are_columns(list(value.values())):
            cells = zip(*value.values(), strict=True)
            yield path, [dict(zip(value, row, strict=True)) for row in cells]
        case dict() if _are_keyed(list(value.values())):
            yield path, _keyed_rows(value)
        case dict():
            for key, item in value.items():
                yield from _arrays(item, f"{path}.{key}" if path else key)


def _are_arrays(values: list[Any], length: int) -> bool:
    return all(isinstance(value, list) and len(value) == length for value in values)


def _are_columns(values: list[Any]) -> bool:
    """Arrays of one length, with texts, and not a list of classes beside an array of rows."""
    if not (values and isinstance(values[0], list) and _are_arrays(values, len(values[0]))):
        return False
    has_rows = any(isinstance(row, dict) and _names_text(row) for x in values for row in x[:1])
    return any(map(_has_text, values)) and not has_rows


def _are_keyed(values: list[Any]) -> bool:
    """Objects that are alike and hold texts, and not a single wrapper around rows."""
    if not (values and all(isinstance(value, dict) for value in values)):
        return False
    alike = values[0].keys() & values[-1].keys() if values[1:] else not any(_arrays(values[0]))
    return bool(alike) and any(_has_text(value.values()) for value in values)


def _has_text(cells: Iterable[Any]) -> bool:
    return any(isinstance(cell, str) for cell in cells)


def _names_text(keys: Iterable[str]) -> bool:
    return any(rank(key, "text") is not None for key in keys)


def _keyed_rows(value: dict[str, dict[str, Any]]) -> list[Any]:
    """Read rows under their ids, or columns whose cells are under those, as pandas saves them."""
    first = next(iter(value.values()))
    if _names_text(first) or not (all(map(str.isdecimal, first)) or _names_text(value)):
        return _with_ids(list(value.values()), list(value), "id")
    ids = list(dict.fromkeys(at for column in value.values() for at in column))
    rows = [{key: column.get(at) for key, column in value.items()} for at in ids]
    return _with_ids(rows, ids, "index")


def _with_ids(rows: list[dict[str, Any]], ids: Iterable[Any], key: str) -> list[Any]:
    """The ids come last, so that the other columns keep their positions."""
    while any(key in row for row in rows):
        key = f"row_{key}"
    for row, one in zip(rows, ids, strict=False):
        row[key] = one
    return rows
