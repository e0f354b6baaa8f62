"""What calamine does not tell of an xlsx sheet: how far it reaches, and its zero-padded numbers."""

import re
from collections import defaultdict
from xml.etree.ElementTree import fromstring
from zipfile import ZipFile, ZipInfo

from gptclf.errors import InputError

# calamine takes 32 bytes for each cell up to the last value, even for an empty one.
HARMLESS_CELLS, MAX_CELLS_PER_VALUE = 4_000_000, 50
TRUSTED_FROM = 2**20  # packed bytes. A scan would add a fifth to the time that such a sheet takes
_COLUMN = re.compile(rb' r="([A-Z]{1,3}+)[^>/]{0,99}+><(?!/)')  # of a cell with a value
_LAST_ROW = re.compile(rb'(?s:.*) r="[A-Z]{1,3}(\d{1,9})"[^>/]{0,99}><(?!/)')
_STYLED = re.compile(
    rb'<(?:\w+:)?c(?=[^>]{0,99} s="(\d{1,9})")[^>]{0,99} r="([A-Z]{1,3})(\d{1,9})"'
)
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|([-() 0])|\[[^\]]*\]')

Padded = list[tuple[int, str]]  # a row's cells that have such a format, as column and format


def scan_sheet(source: str, archive: ZipFile | None, name: str) -> dict[int, Padded]:
    """Refuse a sheet that is nearly all gaps, and return the padded cells by their row's number."""
    if not archive or "xl/workbook.xml" not in archive.namelist():
        return {}
    codes, found = _padding_styles(archive), defaultdict(list)
    letters: set[bytes] = set()
    values = height = 0
    member = archive.getinfo(_path(archive, name))
    if not codes and member.compress_size > TRUSTED_FROM and _is_dense(archive, member):
        return {}
    with archive.open(member) as file:
        rest = b""
        while block := file.read(2**20):
            block, _, rest = (rest + block).rpartition(b"c>")
            letters.update(columns := _COLUMN.findall(block))
            values += len(columns)
            if lowest := _LAST_ROW.match(block):
                height = max(height, int(lowest[1]))
            for style, column, row in _STYLED.findall(block) if codes else ():
                if code := codes.get(int(style)):
                    found[int(row)].append((_position(column), code))
    last = max(letters, key=_position, default=b"A")
    if (_position(last) + 1) * height > max(HARMLESS_CELLS, values * MAX_CELLS_PER_VALUE):
        raise InputError(
            f"{source}: sheet {name!r} is over the limit of empty cells. Its {values:,} values "
            f"reach to column {last.decode()} and row {height:,}: delete those that lie far off"
        )
    return found


def padded(number: int, code: str) -> str:
    """Show a number in a format of zeros and fixed characters, such as 00000 or 000-0000."""
    tokens = _TOKEN.findall(code)
    places = sum(bare == "0" for _, _, bare in tokens)
    digits = str(number).zfill(places)
    extra = len(digits) - places + 1  # a number that is too long spills at the first place
    groups = iter([digits[:extra], *digits[extra:]])
    return "".join(next(groups) if token[2] == "0" else "".join(token) for token in tokens)


def _is_dense(archive: ZipFile, member: ZipInfo) -> bool:
    """Return whether the extent that the sheet declares is in proportion to its size."""
    with archive.open(member) as file:
        end = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', file.read(4096))
    return end is not None and (_position(end[1]) + 1) * int(end[2]) < member.file_size / 8


def _padding_styles(archive: ZipFile) -> dict[int, str]:
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = fromstring(archive.read("xl/styles.xml"))
    codes = {
        one.get("numFmtId"): code
        for one in styles.iterfind("{*}numFmts/{*}numFmt")
        if "00" in (code := one.get("formatCode", "").removesuffix(";@"))
        and not _TOKEN.sub("", code)
        and any(bare == "0" for _, _, bare in _TOKEN.findall(code))
    }
    used = (one.get("numFmtId") for one in styles.iterfind("{*}cellXfs/{*}xf"))
    return {at: codes[key] for at, key in enumerate(used) if key in codes}


def _path(archive: ZipFile, name: str) -> str:
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[name]
    link = "".join(value for key, value in attributes.items() if key.endswith("}id"))
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {one.get("Id"): one.attrib["Target"] for one in links}[link]
    return "xl/" + target.removeprefix("/").removeprefix("xl/")


def _position(letters: bytes) -> int:
    return sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters))) - 1
