"""A sheet of an Excel workbook as a table."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetVisibleEnum,
)

from gptclf.data.source import Source, check_size
from gptclf.data.table import Part, Record, Table, choose_part
from gptclf.errors import InputError


def workbook_table(source: Source, wanted: str | None) -> Table:
    try:
        if source.open().read(2) == b"PK":
            with zipfile.ZipFile(source.open()) as archive:
                size = sum(member.file_size for member in archive.infolist())
            check_size(source.name, size, limited=True, packed=source.size())
        book = CalamineWorkbook.from_filelike(source.open())
        names = [
            s.name for s in book.sheets_metadata if wanted or s.visible == SheetVisibleEnum.Visible
        ]
        loaded = (book.get_sheet_by_name(name, load_merged_cells=True) for name in names)
        sheets = {sheet.name: sheet for sheet in loaded if sheet.height}
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise InputError(
            f"{source.name} is truncated, damaged or not an Excel workbook ({error})"
        ) from None
    if not sheets:
        raise InputError(f"{source.name} is empty")
    parts = {name: Part(_top(sheet), sheet.height) for name, sheet in sheets.items()}
    name = choose_part(source.name, parts, wanted)
    sheet, notes = sheets[name], [f"sheet {name!r} of {len(sheets)}"] * (len(sheets) > 1)
    omits = "formulas and formats"
    return Table(
        source.name, lambda: _records(sheet), source.hash, unit="row", notes=notes, omits=omits
    )


def sheet_names(source: Source) -> list[str]:
    """Return the names of all sheets, hidden ones too. What is no workbook has none."""
    try:
        return CalamineWorkbook.from_filelike(source.open()).sheet_names
    except PasswordError:
        raise InputError(f"{source.name} is a workbook with a password") from None
    except CalamineError:
        return []


def _top(sheet: CalamineSheet) -> list[list[Any]]:
    return list(islice(filter(any, (cells for _, cells in _records(sheet))), 5))


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    # A cell merged down several rows is shown in all of them, and stored in the first.
    merged: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        merged.setdefault(top, []).append((left, bottom))
    shown: list[tuple[int, int, Any]] = []
    width = sheet.end[1] + 1 if sheet.end else 0
    for at, row in enumerate(sheet.iter_rows(empty_as_none=True)):
        cells: list[Any] = [None] * (width - len(row))
        cells += [
            int(c) if type(c) is float and c.is_integer() and abs(c) < 1e16 else c for c in row
        ]
        shown = [entry for entry in shown if entry[1] >= at]
        shown += [(x, bottom, cells[x]) for x, bottom in merged.get(at, []) if x < width]
        for column, _, value in shown:
            cells[column] = value
        yield at + 1, cells
