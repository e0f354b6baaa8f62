"""Rows as Parquet, whose column types must be known before the first row is written."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from gptclf.data.outputs import Output, Write, as_text, utf8

BATCH_ROWS = 8192
_ADDED = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
_ADDED[list] = pa.list_(pa.string())
_MISFIT = (pa.ArrowException, OverflowError, UnicodeError)


@contextmanager
def parquet(file: IO[bytes], output: Output) -> Iterator[Write]:
    given, categories = output.types or (None, {})
    own = _types(output) if given is None else given.types
    types = [*own, *(_ADDED[kind] for kind in output.added)]
    # The metadata holds pandas' index and nullable types, and the names of classes.
    metadata = None if given is None else given.metadata
    schema = pa.schema(zip(output.keys, types, strict=True), metadata)
    rows: list[Sequence[Any]] = []

    def flush() -> None:
        if rows:
            columns = zip(zip(*rows, strict=True), types, strict=True)
            arrays = [_array(*column, categories.get(at)) for at, column in enumerate(columns)]
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            rows.clear()

    def write(cells: Sequence[Any]) -> None:
        rows.append(cells)
        if len(rows) >= BATCH_ROWS:
            flush()

    with pq.ParquetWriter(file, schema) as writer:
        yield write
        flush()


def _array(cells: Sequence[Any], kind: Any, categories: Iterable[Any] | None) -> Any:
    if categories:  # they go first, and so keep their order
        return pa.array([*(known := list(categories)), *cells], kind)[len(known) :]
    try:
        return pa.array(cells, kind)
    except _MISFIT:
        if kind != pa.string():
            raise
        return pa.array([None if cell is None else utf8(as_text(cell)) for cell in cells], kind)


def _types(output: Output) -> list[Any]:
    """A column whose cells have no one type in common is written as text."""
    types = [pa.null()] * (len(output.names) - len(output.added))
    # Twice, as an early cell may not fit the type to which a later one widened its column.
    for _ in range(2):
        rows = iter(output.own_cells())
        while any(t != pa.string() for t in types) and (batch := list(islice(rows, BATCH_ROWS))):
            columns = zip(types, zip(*batch, strict=True), strict=True)
            types = [_widened(kind, cells) for kind, cells in columns]
    # Parquet has no way to store an object with no keys.
    return [pa.string() if t == pa.null() or "struct<>" in str(t) else t for t in types]


def _widened(kind: Any, cells: Sequence[Any]) -> Any:
    kinds = set(map(type, cells)) - {type(None)}
    if kind == pa.string() or (len(kinds) > 1 and kinds != {int, float}):
        return pa.string()  # pyarrow would make a number of a boolean, or a day of a time
    try:
        schemas = [pa.schema([("cell", one)]) for one in (kind, pa.array(cells).type)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        return pa.array(cells, kind).type
    except _MISFIT:
        return pa.string()
