"""Reads Excel workbooks with calamine, as they are shown, and writes them with XlsxWriter."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice
from tempfile import TemporaryDirectory
from typing import IO, Any
from xml.etree.ElementTree import ParseError, fromstring
from zipfile import ZipFile

import python_calamine as calamine

from gptclf.data.cells import as_text, utf8
from gptclf.data.source import BAD_ARCHIVE, Source
from gptclf.data.table import Output, Record, Table, Write, choose_part
from gptclf.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CELL = 1_048_575, 16_384, 32_767  # Excel's, below a header
# calamine takes 32 bytes for each cell up to the last value, even for an empty one.
HARMLESS_CELLS, MAX_CELLS_PER_VALUE = 10_000_000, 5
_INSTEAD = "Write .csv, .jsonl or .parquet instead"
_COLUMN = re.compile(rb'r="([A-Z]{1,3}+)[^>/]{0,99}+>\s*+<(?!/)')  # of a cell with a value
_LAST_ROW = re.compile(rb'(?s:.*)r="[A-Z]{1,3}(\d{1,9})"[^>/]{0,99}>\s*<(?!/)')
_STYLED = re.compile(rb'c(?= [^>]{0,99}\bs="(\d{1,9})")[^>]{0,99} r="([A-Z]{1,3})(\d{1,9})"')
_FORMAT_TOKEN = re.compile(r'"([^"]*)"|\\(.)|([-() 0])|\[[^\]]*\]')


@dataclass
class _Scan:
    """What a sheet's XML tells and calamine does not, or only by reading it twice."""

    merges: bool = False  # whether it has any merged cells
    padded: dict[int, list[tuple[int, str]]] = field(default_factory=dict)  # formats, by row


def workbook_table(source: Source, wanted: str | None) -> Table:
    try:
        replace(source, in_memory=True).check_size(sum(_members(source).values()), source.size)
        book = _opened(source)
        visible = calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        if wanted:
            names = [choose_part(source.name, dict.fromkeys(book.sheet_names, ([], 0)), wanted)]
        scans = {name: _scan(source, name) for name in names}
        loaded = (book.get_sheet_by_name(n, load_merged_cells=scans[n].merges) for n in names)
        sheets = {sheet.name: sheet for sheet in loaded if sheet.height}
    except (calamine.CalamineError, ParseError, KeyError, OSError, *BAD_ARCHIVE) as error:
        raise InputError(
            f"{source.name} is truncated, damaged or not an Excel workbook ({error})"
        ) from None
    if not sheets:
        raise InputError(f"{source.name} is empty")
    parts = {
        name: ([*islice(filter(any, sheet.iter_rows()), 5)], sheet.height)
        for name, sheet in sheets.items()
    }
    name = choose_part(source.name, parts, None)
    return Table(
        source.name,
        lambda: _records(sheets[name], scans[name]),
        source.hash,
        unit="row",
        notes=[f"sheet {name!r}"] if wanted or len(sheets) > 1 else [],
        options={"sheet"},
        omits="formulas and formats",
    )


def count_sheets(source: Source) -> int:
    """Hidden sheets count too. What is no workbook has none."""
    try:
        return len(_opened(source).sheet_names)
    except calamine.PasswordError:
        raise InputError(f"{source.name} is a workbook with a password") from None
    except calamine.CalamineError:
        return 0


def _opened(source: Source) -> calamine.CalamineWorkbook:
    with source.path.open("rb") as file:
        return calamine.CalamineWorkbook.from_filelike(file)


def _members(source: Source) -> dict[str, int]:
    """Return the unpacked size of each file in a workbook, if it is a zip."""
    if not source.starts_with(b"PK"):
        return {}
    with ZipFile(source.path) as archive:
        return {member.filename: member.file_size for member in archive.infolist()}


def _records(sheet: calamine.CalamineSheet, scan: _Scan) -> Iterator[Record]:
    # A cell merged down several rows is shown in all of them, and stored in the first.
    merges = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if scan.merges else []:
        merges[top + 1].append((left, bottom + 1))
    shown: list[tuple[int, int, Any]] = []
    width = sheet.end[1] + 1 if sheet.end else 0
    for number, row in enumerate(sheet.iter_rows(empty_as_none=True, preserve_errors=True), 1):
        cells: list[Any] = [None] * (width - len(row)) + row if len(row) < width else row
        for column, cell in enumerate(cells):
            if type(cell) is float and cell.is_integer() and abs(cell) < 1e16:
                cells[column] = int(cell)
            elif type(cell) is calamine.CellError:
                cells[column] = cell.value
        for column, code in scan.padded.get(number, ()):
            if column < width and type(cells[column]) is int and cells[column] >= 0:
                cells[column] = _formatted(cells[column], code)
        if merges:
            shown = [entry for entry in shown if entry[1] >= number]
            shown += [(at, last, cells[at]) for at, last in merges.get(number, []) if at < width]
            for column, _, value in shown:
                cells[column] = value
        yield number, cells


def _scan(source: Source, name: str) -> _Scan:
    """Also refuse a sheet that is nearly all gaps, whatever extent it declares."""
    if "xl/workbook.xml" not in (members := _members(source)):
        return _Scan(merges=not members)  # the old .xls, or .xlsb or .ods
    scan, letters, values, height = _Scan(), {b"A"}, 0, 0
    with ZipFile(source.path) as archive, archive.open(_sheet_path(archive, name)) as file:
        codes, rest = _padding_styles(archive), b""
        while block := file.read(2**20):
            block, _, rest = (rest + block).rpartition(b"row>")
            letters.update(columns := _COLUMN.findall(block))
            values += len(columns)
            if lowest := _LAST_ROW.match(block):
                height = max(height, int(lowest[1]))
            for style, column, row in _STYLED.findall(block) if codes else ():
                if code := codes.get(int(style)):
                    scan.padded.setdefault(int(row), []).append((_position(column), code))
        scan.merges = b"mergeCell" in rest
    last = max(letters, key=_position)
    if (_position(last) + 1) * height > max(HARMLESS_CELLS, values * MAX_CELLS_PER_VALUE):
        raise InputError(
            f"{source.name}: sheet {name!r} is over the limit of empty cells. Its {values:,} "
            f"values reach to column {last.decode()} and row {height:,}: delete those far off"
        )
    return scan


def _sheet_path(archive: ZipFile, name: str) -> str:
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[name]
    link = "".join(value for key, value in attributes.items() if key.endswith("}id"))
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {one.get("Id"): one.attrib["Target"] for one in links}[link]
    return "xl/" + target.removeprefix("/").removeprefix("xl/")


def _position(letters: bytes) -> int:
    return sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters))) - 1


def _padding_styles(archive: ZipFile) -> dict[int, str]:
    """Return the formats that have only zeros and fixed characters, such as 00000 or 000-0000."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles, codes = fromstring(archive.read("xl/styles.xml")), {}
    for one in styles.iterfind("{*}numFmts/{*}numFmt"):
        code = one.get("formatCode", "").removesuffix(";@")
        zeros = [token for token in _FORMAT_TOKEN.findall(code) if token[2] == "0"]
        if len(zeros) > 1 and not _FORMAT_TOKEN.sub("", code):
            codes[one.get("numFmtId")] = code
    used = (one.get("numFmtId") for one in styles.iterfind("{*}cellXfs/{*}xf"))
    return {at: codes[key] for at, key in enumerate(used) if key in codes}


def _formatted(number: int, code: str) -> str:
    tokens = _FORMAT_TOKEN.findall(code)
    places = sum(token[2] == "0" for token in tokens)
    digits = str(number).zfill(places)
    extra = len(digits) - places + 1  # a number that is too long spills at the first place
    groups = iter([digits[:extra], *digits[extra:]])
    return "".join(next(groups) if token[2] == "0" else "".join(token) for token in tokens)


@contextmanager
def workbook_writer(file: IO[bytes], output: Output) -> Iterator[Write]:
    """A text is stored as a string, which is never calculated."""
    import xlsxwriter

    if output.count > MAX_ROWS or len(output.names) > MAX_COLUMNS:
        raise InputError(f"xlsx holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} cells. {_INSTEAD}")
    for row, cells in enumerate(output.own_cells(), 1):  # now, and not after hours of scoring
        for cell in cells:
            _cell_text(cell, row)

    def write(cells: Sequence[Any]) -> None:
        row = next(rows)
        for column, cell in enumerate(output.flat(cells)):
            kind = type(cell)
            if kind in (bool, int, float) and abs(cell) < (math.inf if kind is float else 1e15):
                sheet.write(row, column, cell)
            elif kind in dates and cell.year > 1900 and not getattr(cell, "tzinfo", None):
                sheet.write_datetime(row, column, cell, dates[kind])
            elif (text := _cell_text(cell, row)).startswith("<r>") and text.endswith("</r>"):
                # `write_string` would put such a text into the sheet as raw XML.
                sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
            elif text:
                sheet.write_string(row, column, text)

    with TemporaryDirectory() as scratch:
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        book = xlsxwriter.Workbook(file, options)
        sheet, rows = book.add_worksheet(), count()
        dates = {
            datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
            datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }
        try:
            write(output.names)
            yield write
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
        finally:
            with suppress(OSError):
                sheet.row_data_fh.close()


def _cell_text(cell: object, row: int) -> str:
    if not (text := as_text(cell)).isascii():
        text = utf8(text).decode()
    if len(text) > MAX_CELL // 2 and len(text.encode("utf-16-le")) > 2 * MAX_CELL:
        raise InputError(f"row {row}: a cell of xlsx holds {MAX_CELL:,} characters. {_INSTEAD}")
    return text
