"""JSON and JSONL as tables."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from gptclf.data.decoding import Document
from gptclf.data.source import check_size
from gptclf.data.table import Part, Table, choose_part
from gptclf.errors import InputError

STREAM_FROM = 2**22  # bytes. The streaming parser refuses the NaN that Python writes
_OUTER_KEYS = "outer keys"

Items = Callable[[], Iterable[tuple[int, Any]]]


def json_lines(path: Path, text: str) -> list[tuple[int, dict[str, Any]]]:
    """Each object, with the number of its line."""
    return list(_objects(str(path), io.StringIO(text, newline="")))


def _objects(path: str, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            value = _parse(path, line, number)
            if not isinstance(value, dict):
                raise InputError(f"{path}, line {number}: not a JSON object")
            yield number, value


def json_table(document: Document, wanted: str | None) -> Table:
    name, source = document.name, document.source
    if _has_object_lines(document):
        document.check_lines()
        return _table(document, lambda: _objects(name, document.open()), "line")
    if not source.limited and source.size() > STREAM_FROM and document.encoding.startswith("utf-8"):
        from gptclf.data import large_json

        if parts := large_json.arrays(document):
            key = _choose(name, parts, wanted)
            return _table(document, lambda: enumerate(large_json.items(document, key), 1), key=key)
    check_size(name, source.size(), limited=True)
    value = _parse(name, document.open().read())
    arrays = dict(_arrays(value, "", 3)) or {"": _transposed(name, value)}
    parts = {key: Part([list(rows[0])] if key else [], len(rows)) for key, rows in arrays.items()}
    key = _choose(name, parts, wanted)
    table = _table(document, lambda: enumerate(arrays[key], 1), key=key)
    return table if isinstance(value, list) else replace(table, omits=_OUTER_KEYS)


def _choose(name: str, parts: dict[str, Part], wanted: str | None) -> str:
    """A run's one --sheet may be meant for another of its files."""
    return choose_part(name, parts, wanted if len(parts) > 1 else None)


def _has_object_lines(document: Document) -> bool:
    if document.source.suffix in (".jsonl", ".ndjson"):
        return not re.match(r"\s*\[\s*\{", document.head)
    return bool(re.match(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", document.open().read(2**20)))


def _parse(name: str, text: str, line: int | None = None) -> Any:
    try:
        return from_json(text)
    except ValueError:
        pass  # Python's slower parser takes half of a surrogate pair, and says where a fault is
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise InputError(f"{name}, line {line}: not JSON, or truncated ({cause})") from None


def _arrays(value: Any, path: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """The top-level array, or each array of objects that keys lead to."""
    if isinstance(value, list) and (not path or (value and isinstance(value[0], dict))):
        yield path, value
    elif isinstance(value, dict) and depth and not isinstance(value.get("text"), str):
        for key, inner in value.items():
            yield from _arrays(inner, f"{path}.{key}" if path else key, depth - 1)


def _transposed(name: str, value: Any) -> list[Any]:
    """The rows of the other layouts that data frames save. Any other object is one row."""
    if not isinstance(value, dict):
        raise InputError(f"{name} holds one JSON value, and not an array of rows")
    inner = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]]
    if inner and all(isinstance(item, dict) for item in inner):
        if not all(key.isdecimal() for key in inner[0]):
            return inner
        index = dict.fromkeys(at for column in inner for at in column)
        return [{key: column.get(at) for key, column in value.items()} for at in index]
    if inner and all(isinstance(item, list) for item in inner):
        if len(set(map(len, inner))) > 1:
            raise InputError(f"{name}: its arrays differ in length, so they are not columns")
        return [dict(zip(value, row, strict=True)) for row in zip(*inner, strict=True)]
    return [value]


def _table(document: Document, items: Items, unit: str = "item", key: str = "") -> Table:
    keys: dict[str, Any] = {}
    kind = None
    for number, item in items():
        if item is None:
            continue
        kind = kind or type(item)
        if type(item) is not kind:
            raise InputError(f"{document.name}, {unit} {number}: not of the first item's JSON type")
        if kind is dict:
            keys |= item
    names = None if kind is list else list(keys) if kind is dict else ["text"]

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, item in items():
            if kind is dict:
                yield number, list(map((item or {}).get, keys))
            else:
                yield number, (item or []) if kind is list else [item]

    notes = document.notes + [f"rows under the key {key!r}"] * bool(key)
    omits = _OUTER_KEYS if key else None
    return Table(document.name, records, document.hash, names, unit, notes=notes, omits=omits)
