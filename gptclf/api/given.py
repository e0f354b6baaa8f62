"""Reads rows and texts as a program gives them: in lists, DataFrames, data sets or files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from typing import Any, Protocol

from gptclf.data.cells import CellError, plain, spelled
from gptclf.data.reader import INFERRED, Labelled, labelled_records, read_labelled
from gptclf.data.unlabelled import as_unlabelled
from gptclf.errors import InputError
from gptclf.records.config import Reading
from gptclf.records.data import join_fields


class Frame(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Any: ...


FilePath = str | PathLike[str]
# A path or URI, a DataFrame, columns by name, records, (text, label) pairs, or texts beside labels.
Data = FilePath | Frame | Mapping[str, Iterable[Any]] | Iterable[Any]
# One text: a string, or its fields by name or in the order of `text_columns`.
OneText = str | Mapping[str, Any] | tuple[Any, ...]
ManyTexts = Iterable[OneText | list[Any] | None] | Frame

FILE_WITH_LABELS = "labels go with a list of texts. A file has its own: see label_column"


def as_texts(rows: Iterable[Any], in_order: Callable[[Any], Sequence[Any]]) -> list[str]:
    """Read rows that are each one cell, or several fields that `in_order` puts in order."""

    def text(row: object) -> str:
        cells = in_order(row) if isinstance(row, Mapping | list) else [row]
        return join_fields([spelled(plain(cell), "text") for cell in cells])

    try:
        return [text(plain(row)) for row in rows]
    except CellError as error:
        raise InputError(str(error)) from None


def may_be_texts(data: Any) -> bool:
    """Return whether the data could be texts that need their labels given beside them."""
    if isinstance(data, list | tuple):
        return not any(isinstance(row, list | tuple | Mapping) for row in data)
    is_table = hasattr(data, "columns") or hasattr(data, "column_names")
    return not (isinstance(data, str | PathLike | Mapping | None) or is_table)


def read_unlabelled(given: Iterable[Any]) -> Labelled:
    if hasattr(given, "columns") or isinstance(given, Mapping):
        raise InputError("give one column of unlabelled texts, or a file")
    try:
        texts = [text for cell in given if (text := join_fields([spelled(plain(cell), "text")]))]
    except CellError as error:
        raise InputError(f"the unlabelled texts: {error}") from None
    return as_unlabelled(texts, f"the unlabelled texts: {len(texts):,} rows", ["text"])


def read_rows(
    data: Any,
    labels: Iterable[Any] | None,
    reading: Reading,
    source: str,
    likely: Reading = INFERRED,
) -> Labelled:
    """Read any kind of `Data`. Messages call rows in memory by the name `source`."""
    if isinstance(data, str | PathLike):
        if labels is not None:
            raise InputError(FILE_WITH_LABELS)
        return read_labelled(fspath(data), reading, likely)
    read = partial(labelled_records, source=source, likely=likely)
    pairs = reading.model_copy(update={"text_column": ["text"], "label_column": "label"})
    if labels is not None:
        if hasattr(data, "columns"):
            raise InputError("with labels, give one column of texts, and not a whole DataFrame")
        data, reading = {"text": data, "label": labels}, pairs
    if hasattr(data, "itertuples"):  # pandas
        return read(data.columns, data.itertuples(index=False), reading)
    if hasattr(data, "iter_rows"):  # Polars
        return read(data.columns, data.iter_rows(), reading)
    if hasattr(data, "features"):  # Hugging Face's datasets, which know their classes' names
        records = (row.values() for row in data.with_format(None))
        return read(data.column_names, records, reading, features=data.features.to_dict())
    if isinstance(data, Mapping):
        columns = {name: list(column) for name, column in data.items()}
        if len(set(map(len, columns.values()))) > 1:
            sizes = ", ".join(f"{len(column):,} for {name}" for name, column in columns.items())
            raise InputError(f"{source} has columns of different lengths: {sizes}")
        return read(columns, zip(*columns.values(), strict=True), reading)
    rows = list(data)
    if all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        return read(names, (map(row.get, names) for row in rows), reading)
    if not all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
        raise InputError(f"{source} has no labels: give them too, or give (text, label) pairs")
    return read(["text", "label"], rows, pairs)
