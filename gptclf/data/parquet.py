"""A Parquet file as a table."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from gptclf.data.source import BLOCK, Source, check_size
from gptclf.data.table import Record, Table
from gptclf.errors import InputError, first_line


def parquet_table(source: Source) -> Table:
    def opened() -> pq.ParquetFile:
        # Buffered, or a whole row group is held at once.
        return pq.ParquetFile(source.open(), buffer_size=BLOCK, pre_buffer=False)

    def records() -> Iterator[Record]:
        number = size = 0
        with _reading(source):
            for batch in opened().iter_batches(1024, use_threads=False):
                size += batch.nbytes  # the metadata counts a repeated value only once
                check_size(source.name, size, source.limited)
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield number, list(cells)

    with _reading(source):
        file = opened()
        schema, about = file.schema_arrow, file.metadata
    size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
    size = max(size, about.num_rows * about.num_columns)
    check_size(source.name, size, source.limited, packed=source.size())
    return Table(source.name, records, source.hash, schema.names, "row", schema=schema)


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        cause = first_line(error)
        raise InputError(f"{source.name} is truncated, damaged or not Parquet ({cause})") from None
