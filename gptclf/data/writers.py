"""Writes rows where they are wanted. A file appears whole, or not at all."""

import codecs
import csv
import gzip
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path, PurePath
from tempfile import TemporaryFile
from typing import IO, Any

from gptclf.data.cells import as_json, as_text, guarded, utf8
from gptclf.data.source import BLOCK, open_source
from gptclf.data.table import Output, Write
from gptclf.data.texts import Texts
from gptclf.errors import InputError, UnreachableError
from gptclf.records.config import STANDARD_INPUT, is_uri
from gptclf.store import s3
from gptclf.store.folder import replacing

Writer = Callable[[IO[bytes], Output], AbstractContextManager[Write]]


def writing(
    location: str | Path | None, texts: Texts, added: Mapping[str, type]
) -> AbstractContextManager[Write]:
    """Give a function that takes a row's own cells, followed by those of the `added` columns."""
    taken, beside = {name.strip().casefold() for name in texts.names}, {}
    for name, kind in added.items():
        while name.casefold() in taken:
            name = f"predicted_{name}"
        beside[name] = kind
    output = Output(texts.names, beside, texts.count, lambda: (c for _, c in texts), texts.table)
    return _writing(location, output)


def write_table(
    location: str | Path | None, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]
) -> None:
    """Write a new table. A column's type is str, int, float, bool, or list for several labels."""
    rows = list(rows)
    with _writing(location, Output([], columns, len(rows))) as write:
        for row in rows:
            write(row)


@contextmanager
def _writing(location: str | Path | None, output: Output) -> Iterator[Write]:
    if location is None or location == STANDARD_INPUT:
        sys.stdout.flush()
        with _csv_writer(sys.stdout.buffer, output) as write:
            yield write
        sys.stdout.buffer.flush()
        return
    name = str(location)
    packed = name.lower().endswith(".gz")
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    writer = _writer(name, suffix, packed)

    def checked(cells: Sequence[Any]) -> None:
        try:
            write(cells)
        except OSError as error:
            raise _unwritable(name, error) from None

    with ExitStack() as outer, ExitStack() as inner:
        with _failing(name):
            draft = outer.enter_context(_draft(name))
            _refuse_loss(name, suffix, output)
            write = inner.enter_context(writer(draft, output))
        yield checked
        with _failing(name):
            inner.close()
            with _uploading(name) if is_uri(name) else replacing(_path(name)) as file:
                _copy(draft, file, packed, marked=suffix in (".csv", ".tsv"))


def _writer(name: str, suffix: str, packed: bool) -> Writer:
    if suffix in (".csv", ".tsv"):
        return partial(_csv_writer, separator="," if suffix == ".csv" else "\t")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return partial(_json_writer, array=suffix == ".json")
    if suffix == ".xlsx" and not packed:
        from gptclf.data.formats.workbook import workbook_writer

        return workbook_writer
    if suffix == ".parquet" and not packed:
        from gptclf.data.formats.parquet import parquet_writer

        return parquet_writer
    raise InputError(
        f"{name}: the extension must name a format: .csv, .tsv, .json or .jsonl, each with or "
        "without .gz, or .parquet or .xlsx"
    )


@contextmanager
def _csv_writer(file: IO[bytes], output: Output, separator: str = ",") -> Iterator[Write]:
    stream = codecs.getwriter("utf-8")(file, "backslashreplace")
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")

    def write(cells: Sequence[Any]) -> None:
        writer.writerow([guarded(c if type(c) is str else as_text(c)) for c in output.flat(cells)])

    write(output.names)
    yield write


@contextmanager
def _json_writer(file: IO[bytes], output: Output, array: bool) -> Iterator[Write]:
    keys, before, after = output.keys, *(("\n", "") if array else ("", "\n"))

    def write(cells: Sequence[Any]) -> None:
        nonlocal before
        file.write(utf8(before + as_json(dict(zip(keys, cells, strict=True))) + after))
        before = ",\n" if array else ""

    file.write(b"[" if array else b"")
    yield write
    file.write(b"\n]\n" if array else b"")


def _refuse_loss(name: str, suffix: str, output: Output) -> None:
    """Refuse to replace a file that holds more than the rows that would take its place."""
    source, omits = (output.table.source, output.table.omits) if output.table else (None, None)
    if not omits and suffix != ".xlsx":
        return
    way_out = "would be lost. Give --output a new file"
    with ExitStack() as stack:
        try:
            existing = stack.enter_context(open_source(name, in_memory=False))
        except InputError, UnreachableError:  # there is none, or it may only be written
            return
        if suffix == ".xlsx":
            from gptclf.data.formats.workbook import count_sheets

            if (sheets := count_sheets(existing)) > 1:
                raise InputError(f"{name} has {sheets} sheets, which {way_out}")
        # The content tells the input under any name, and also when it came through a pipe.
        if omits and source and source.hash() == existing.hash():
            raise InputError(f"{name} is the input, and its {omits} {way_out}")


def _path(name: str) -> Path:
    return Path(name).expanduser().resolve()


@contextmanager
def _draft(name: str) -> Iterator[IO[bytes]]:
    """Prove the right to write, and give a nameless file, which even a kill cannot leave."""
    if is_uri(name):
        where = dict(zip(("Bucket", "Key"), s3.split_uri(name), strict=True))
        with s3.mapping_errors(name):
            upload = s3.client().create_multipart_upload(**where)
            s3.client().abort_multipart_upload(**where, UploadId=upload["UploadId"])
    elif (path := _path(name)).exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise OSError("it is a folder, a device or a read-only file")
    draft = TemporaryFile(dir=None if is_uri(name) else path.parent)  # noqa: SIM115
    try:
        yield draft
    finally:
        with suppress(OSError):  # on a full disk, closing fails as writing did
            draft.close()


@contextmanager
def _uploading(uri: str) -> Iterator[IO[bytes]]:
    with TemporaryFile() as file:
        yield file
        file.seek(0)
        with s3.mapping_errors(uri):
            s3.client().upload_fileobj(file, *s3.split_uri(uri))


def _copy(draft: IO[bytes], file: IO[bytes], packed: bool, marked: bool) -> None:
    # Without a BOM, Excel takes UTF-8 for the local code page. Other tools prefer to have none.
    draft.seek(0)
    marked = marked and not all(block.isascii() for block in iter(lambda: draft.read(BLOCK), b""))
    draft.seek(0)
    with gzip.GzipFile("", "wb", 6, file, mtime=0) if packed else nullcontext(file) as target:
        target.write(codecs.BOM_UTF8 if marked else b"")
        shutil.copyfileobj(draft, target)


def _unwritable(name: str, error: OSError) -> InputError:
    return InputError(f"cannot write {name}: {error.strerror or error}")


@contextmanager
def _failing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unwritable(name, error) from None
