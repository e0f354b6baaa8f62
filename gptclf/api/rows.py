"""Labelled rows as Python programs hold them."""

from collections.abc import Iterable, Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any, Protocol

from gptclf.data.reader import INFERRED, Labelled, labelled_records
from gptclf.errors import InputError
from gptclf.records.config import Reading


class Frame(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Any: ...


# A path or URI, a DataFrame, columns by name, records, (text, label) pairs, or texts beside labels.
Data = str | PathLike[str] | Frame | Mapping[str, Iterable[Any]] | Iterable[Any]


def located(
    data: Data,
    labels: Iterable[Any] | None,
    reading: Reading,
    source: str,
    likely: Reading = INFERRED,
) -> str | Labelled:
    """The location of a file that is still to be read, or else the rows themselves."""
    if isinstance(data, str | PathLike):
        if labels is not None:
            raise InputError("labels go with a list of texts. A file has its own: see label_column")
        return fspath(data)
    given: Any = data
    read = partial(labelled_records, source=source, likely=likely)
    pairs = reading.model_copy(update={"text_column": ["text"], "label_column": "label"})
    if labels is not None:
        if hasattr(given, "columns"):
            raise InputError("with labels, give one column of texts, and not a whole DataFrame")
        given, reading = {"text": given, "label": labels}, pairs
    if hasattr(given, "itertuples"):
        return read(given.columns, given.itertuples(index=False), reading)
    if hasattr(given, "iter_rows"):
        return read(given.columns, given.iter_rows(), reading)
    if isinstance(given, Mapping):
        columns = {name: list(column) for name, column in given.items()}
        if len(set(map(len, columns.values()))) > 1:
            sizes = ", ".join(f"{len(column):,} for {name}" for name, column in columns.items())
            raise InputError(f"{source} has columns of different lengths: {sizes}")
        return read(columns, zip(*columns.values(), strict=True), reading)
    rows = list(given)
    if all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        return read(names, (map(row.get, names) for row in rows), reading)
    if not all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
        raise InputError(f"{source} has no labels: give them too, or give (text, label) pairs")
    return read(["text", "label"], rows, pairs)
