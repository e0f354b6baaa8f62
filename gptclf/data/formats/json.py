"""JSON and JSONL as tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ijson

from gptclf.data import source as limits
from gptclf.data.decoding import Document
from gptclf.data.names import rank
from gptclf.data.objects import parse, parse_lines
from gptclf.data.table import Part, Record, Table, choose_part
from gptclf.errors import InputError

STREAM_FROM = 2**22  # bytes
_OUTER_KEYS = "outer keys"

Items = Callable[[], Iterable[tuple[int, Any]]]


def json_table(document: Document, wanted: str | None) -> Table:
    name, source = document.name, document.source
    if _has_object_lines(document):
        document.check_lines()
        if not source.limited:
            return _table(document, lambda: parse_lines(name, document.open()), "line")
        limits.check_rows(name, document.lines - 1)
        return _table(document, list(parse_lines(name, document.open())).__iter__, "line")
    if not source.limited and source.size() > STREAM_FROM and document.encoding.startswith("utf-8"):
        with suppress(ijson.JSONError, UnicodeError):  # it refuses the NaN that Python writes
            if table := _streamed(document, wanted):
                return table
    limits.check_size(name, source.size(), limited=True)
    if sum(block.count("{") + block.count("[") for block in document.blocks()) > limits.MAX_OBJECTS:
        raise InputError(f"{name} is over the limit of {limits.MAX_OBJECTS:,} objects and arrays")
    value = parse(name, document.open().read())
    if not isinstance(value, list | dict):
        raise InputError(f"{name} holds one JSON value, and not an array of rows")
    arrays = dict(_arrays(name, value, "", 3)) or {"": [value]}
    keys = {key: [[*row] for row in rows[:1] if type(row) is dict] for key, rows in arrays.items()}
    parts = {key: Part(keys[key], len(rows)) for key, rows in arrays.items()}
    table = _chosen(document, parts, wanted, lambda key: arrays[key])
    return table if isinstance(value, list) else replace(table, omits=_OUTER_KEYS)


def _has_object_lines(document: Document) -> bool:
    if document.source.suffix in (".jsonl", ".ndjson"):
        return not re.match(r"\s*\[\s*\{", document.head)
    return bool(re.match(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", document.open().read(2**20)))


def _arrays(name: str, value: Any, path: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Find each array of rows that keys lead to, or else the rows of a data frame's layout."""
    if isinstance(value, list) and (not path or (value and isinstance(value[0], dict | list))):
        yield path, value
    if not isinstance(value, dict) or not value or not depth or isinstance(value.get("text"), str):
        return
    inner = list(value.values())
    only_arrays = all(isinstance(item, list) for item in inner)
    aligned = only_arrays and len({*map(len, inner)}) == 1
    if isinstance(names := value.get("columns"), list) and isinstance(value.get("data"), list):
        if not all(isinstance(row, list) and len(row) == len(names) for row in value["data"]):
            raise InputError(f"{name}: a row of its data does not fit its columns")
        rows = [dict(zip(map(str, names), row, strict=True)) for row in value["data"]]
        yield path, _with_ids(rows, value.get("index") or [], "index")
    elif any(map(_is_column, inner)) and aligned and _hold_cells([value]):
        yield path, [dict(zip(value, row, strict=True)) for row in zip(*inner, strict=True)]
    elif all(isinstance(x, dict) for x in inner) and (rows := _keyed_rows(value)):
        yield path, rows
    else:
        found = [
            array
            for key, item in value.items()
            for array in _arrays(name, item, f"{path}.{key}" if path else key, depth - 1)
        ]
        if only_arrays and not (found or path):
            raise InputError(f"{name}: its arrays differ in length, so they are not columns")
        yield from found


def _are_texts(cells: Iterable[Any]) -> bool:
    return any(isinstance(cell, str) for cell in cells)


def _names_text(keys: Iterable[str]) -> bool:
    return any(rank(key, "text") is not None for key in keys)


def _hold_cells(objects: list[dict[str, Any]]) -> bool:
    """An array of objects within them is a table, unless each has a text beside it."""
    arrays = (cell for one in objects for cell in one.values() if isinstance(cell, list))
    texts = (
        [key for key, x in one.items() if isinstance(x, str) or _is_column(x)] for one in objects
    )
    return not any(isinstance(x, dict) for array in arrays for x in array[:1]) or all(
        map(_names_text, texts)
    )


def _is_column(cell: Any) -> bool:
    return isinstance(cell, list) and _are_texts(cell)


def _keyed_rows(value: dict[str, dict[str, Any]]) -> list[Any]:
    """Read rows under their ids, or columns whose cells are under those, as pandas saves them."""
    inner = list(value.values())
    aligned = all(item.keys() == inner[0].keys() for item in inner)
    by_column = aligned and _names_text(value) and not _names_text(inner[0])
    if not any(_are_texts(item.values()) for item in inner):
        return []
    if by_column or all(map(str.isdecimal, inner[0])):
        ids = list(dict.fromkeys(at for column in inner for at in column))
        rows = [{key: column.get(at) for key, column in value.items()} for at in ids]
        return _with_ids(rows, ids, "index")
    return _with_ids(inner, list(value), "id") if _hold_cells(inner) else []


def _with_ids(rows: list[dict[str, Any]], ids: list[Any], key: str) -> list[Any]:
    """The ids come last, so that the other columns keep their positions."""
    taken = {name for row in rows for name in row}
    while key in taken:
        key = f"row_{key}"
    for row, one in zip(rows, ids, strict=False):
        row[key] = one
    return rows


def _streamed(document: Document, wanted: str | None) -> Table | None:
    """Read the top-level array, or an array of objects that keys lead to, an item at a time."""

    def parsed(parser: Any, *prefix: str) -> Any:
        file = document.source.open()
        file.seek(3 if file.read(3) == "\ufeff".encode() else 0)
        return parser(file, *prefix, use_float=True)

    def items(key: str) -> Any:
        return parsed(ijson.items, f"{key}.item" if key else "item")

    if document.head.lstrip().startswith("["):
        return _chosen(document, {"": Part([], 0)}, wanted, items)
    sizes: Counter[str] = Counter()
    keys = defaultdict(list)
    for prefix, event, value in parsed(ijson.parse):
        if event == "start_map" and prefix.endswith(".item") and ".item." not in prefix:
            sizes[prefix] += 1
        elif event == "map_key" and sizes.get(prefix) == 1:
            keys[prefix].append(value)
        elif event == "string" and prefix.partition(".")[2] == "text":
            return None  # a row under its id, whose arrays are its own cells
    parts = {path.removesuffix(".item"): Part([keys[path]], size) for path, size in sizes.items()}
    return _chosen(document, parts, wanted, items) if parts else None


def _chosen(
    document: Document, parts: dict[str, Part], wanted: str | None, items: Callable[[str], Any]
) -> Table:
    key = choose_part(document.name, parts, wanted if len(parts) > 1 else None)
    table = _table(document, lambda: enumerate(items(key), 1), "item")
    if not key:
        return table
    table.notes.append(f"rows under the key {key!r}")
    chose = len(parts) > 1 or wanted == key
    return replace(
        table, omits=_OUTER_KEYS, options=["encoding", "sheet"] if chose else ["encoding"]
    )


def _table(document: Document, items: Items, unit: str) -> Table:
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

    def records() -> Iterator[Record]:
        if kind is dict:
            return ((number, [*map((item or {}).get, keys)]) for number, item in items())
        return ((number, (item or []) if kind is list else [item]) for number, item in items())

    names = None if kind is list else list(keys) if kind is dict else ["text"]
    table = Table(document.name, records, document.hash, names, unit, notes=list(document.notes))
    return replace(table, options=["encoding"])
