"""JSON and JSONL as tables."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from gptclf.data.decoding import Document
from gptclf.data.source import check_size
from gptclf.data.table import Table, choose_part
from gptclf.errors import InputError

STREAM_FROM = 2**22  # bytes. Only Python's parser takes the NaN that Python writes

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


def json_table(document: Document, part: str | None) -> Table:
    name, head, source = document.name, document.head.lstrip(), document.source
    if _has_object_lines(document):
        document.check_lines()
        return _table(document, lambda: _objects(name, document.open()), "line", [])
    streams = head[0] == "[" and document.encoding.startswith("utf-8")
    if streams and not source.limited and source.size() > STREAM_FROM:
        return _table(document, lambda: enumerate(_streamed(document), 1), "item", [])
    check_size(name, source.size(), limited=True)
    value = _parse(name, document.open().read())
    notes = []
    if not (arrays := dict(_arrays(value, "", 3))):
        arrays = {"": _transposed(name, value)}
    key = next(iter(arrays))
    if len(arrays) > 1:
        key = choose_part(name, {key: list(rows[0]) for key, rows in arrays.items()}, part)
    if key:
        notes.append(f"rows under the key {key!r}")
    return _table(document, lambda: enumerate(arrays[key], 1), "item", notes)


def _has_object_lines(document: Document) -> bool:
    if document.source.suffix in (".jsonl", ".ndjson"):
        return not re.match(r"\s*\[\s*\{", document.head)
    if not document.head.lstrip().startswith("{"):
        return False
    lines = [line.strip() for line in islice(filter(str.strip, document.open()), 2)]
    return len(lines) == 2 and lines[0].endswith("}") and lines[1].startswith("{")


def _parse(name: str, text: str, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise InputError(f"{name}, line {line}: not JSON, or truncated ({cause})") from None


def _streamed(document: Document) -> Iterator[Any]:
    import ijson

    file = document.source.open()
    file.seek(3 * (document.encoding == "utf-8-sig"))
    try:
        yield from ijson.items(file, "item", use_float=True)
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{document.name}: not JSON, or truncated ({cause})") from None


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


def _table(document: Document, items: Items, unit: str, notes: list[str]) -> Table:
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

    return Table(document.name, records, document.hash, names, unit, notes=document.notes + notes)
