"""Finds the texts and labels in a table. No row is dropped without being counted."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

from gptclf.data import source as limits
from gptclf.data.cells import is_blank, plain
from gptclf.data.columns import Column, Columns
from gptclf.data.formats import open_table
from gptclf.data.label_cells import NO_LABEL, Labels
from gptclf.data.labels import EMPTY, LabelReader
from gptclf.data.layout import find_layout, has_content
from gptclf.data.table import Table
from gptclf.data.texts import TextReader
from gptclf.errors import InputError, listed
from gptclf.records import hash_json
from gptclf.records.config import Reading
from gptclf.records.data import Row

SAMPLE = Path(__file__).with_name("sample.csv")
INFERRED = Reading()


@dataclass(frozen=True)
class Labelled:
    """A column is given by its name, or by its position if it has none."""

    rows: list[Row]
    hash: str  # of the file
    summary: str  # how it was read
    records: int = 0  # before any was set aside
    columns: list[str | int] = field(default_factory=list)
    text_columns: list[str | int] = field(default_factory=list)
    label_columns: list[str | int] = field(default_factory=list)
    set_aside: dict[str, int] = field(default_factory=dict)  # by reason
    unlabelled: list[str] = field(default_factory=list)  # the texts that have no label
    numbers: Sequence[int] = ()  # of each of `rows` in the file, as a spreadsheet counts
    multi_label: bool = False


def read_labelled(
    location: str | Path, reading: Reading = INFERRED, likely: Reading = INFERRED
) -> Labelled:
    """`location` is a file, a folder, an S3 URI or `-` for standard input.

    The columns that `likely` names are taken if the file has them and `reading` names none. Its
    `multi_label` settles only what the file leaves unclear.
    """
    with open_table(location, reading) as table:
        if table.most_rows > limits.MAX_ROWS:  # counted before any is kept
            counted = islice(table.records(), limits.MAX_ROWS + 2)
            limits.check_rows(table.source, sum(1 for _ in counted) - 1)
        return _labelled(table, reading, likely)


def labelled_records(
    names: Iterable[object],
    records: Iterable[Iterable[object]],
    reading: Reading = INFERRED,
    source: str = "the data",
    likely: Reading = INFERRED,
    features: Mapping[str, Any] | None = None,
) -> Labelled:
    """Read rows in memory. Cells may be numpy's or pandas', and `features` are Hugging Face's."""
    numbered = [(number, list(map(plain, cells))) for number, cells in enumerate(records, 1)]
    keys = list(map(str, names))
    table = Table(source, lambda: numbered, str, keys, "row", features=features or {})
    found = _labelled(table, reading, likely)
    return replace(found, hash=hash_json(found.rows))


def _labelled(table: Table, reading: Reading, likely: Reading) -> Labelled:
    # Where a format has records of its own, a blank one is a row to account for.
    records = list(filter(None if table.keys is not None else has_content, table.records()))
    layout = find_layout(table, records, reading, likely.text_column or ())
    if not layout.sample:
        raise InputError(f"{table.source} has no row with both a text and a label")
    columns = Columns(layout)
    text_columns, label_columns = _choose(columns, reading, likely)

    reader, set_aside = TextReader(layout, text_columns, label_columns), Counter[str]()
    chosen = [column.at for column in text_columns + label_columns if column.at >= 0]
    header = layout.header if chosen else None
    numbers, rows, texts = [], [], []
    for number, cells, text in reader.rows(records):
        if header and cells[chosen[-1]] == header[chosen[-1]] and _repeats(cells, header, chosen):
            set_aside["repeating the header"] += 1
        elif not text:
            set_aside["with no text"] += 1
        else:
            numbers.append(number)
            rows.append(cells)
            texts.append(text)
    count = len(rows) + set_aside.total()

    def place(at: int) -> str:
        return table.place(numbers[at])

    found, multi_label = LabelReader(reading, likely.multi_label, place).read(label_columns, rows)
    if layout.overflow < len(layout.names) and label_columns[0].at > text_columns[0].at >= 0:
        spilled = {at: cells for at, cells in enumerate(rows) if reader.spills(cells)}
        if (at := _shifted(spilled, label_columns[0].at, found)) is not None:
            raise InputError(
                f"{place(at)}: the text runs on into the label's column. "
                "A cell that holds the separator needs quotes"
            )
    sizes = Counter(found)
    set_aside.update({str(why): size for why, size in sizes.items() if isinstance(why, str)})
    aside = [f"set aside {number:,} {why}" for why, number in set_aside.items()]
    usable = [type(labels) is tuple for labels in found]
    kept = list(map(Row, compress(texts, usable), compress(found, usable), strict=True))  # type: ignore[arg-type]
    if not kept:
        raise InputError(
            "; ".join([f"{table.source} has no row with both a text and a label", *aside])
        )
    names = listed([repr(column.shown) for column in label_columns], 30)
    where = f", labels in columns {names}" if label_columns[1:] else f", label in column {names}"
    summary = reader.summary(len(kept), where) + aside
    if none := sizes[()]:
        summary.append(f"no label applies to {none:,} rows")
    inner = [column for column in text_columns + label_columns if column.at < 0]
    return Labelled(
        rows=kept,
        hash=table.hash(),
        summary="; ".join(summary),
        records=count,
        columns=[column.shown for column in columns.all + inner],
        text_columns=[column.shown for column in text_columns],
        label_columns=[column.shown for column in label_columns],
        set_aside=dict(set_aside),
        unlabelled=list(compress(texts, map({NO_LABEL, EMPTY}.__contains__, found))),
        numbers=list(compress(numbers, usable)),
        multi_label=multi_label,
    )


def _choose(
    columns: Columns, reading: Reading, likely: Reading
) -> tuple[list[Column], list[Column]]:
    text_names, label_names = reading.text_column, reading.label_columns
    if not text_names and columns.has(likely.text_column):
        text_names = likely.text_column
    if not label_names and columns.has(likely.label_columns):
        label_names = likely.label_columns
    labels = columns.labels(label_names) if label_names else []
    texts = columns.texts(text_names, labels)
    labels = labels or columns.labels([], texts, reading.label_separator)
    if both := [c for c in labels if any((c.at, c.name) == (t.at, t.name) for t in texts)]:
        source = both[0].layout.table.source
        raise InputError(
            f"{source}: the text and the label cannot both be column {both[0].shown!r}"
        )
    return texts, labels


def _repeats(cells: list[Any], header: list[Any], chosen: list[int]) -> bool:
    return all(str(cells[at]).strip() == str(header[at]).strip() for at in chosen)


def _shifted(spilled: Mapping[int, list[Any]], label_at: int, found: list[Labels]) -> int | None:
    """Find a text that was cut at a separator, and so pushed its label to the right."""
    sizes = Counter(label for labels in found if isinstance(labels, tuple) for label in labels)
    for at, cells in spilled.items():
        label, *later = (str(cell).strip() for cell in cells[label_at:])
        if not is_blank(cells[label_at]) and sizes[label] == 1 and any(sizes[x] > 1 for x in later):
            return at
    return None
