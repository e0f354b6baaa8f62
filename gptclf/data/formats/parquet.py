"""A Parquet file as a table."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gptclf.data.source import BLOCK, Source, check_rows, check_size
from gptclf.data.table import ParquetTypes, Record, Table
from gptclf.errors import InputError, first_line


def parquet_table(source: Source) -> Table:
    def opened() -> pq.ParquetFile:
        # Buffered, or a whole row group is held at once.
        return pq.ParquetFile(source.open(), buffer_size=BLOCK, pre_buffer=False)

    def records() -> Iterator[Record]:
        done = size = 0
        with _reading(source):
            for batch in opened().iter_batches(1024, use_threads=False):
                size += batch.nbytes  # the metadata counts a repeated value only once
                check_size(source.name, size, source.limited)
                columns = [column.to_pylist() for column in batch.columns]
                for at, known in categories.items():
                    known.update(dict.fromkeys(batch.column(at).dictionary.to_pylist()))
                columns += [index[done : done + len(batch)]] if index else []
                yield from enumerate(map(list, zip(*columns, strict=True)), done + 1)
                done += len(batch)

    with _reading(source):
        file = opened()
        about = file.metadata
        schema, index = _with_index(file.schema_arrow, about.num_rows)
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = dict(described.get("info", {}).get("features") or {})
    categories: dict[int, dict[Any, None]] = {
        at: {} for at, kind in enumerate(schema.types) if pa.types.is_dictionary(kind)
    }
    size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
    size = max(size, about.num_rows * about.num_columns)
    check_size(source.name, size, source.limited, packed=source.size())
    if source.limited:
        check_rows(source.name, about.num_rows)
    types = ParquetTypes(schema, categories)
    return Table(
        source.name, records, source.hash, schema.names, "row", types=types, features=features
    )


def _with_index(schema: Any, rows: int) -> tuple[Any, range | None]:
    """Give pandas' index a column. Only the metadata holds ids that are evenly spaced."""
    about = schema.pandas_metadata or {}
    match about.get("index_columns"):
        case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
            index, key = range(start, stop, step), str(name or "index")
            if len(index) == rows and (name or index != range(rows)) and key not in schema.names:
                types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                about["columns"].append({"name": name, "field_name": key, **types})
                saved = {b"pandas": json.dumps(about | {"index_columns": [key]})}
                wider = schema.append(pa.field(key, pa.int64()))
                return wider.with_metadata(schema.metadata | saved), index
    return schema, None


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = first_line(error)
        raise InputError(f"{source.name} is truncated, damaged or not Parquet ({cause})") from None
