"""A folder of documents as a table. A document's label is the subfolder that holds it."""

from collections.abc import Iterator
from pathlib import Path

from gptclf.data.decoding import Document
from gptclf.data.source import check_size, open_source
from gptclf.data.table import Record, Table
from gptclf.errors import InputError
from gptclf.records import hash_json
from gptclf.records.config import Reading

_TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx"}


def folder_table(root: Path, reading: Reading, *, labelled: bool) -> Table:
    try:
        loose = _entries(root)
        files = [file for entry in loose if entry.is_dir() for file in _entries(entry)]
        loose = [entry for entry in loose if not entry.is_dir()]
        if labelled and not files:
            raise InputError(f"{root} has no folder of documents for each class. Give a file")
        notes = [f"left out {len(loose):,} files in no class's folder"] if loose and files else []
        keys = ["file", "text", "label"][: 3 if files else 2]
        files = files or loose
        for file in files:
            if file.is_dir():
                raise InputError(f"{file} is a folder within a class. Did you mean {file.parent}?")
            if file.suffix.lower() in _TABLES:
                raise InputError(f"{file} is a table, and not one document. Give the file itself")
        check_size(str(root), sum(file.stat().st_size for file in files), labelled)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    def records() -> Iterator[Record]:
        for number, file in enumerate(files, 1):
            with open_source(file) as source:
                document = Document(source, reading)
                text = document.open().read()
            notes.extend({f"some files {note}" for note in document.notes}.difference(notes))
            yield number, [file.relative_to(root).as_posix(), text, file.parent.name][: len(keys)]

    def digest() -> str:
        return hash_json(list(records()))

    return Table(str(root), records, digest, keys, "file", notes=notes, options=["encoding"])


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not is_litter(entry.name)]
