"""Reads and writes Parquet with pyarrow, a batch at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from gptclf.data.cells import as_text, utf8
from gptclf.data.source import BLOCK, Source
from gptclf.data.table import Output, Record, Table, Write
from gptclf.errors import InputError, first_line

BATCH_ROWS = 8192
_ADDED = {str: "string", float: "float64", int: "int64", bool: "bool", list: pa.list_(pa.string())}
_MISFIT = pa.ArrowException, OverflowError, UnicodeError


def parquet_table(source: Source) -> Table:
    def records() -> Iterator[Record]:
        done = size = 0
        with _opened(source) as file:
            for batch in _batches(file):
                size += batch.nbytes  # the metadata counts a repeated value only once
                source.check_size(size)
                rows = zip(*(column.to_pylist() for column in batch.columns), strict=True)
                yield from enumerate(map(list, rows), done + 1)
                done += len(batch)

    with _opened(source) as file:
        about = file.metadata
        size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
        source.check_size(max(size, about.num_rows * about.num_columns), source.size)
        source.check_rows(about.num_rows)
        first = next(_batches(file), None) or pa.RecordBatch.from_pylist([], file.schema_arrow)
        described = json.loads((first.schema.metadata or {}).get(b"huggingface", "{}"))
        features = dict(described.get("info", {}).get("features") or {})
        names = first.schema.names
    return Table(
        source.name, records, source.hash, names, "row", features=features, first_batch=first
    )


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    try:
        # Buffered, or a whole row group is held at once.
        with pq.ParquetFile(source.path, buffer_size=BLOCK, pre_buffer=False) as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = first_line(error)
        raise InputError(f"{source.name} is truncated, damaged or not Parquet ({cause})") from None


def _batches(file: Any) -> Iterator[Any]:
    """If pandas' index is evenly spaced, only the metadata holds it. It gets a column here."""
    schema, count = file.schema_arrow, file.metadata.num_rows
    batches, about = file.iter_batches(1024, use_threads=False), schema.pandas_metadata or {}
    match about.get("index_columns"):
        case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
            ids, key = range(start, stop, step), str(name or "index")
            if len(ids) == count and (name or ids != range(count)) and key not in schema.names:
                types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                about["columns"].append({"name": name, "field_name": key, **types})
                saved = schema.metadata | {b"pandas": json.dumps(about | {"index_columns": [key]})}
                for batch in batches:
                    column, ids = pa.array(ids[: len(batch)]), ids[len(batch) :]
                    yield batch.append_column(key, column).replace_schema_metadata(saved)
    yield from batches


@contextmanager
def parquet_writer(file: IO[bytes], output: Output) -> Iterator[Write]:
    first: Any = output.table.first_batch if output.table else None
    own = _inferred_types(output) if first is None else first.schema.types
    types = [*own, *(_ADDED[kind] for kind in output.added.values())]
    # The metadata holds pandas' index and nullable types, and the names of classes.
    metadata = None if first is None else first.schema.metadata
    schema = pa.schema(zip(output.keys, types, strict=True), metadata)
    categories = {
        at: first.column(at).dictionary.to_pylist()
        for at, kind in enumerate(own)
        if pa.types.is_dictionary(kind)
    }
    rows: list[Sequence[Any]] = []

    def flush() -> None:
        columns = enumerate(zip(*rows, strict=True))
        arrays = [_array(cells, schema.types[at], categories.get(at, [])) for at, cells in columns]
        writer.write_batch(pa.record_batch(arrays, schema=schema))
        rows.clear()

    def write(cells: Sequence[Any]) -> None:
        rows.append(cells)
        if len(rows) == BATCH_ROWS:
            flush()

    with pq.ParquetWriter(file, schema) as writer:
        yield write
        if rows:
            flush()


def _array(cells: Sequence[Any], kind: Any, categories: list[Any]) -> Any:
    try:  # the categories go first, and so keep their order
        return pa.array([*categories, *cells], kind)[len(categories) :]
    except _MISFIT:
        if kind != pa.string():
            raise
        return pa.array([None if cell is None else utf8(as_text(cell)) for cell in cells], kind)


def _inferred_types(output: Output) -> list[Any]:
    """A column whose cells have no one type in common is written as text."""
    types = [pa.null()] * len(output.own)
    # Twice, as an early cell may not fit the type to which a later one widened its column.
    for _ in range(2):
        for rows in batched(output.own_cells(), BATCH_ROWS, strict=False):
            types = list(map(_widened, types, zip(*rows, strict=True), strict=True))
            if all(kind == pa.string() for kind in types):
                return types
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
