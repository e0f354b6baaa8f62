"""Opens any input as a table. Its content tells its format, with the extension as a hint."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gptclf.data.decoding import Document
from gptclf.data.delimited import delimited_table
from gptclf.data.folders import folder_table
from gptclf.data.objects import json_table
from gptclf.data.source import Source, open_source
from gptclf.data.table import NoSuchPartError, Record, Table
from gptclf.errors import InputError
from gptclf.records.config import STANDARD_INPUT, Reading

_STRING = r'"(\\.|[^"\\\n])*"\s*'
_JSON_START = re.compile(
    rf'\s*(\{{\s*{_STRING}:|\[\s*(\{{\s*"|\[\s*["\d]|{_STRING},|({_STRING})?\]\s*$))'
)
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")

ReadText = Callable[[Document], Table]


@contextmanager
def open_table(
    location: str | Path,
    reading: Reading,
    *,
    labelled: bool = True,
    plain: ReadText = delimited_table,
) -> Iterator[Table]:
    """`plain` reads text of no other format. What is `labelled` must fit in memory."""
    if location != STANDARD_INPUT and (folder := Path(location).expanduser()).is_dir():
        yield folder_table(folder, reading, labelled=labelled)
    else:
        with open_source(location, limited=labelled) as source:
            try:
                table = _table(source, reading, plain)
            except NoSuchPartError:
                if not reading.is_inherited("sheet"):
                    raise
                table = _table(source, reading.model_copy(update={"sheet": None}), plain)
                table.notes.append(f"the inherited sheet {reading.sheet!r} is not there")
            yield replace(table, bytes_hash=source.hash)


def _table(source: Source, reading: Reading, plain: ReadText) -> Table:
    start = source.open().read(5)
    if not start:
        raise InputError(f"{source.name} is empty")
    if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")) or source.suffix == ".xlsx":
        from gptclf.data.workbook import workbook_table

        return workbook_table(source, reading.sheet)
    if start == b"PAR1\x15" or source.suffix == ".parquet":
        from gptclf.data.parquet import parquet_table

        return parquet_table(source)
    document = Document(source, reading.encoding, inherited=reading.is_inherited("encoding"))
    if not any(block.strip() for block in document.blocks()):
        raise InputError(f"{source.name} is empty")
    delimited = source.suffix in (".csv", ".tsv", ".tab")
    if source.suffix in (".json", ".jsonl", ".ndjson") or (
        _JSON_START.match(document.head) and not delimited and not _has_cells(document)
    ):
        return json_table(document, reading.sheet)
    document.check_lines()
    if source.suffix != ".csv" and _is_fasttext(document, reading):
        keys, notes = ["label", "text"], document.notes
        return Table(source.name, lambda: _fasttext(document), document.hash, keys, notes=notes)
    return plain(document)


def _first_line(document: Document) -> str:
    return re.split(r"[\r\n]", document.head.lstrip(), maxsplit=1)[0].rstrip()


def _has_cells(document: Document) -> bool:
    """A TSV's first cell may be JSON, such as a list of labels."""
    return bool(re.search(r"[\]}]\t", _first_line(document)))


def _is_fasttext(document: Document, reading: Reading) -> bool:
    if any(
        str(column).isdecimal() for column in [*(reading.text_column or []), reading.label_column]
    ):
        return False
    line = _first_line(document)
    labels = _FASTTEXT_LABEL.findall(line)
    return bool(labels) and not any(re.search("[,;|].", label) for label in labels)


def _fasttext(document: Document) -> Iterator[Record]:
    for number, line in enumerate(document.open(), 1):
        if not line.isspace():
            labels = _FASTTEXT_LABEL.findall(line)
            yield number, [labels or None, _FASTTEXT_LABEL.sub("", line).strip()]
