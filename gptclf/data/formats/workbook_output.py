"""Rows as an Excel workbook. A text is stored as a string, which is never calculated."""

import datetime
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from tempfile import TemporaryDirectory
from typing import IO, Any

import xlsxwriter

from gptclf.data.outputs import Output, Write, as_text, utf8
from gptclf.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CELL = 1_048_575, 16_384, 32_767  # Excel's, below a header
_INSTEAD = "Write .csv, .jsonl or .parquet instead"


@contextmanager
def workbook(file: IO[bytes], output: Output) -> Iterator[Write]:
    if output.count > MAX_ROWS or len(output.names) > MAX_COLUMNS:
        raise InputError(f"xlsx holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} cells. {_INSTEAD}")
    for row, cells in enumerate(output.own_cells(), 1):  # now, and not after hours of scoring
        for cell in cells:
            _checked(as_text(cell), row)
    with TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(
            file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        )
        sheet, rows = book.add_worksheet(), count()
        dates = {
            datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
            datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }

        def write(cells: Sequence[Any]) -> None:
            row = next(rows)
            for column, cell in enumerate(output.flat(cells)):
                kind = type(cell)
                if kind is bool:
                    sheet.write_boolean(row, column, cell)
                elif (kind is int and abs(cell) < 10**15) or (
                    kind is float and math.isfinite(cell)
                ):
                    sheet.write_number(row, column, cell)
                elif kind in dates and cell.year > 1900 and not getattr(cell, "tzinfo", None):
                    sheet.write_datetime(row, column, cell, dates[kind])
                elif text := _checked(as_text(cell), row):
                    if text.startswith("<r>") and text.endswith("</r>"):
                        # The library would put such a string into the sheet as raw XML.
                        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
                    else:
                        sheet.write_string(row, column, text)

        try:
            write(output.names)
            yield write
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
        finally:
            with suppress(OSError):
                sheet.row_data_fh.close()


def _checked(text: str, row: int) -> str:
    if not text.isascii():
        text = utf8(text).decode()
    if len(text) > MAX_CELL // 2 and len(text.encode("utf-16-le")) > 2 * MAX_CELL:
        raise InputError(f"row {row}: a cell of xlsx holds {MAX_CELL:,} characters. {_INSTEAD}")
    return text
