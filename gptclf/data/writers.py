"""Writes rows where they are wanted. A file appears whole, or not at all."""

import codecs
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

from gptclf.data import outputs
from gptclf.data.outputs import Output, Write
from gptclf.data.source import BLOCK, open_source
from gptclf.data.texts import Texts
from gptclf.errors import InputError, UnreachableError
from gptclf.records.config import STANDARD_INPUT, is_uri
from gptclf.store import s3
from gptclf.store.folder import replacing

Format = Callable[[IO[bytes], Output], AbstractContextManager[Write]]
_TEXT_FORMATS: dict[str, Format] = {
    ".csv": partial(outputs.delimited, separator=","),
    ".tsv": partial(outputs.delimited, separator="\t"),
    ".json": outputs.json_array,
    ".jsonl": outputs.json_lines,
    ".ndjson": outputs.json_lines,
}


def writing(
    location: str | Path | None, texts: Texts, added: Mapping[str, type]
) -> AbstractContextManager[Write]:
    """Give a function that takes a row's own cells, followed by those of the `added` columns."""

    def own_cells() -> Iterator[list[Any]]:
        return (cells for _, cells in texts)

    names = [*texts.names, *_beside(texts.names, list(added))]
    output = Output(names, [*added.values()], own_cells, texts.count, texts.table.types)
    return _writing(location, output, texts)


def write_table(
    location: str | Path | None, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]
) -> None:
    """Write a new table. A column's type is str, int, float, bool, or list for several labels."""
    rows = list(rows)
    with _writing(location, Output([*columns], [*columns.values()], list, len(rows))) as write:
        for row in rows:
            write(row)


@contextmanager
def _writing(
    location: str | Path | None, output: Output, texts: Texts | None = None
) -> Iterator[Write]:
    if location is None or location == STANDARD_INPUT:
        sys.stdout.flush()
        with _TEXT_FORMATS[".csv"](sys.stdout.buffer, output) as write:
            yield write
        sys.stdout.buffer.flush()
        return
    name = str(location)
    packed = name.lower().endswith(".gz")
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    form = _format(name, suffix, packed)
    with ExitStack() as outer, ExitStack() as inner:
        with _failing(name):
            draft = _draft(name)
            outer.callback(_discard, draft)
            _refuse_loss(name, suffix, texts)
            write = inner.enter_context(form(draft, output))

        def checked(cells: Sequence[Any]) -> None:
            try:
                write(cells)
            except OSError as error:
                raise _unwritable(name, error) from None

        yield checked
        with _failing(name):
            inner.close()
            with _uploading(name) if is_uri(name) else replacing(_path(name)) as file:
                _copy(draft, file, packed, marked=suffix in (".csv", ".tsv"))


def _refuse_loss(name: str, suffix: str, texts: Texts | None) -> None:
    """Refuse to replace a file that holds more than the rows that would take its place."""
    omits, input_hash = (texts.omits, texts.table.bytes_hash) if texts else (None, None)
    if not omits and suffix != ".xlsx":
        return
    lost = None
    with ExitStack() as stack:
        try:
            existing = stack.enter_context(open_source(name, limited=False))
        except InputError, UnreachableError:  # there is none, or it may only be written
            return
        # The content tells the input under any name, and also when it came through a pipe.
        if omits and input_hash and input_hash() == existing.hash():
            lost = f"is the input, and its {omits}"
        if suffix == ".xlsx":
            from gptclf.data.formats.workbook import sheet_names

            if len(sheets := sheet_names(existing)) > 1:
                lost = f"has {len(sheets)} sheets, which"
    if lost:
        raise InputError(f"{name} {lost} would be lost. Give --output a new file")


def _beside(taken: Sequence[str], names: list[str]) -> list[str]:
    used = {name.strip().casefold() for name in taken}
    for at in range(len(names)):
        while names[at].casefold() in used:
            names[at] = f"predicted_{names[at]}"
        used.add(names[at].casefold())
    return names


def _format(name: str, suffix: str, packed: bool) -> Format:
    if suffix in _TEXT_FORMATS:
        return _TEXT_FORMATS[suffix]
    if suffix == ".xlsx" and not packed:
        from gptclf.data.formats.workbook_output import workbook

        return workbook
    if suffix == ".parquet" and not packed:
        from gptclf.data.formats.parquet_output import parquet

        return parquet
    raise InputError(
        f"{name}: the extension must name a format: .csv, .tsv, .json or .jsonl, each with or "
        "without .gz, or .parquet or .xlsx"
    )


def _path(name: str) -> Path:
    return Path(name).expanduser().resolve()


def _draft(name: str) -> IO[bytes]:
    """Prove the right to write, and return a nameless file, which even a kill cannot leave."""
    if is_uri(name):
        where = dict(zip(("Bucket", "Key"), s3.split_uri(name), strict=True))
        with s3.mapping_errors(name):
            upload = s3.client().create_multipart_upload(**where)
            s3.client().abort_multipart_upload(**where, UploadId=upload["UploadId"])
        return TemporaryFile()
    if (path := _path(name)).exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise OSError("it is a folder, a device or a read-only file")
    return TemporaryFile(dir=path.parent)


def _discard(draft: IO[bytes]) -> None:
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
