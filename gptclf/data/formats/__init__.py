"""Opens any input as a table. Its content tells its format, with the extension as a hint."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from gptclf.data.decoding import Document
from gptclf.data.formats.delimited import SUFFIXES, delimited_table
from gptclf.data.formats.folders import folder_table, is_litter
from gptclf.data.formats.json import json_table
from gptclf.data.source import Source, open_source
from gptclf.data.table import NoSuchPartError, Part, Record, Table, choose_part
from gptclf.errors import InputError
from gptclf.records.config import STANDARD_INPUT, Reading

_STRING = r'"(\\.|[^"\\\n])*"\s*'
_JSON_START = re.compile(
    rf'\s*(\{{\s*{_STRING}:|\[\s*(\{{\s*"|\[\s*["\d]|{_STRING},|({_STRING})?\]\s*$))'
)
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_BAD_ZIP = BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError

ReadText = Callable[[Document, Reading], Table]


@contextmanager
def open_table(
    location: str | Path,
    reading: Reading,
    *,
    labelled: bool = True,
    plain: ReadText = delimited_table,
) -> Iterator[Table]:
    """`plain` reads text of no other format. What is `labelled` must fit in memory."""
    with ExitStack() as stack:
        if location != STANDARD_INPUT and (folder := Path(location).expanduser()).is_dir():
            table = folder_table(folder, reading, labelled=labelled)
        else:
            source = stack.enter_context(open_source(location, limited=labelled))
            try:
                table = _table(source, reading, plain, stack)
            except NoSuchPartError:
                if not reading.is_inherited("sheet"):
                    raise
                table = _table(source, reading.model_copy(update={"sheet": None}), plain, stack)
                table.notes.append(f"the inherited sheet {reading.sheet!r} is not there")
            table = replace(table, bytes_hash=source.hash)
        # It is no error, since a run's options may be meant for another of its files.
        for key in ("encoding", "header", "quote", "sheet"):
            given = getattr(reading, key) is not None and not reading.is_inherited(key)
            used = key in table.options or (key == "header" and table.keys is None)
            if given and not used:
                table.notes.append(f"--{key} does not apply to this file")
        yield table


def _table(source: Source, reading: Reading, plain: ReadText, stack: ExitStack) -> Table:
    start = source.open().read(5)
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")) or (start and source.suffix == ".xlsx"):
        try:
            return _packed_table(source, reading, plain, stack)
        except _BAD_ZIP as error:
            raise InputError(f"{source.name} is truncated, damaged or locked ({error})") from None
    if start == b"PAR1\x15" or (start and source.suffix == ".parquet"):
        from gptclf.data.formats.parquet import parquet_table

        return parquet_table(source)
    if source.suffix in (".yml", ".yaml"):
        raise InputError(f"{source.name}: YAML is not read. Save the rows as CSV or JSONL")
    document = Document(source, reading)
    if not any(block.strip() for block in document.blocks()):
        raise InputError(f"{source.name} is empty")
    first_line = re.split(r"[\r\n]", document.head.lstrip(), maxsplit=1)[0].rstrip()
    # A TSV's first cell may be JSON, such as a list of labels.
    has_cells = source.suffix in SUFFIXES or re.search(r"[\]}]\t", first_line)
    if source.suffix in (".json", ".jsonl", ".ndjson") or (
        _JSON_START.match(document.head) and not has_cells
    ):
        return json_table(document, reading.sheet)
    document.check_lines()
    if source.suffix != ".csv" and _is_fasttext(first_line, reading):
        return _fasttext_table(document)
    return plain(document, reading)


def _packed_table(source: Source, reading: Reading, plain: ReadText, stack: ExitStack) -> Table:
    """Read a workbook, or one of the files in any other zip."""
    archive = ZipFile(source.open()) if source.open().read(2) == b"PK" else None
    names = archive.namelist() if archive else []
    if not archive or any(name.startswith("xl/") or name == "mimetype" for name in names):
        from gptclf.data.formats.workbook import workbook_table

        return workbook_table(source, archive, reading.sheet)
    files = [name for name in names if all(x and not is_litter(x) for x in name.split("/"))]
    if not files or source.is_unzipped or "[Content_Types].xml" in files:
        raise InputError(f"{source.name} is not an Excel workbook, or a zip of tables. Unzip it")
    wanted = reading.sheet if files[1:] else None
    name = choose_part(source.name, dict.fromkeys(files, Part([], 0)), wanted)
    inner = reading.model_copy(update={"sheet": None}) if wanted else reading
    table = _table(source.unzipped(archive, name, stack), inner, plain, stack)
    table.notes.insert(0, f"its file {name!r}")
    return replace(table, options=[*table.options, "sheet"]) if wanted else table


def _is_fasttext(line: str, reading: Reading) -> bool:
    if any(map(str.isdecimal, [*(reading.text_column or []), *reading.label_columns])):
        return False
    labels = _FASTTEXT_LABEL.findall(line)
    return bool(labels) and not any(re.search("[,;|].", label) for label in labels)


def _fasttext_table(document: Document) -> Table:
    def records() -> Iterator[Record]:
        for number, line in enumerate(document.open(), 1):
            if not line.isspace():
                labels = _FASTTEXT_LABEL.findall(line)
                yield number, [labels or None, _FASTTEXT_LABEL.sub("", line).strip()]

    table = Table(document.name, records, document.hash, ["label", "text"], notes=document.notes)
    return replace(table, options=["encoding"], most_rows=document.lines)
