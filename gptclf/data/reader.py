"""Finds the texts and labels in a table. No row is dropped without being counted."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

from gptclf.data.cells import has_content, plain
from gptclf.data.columns import Columns
from gptclf.data.formats import open_table
from gptclf.data.labels import UNLABELLED, LabelReader
from gptclf.data.table import SAMPLE_ROWS, Table
from gptclf.data.texts import describe, note_spills, with_texts
from gptclf.errors import InputError
from gptclf.records import hash_json
from gptclf.records.config import Reading
from gptclf.records.data import Row, join_fields

SAMPLE = Path(__file__).with_name("sample.csv")
INFERRED = Reading()
_NO_ROW = "has no row with both a text and a label"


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
    with open_table(location, reading, likely.text_column or ()) as table:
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
    records = list(table.records())
    # From the start and from all through, as a file may be sorted by its labels.
    spread = records[:200] + records[200 :: max(1, len(records) // SAMPLE_ROWS)]
    if not (sample := [cells for _, cells in spread if has_content(cells)]):
        raise InputError(f"{table.name} {_NO_ROW}")
    columns = Columns(table, sample)
    text_columns, label_columns = columns.choose(reading, likely)
    chosen, label = text_columns + label_columns, label_columns[0]

    header, set_aside = join_fields([column.name for column in text_columns]), Counter[str]()
    numbers, rows, texts = [], [], []
    reach = max(0, *(column.at for column in chosen))
    for number, cells, text in with_texts(table, records, text_columns, reach):
        if not text:
            set_aside.update(["with no text"] if has_content(cells) else [])
        elif text == header and str(label.get(cells)).strip() == label.name:
            set_aside["repeating the header"] += 1
        else:
            numbers.append(number)
            rows.append(cells)
            texts.append(text)
    count = len(rows) + set_aside.total()
    note_spills(table, columns, reach, label if label.at > text_columns[0].at else None)

    def place(at: int) -> str:
        return table.place(numbers[at])

    reader = LabelReader(reading, likely.multi_label, place, table.features)
    found, multi_label = reader.read(label_columns, rows)
    sizes = Counter(found)
    set_aside.update({str(why): size for why, size in sizes.items() if isinstance(why, str)})
    aside = [f"set aside {size:,} {why}" for why, size in set_aside.items()]
    usable = [type(labels) is tuple for labels in found]
    kept = list(map(Row, compress(texts, usable), compress(found, usable), strict=True))  # type: ignore[arg-type]
    if not kept:
        raise InputError("; ".join([f"{table.name} {_NO_ROW}", *aside]))
    summary = [describe(table, len(kept), text_columns, label_columns), *aside]
    if sizes[()]:
        summary.append(f"no label applies to {sizes[()]:,} rows")
    return Labelled(
        rows=kept,
        hash=table.hash(),
        summary="; ".join(summary),
        records=count,
        columns=[column.shown for column in columns.all + [c for c in chosen if c.at < 0]],
        text_columns=[column.shown for column in text_columns],
        label_columns=[column.shown for column in label_columns],
        set_aside=dict(set_aside),
        unlabelled=list(compress(texts, map(UNLABELLED.__contains__, found))),
        numbers=list(compress(numbers, usable)),
        multi_label=multi_label,
    )
