"""Opens any input as a table. Its content tells its format, with the extension as a hint."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gptclf.data.formats.delimited import SUFFIXES, delimited_table
from gptclf.data.formats.json import json_table
from gptclf.data.header import below_header
from gptclf.data.source import LITTER, Source, TextFile, open_source
from gptclf.data.table import NoSuchPartError, Record, Table
from gptclf.errors import InputError
from gptclf.records import hash_json
from gptclf.records.config import STANDARD_INPUT, Reading

_STRING = r'"(\\.|[^"\\\n])*"\s*'
_JSON_START = re.compile(
    rf'\s*(\{{\s*{_STRING}:|\[\s*(\{{\s*"|\[\s*["\d]|{_STRING},|({_STRING})?\]\s*$))'
)
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


@contextmanager
def open_table(
    location: str | Path, reading: Reading, likely: Sequence[str] = (), *, labelled: bool = True
) -> Iterator[Table]:
    """What is `labelled` must fit in memory. What is not may be bare lines, with no columns."""
    with ExitStack() as stack:
        if location != STANDARD_INPUT and (folder := Path(location).expanduser()).is_dir():
            table = _folder_table(Source(str(folder), "", folder, labelled), reading)
        else:
            source = stack.enter_context(open_source(location, in_memory=labelled))
            try:
                table = _table(source, reading, likely)
            except NoSuchPartError:
                if not reading.is_inherited("sheet"):
                    raise
                table = _table(source, reading.model_copy(update={"sheet": None}), likely)
                table.notes.append(f"the inherited sheet {reading.sheet!r} is not there")
            table.source = source
        if not table.names:
            table = below_header(table, reading, likely)
            table.options.add("header")
        # It is no error, since a run's options may be meant for another of its files.
        for key in ("encoding", "header", "quote", "sheet"):
            given = getattr(reading, key) is not None and not reading.is_inherited(key)
            if given and key not in table.options:
                table.notes.append(f"--{key} does not apply to this file")
        yield table


def _table(source: Source, reading: Reading, likely: Sequence[str]) -> Table:
    if not source.size:
        raise InputError(f"{source.name} is empty")
    if source.suffix == ".xlsx" or source.starts_with(b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        from gptclf.data.formats.workbook import workbook_table

        return workbook_table(source, reading.sheet)
    if source.suffix == ".parquet" or source.starts_with(b"PAR1\x15"):
        from gptclf.data.formats.parquet import parquet_table

        return parquet_table(source)
    if source.suffix in (".yml", ".yaml"):
        raise InputError(f"{source.name}: YAML is not read. Save the rows as CSV or JSONL")
    return _text_table(TextFile(source, reading), reading, likely)


def _text_table(file: TextFile, reading: Reading, likely: Sequence[str]) -> Table:
    if all(map(str.isspace, file.blocks())):
        raise InputError(f"{file.name} is empty")
    suffix, first_line = file.source.suffix, re.split(r"[\r\n]", file.head.strip(), maxsplit=1)[0]
    # A TSV's first cell may be JSON, such as a list of labels.
    has_cells = suffix in SUFFIXES or re.search(r"[\]}]\t.", first_line)
    if suffix in (".json", ".jsonl", ".ndjson") or (_JSON_START.match(file.head) and not has_cells):
        return json_table(file, reading.sheet)
    labels = _FASTTEXT_LABEL.findall(first_line)
    by_position = any(map(str.isdecimal, [*(reading.text_column or []), *reading.label_columns]))
    if labels and not (by_position or suffix == ".csv" or re.search("[,;|][^ ]", " ".join(labels))):
        return _fasttext_table(file)
    return delimited_table(file, reading, likely)


def _fasttext_table(file: TextFile) -> Table:
    def records() -> Iterator[Record]:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                labels = _FASTTEXT_LABEL.findall(line)
                yield number, [labels or None, _FASTTEXT_LABEL.sub("", line).strip()]

    file.source.check_rows(file.lines)
    return Table.of_text(file, records, ["label", "text"])


def _folder_table(folder: Source, reading: Reading) -> Table:
    """Each file is a text, and its label is the subfolder that holds it."""
    root = folder.path
    try:
        loose = [entry for entry in _entries(root) if not entry.is_dir()]
        classed = [file for entry in _entries(root) if entry.is_dir() for file in _entries(entry)]
        paths = classed or loose
        folder.check_size(sum(path.stat().st_size for path in paths))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if folder.in_memory and not classed:
        raise InputError(f"{root} has no folder of documents for each class. Give a file")
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder within a class. Did you mean {path.parent}?")
        if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx"):
            raise InputError(f"{path} is a table, and not one document. Give the file itself")
    keys = ["file", "text", "label"] if classed else ["file", "text"]
    notes = [f"left out {len(loose):,} files in no class's folder"] if loose and classed else []

    def records() -> Iterator[Record]:
        for number, path in enumerate(paths, 1):
            with open_source(path) as source:
                text = (file := TextFile(source, reading)).read()
            notes.extend({f"some files {note}" for note in file.notes}.difference(notes))
            yield number, [path.relative_to(root).as_posix(), text, path.parent.name][: len(keys)]

    return Table(
        folder.name, records, lambda: hash_json([*records()]), keys, "file", notes, {"encoding"}
    )


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not LITTER.fullmatch(entry.name)]
