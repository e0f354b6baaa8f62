"""The arrays of a JSON file that is too large to load, an item at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import ijson

from gptclf.data.decoding import Document
from gptclf.data.table import Part
from gptclf.errors import InputError, first_line


def arrays(document: Document) -> dict[str, Part]:
    """The top-level array, or each array of objects that keys lead to."""
    if document.head.lstrip().startswith("["):
        return {"": Part([], 0)}
    sizes: Counter[str] = Counter()
    keys = defaultdict(list)
    for prefix, event, value in _parsed(document, ijson.parse):
        if event == "start_map" and prefix.endswith(".item") and ".item." not in prefix:
            sizes[prefix] += 1
        elif event == "map_key" and sizes.get(prefix) == 1:
            keys[prefix].append(value)
    return {path.removesuffix(".item"): Part([keys[path]], size) for path, size in sizes.items()}


def items(document: Document, key: str) -> Iterator[Any]:
    return _parsed(document, ijson.items, f"{key}.item" if key else "item")


def _parsed(document: Document, parse: Any, *arguments: str) -> Iterator[Any]:
    file = document.source.open()
    file.seek(3 * (document.encoding == "utf-8-sig"))
    try:
        yield from parse(file, *arguments, use_float=True)
    except (ijson.JSONError, UnicodeError) as error:
        cause = first_line(error)
        raise InputError(f"{document.name}: not JSON, or truncated ({cause})") from None
