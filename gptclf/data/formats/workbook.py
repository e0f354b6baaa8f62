"""A sheet of an Excel workbook as a table, with its cells as they are shown."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import ZipFile

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetVisibleEnum,
)

from gptclf.data.formats.sheet_xml import Padded, padded, scan_sheet
from gptclf.data.source import Source, check_size
from gptclf.data.table import Part, Record, Table, choose_part
from gptclf.errors import InputError


def workbook_table(source: Source, archive: ZipFile | None, wanted: str | None) -> Table:
    if archive:
        size = sum(member.file_size for member in archive.infolist())
        check_size(source.name, size, limited=True, packed=source.size())
    try:
        book = CalamineWorkbook.from_filelike(source.open())
        names = [
            s.name for s in book.sheets_metadata if wanted or s.visible == SheetVisibleEnum.Visible
        ]
        if wanted:
            names = [choose_part(source.name, dict.fromkeys(names, Part([], 0)), wanted)]
        formats = {name: scan_sheet(source.name, archive, name) for name in names}
        loaded = (book.get_sheet_by_name(name, load_merged_cells=True) for name in names)
        sheets = {sheet.name: sheet for sheet in loaded if sheet.height}
    except (CalamineError, ParseError, KeyError) as error:
        raise InputError(
            f"{source.name} is truncated, damaged or not an Excel workbook ({error})"
        ) from None
    if not sheets:
        raise InputError(f"{source.name} is empty")
    parts = {name: Part(_top(sheet), sheet.height) for name, sheet in sheets.items()}
    name = choose_part(source.name, parts, None)
    return Table(
        source.name,
        lambda: _records(sheets[name], formats[name]),
        source.hash,
        unit="row",
        notes=[f"sheet {name!r}"] if wanted or len(sheets) > 1 else [],
        options=["sheet"],
        omits="formulas and formats",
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
    return list(islice(filter(any, (cells for _, cells in _records(sheet, {}))), 5))


def _records(sheet: CalamineSheet, formats: Mapping[int, Padded]) -> Iterator[Record]:
    # A cell merged down several rows is shown in all of them, and stored in the first.
    merged: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        merged.setdefault(top, []).append((left, bottom))
    shown: list[tuple[int, int, Any]] = []
    width = sheet.end[1] + 1 if sheet.end else 0
    for at, row in enumerate(sheet.iter_rows(empty_as_none=True, preserve_errors=True)):
        cells: list[Any] = [None] * (width - len(row)) + row if len(row) < width else row
        for column, cell in enumerate(cells):
            if type(cell) is float and cell.is_integer() and -1e16 < cell < 1e16:
                cells[column] = int(cell)
            elif type(cell) is CellError:
                cells[column] = cell.value
        for column, code in formats.get(at + 1, ()):
            if column < width and type(cells[column]) is int and cells[column] >= 0:
                cells[column] = padded(cells[column], code)
        if merged:
            shown = [entry for entry in shown if entry[1] >= at]
            shown += [(x, bottom, cells[x]) for x, bottom in merged.get(at, []) if x < width]
            for column, _, value in shown:
                cells[column] = value
        yield at + 1, cells
