"""Finds the texts and labels in a table. No row is dropped without being counted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from gptclf.data.cells import CellError, is_blank, labels_of, plain, text_of
from gptclf.data.columns import choose_label, choose_text, find_column
from gptclf.data.formats import open_table
from gptclf.data.layout import Layout, find_layout, has_content
from gptclf.data.table import Record, Table
from gptclf.errors import InputError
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

    @property
    def label_column(self) -> str | int | None:
        return self.label_columns[0] if len(self.label_columns) == 1 else None


def read_labelled(
    location: str | Path, reading: Reading = INFERRED, likely: Reading = INFERRED
) -> Labelled:
    """`location` is a file, a folder, an S3 URI or `-` for standard input.

    The columns that `likely` names are taken if the file has them and `reading` names none.
    """
    with open_table(location, reading) as table:
        return _labelled(table, reading, likely)


def labelled_records(
    names: Iterable[object],
    records: Iterable[Iterable[object]],
    reading: Reading = INFERRED,
    source: str = "the data",
    likely: Reading = INFERRED,
    features: dict[str, object] | None = None,
) -> Labelled:
    """From rows in memory, whose cells may be numpy's or pandas'."""
    numbered = [(number, list(map(plain, cells))) for number, cells in enumerate(records, 1)]
    found = _labelled(
        Table(source, lambda: numbered, str, list(map(str, names)), "row"), reading, likely
    )
    return replace(found, hash=hash_json(found.rows))


def _labelled(table: Table, reading: Reading, likely: Reading) -> Labelled:
    # Where a format has records of its own, a blank one is a row to account for.
    records = list(filter(None if table.keys is not None else has_content, table.records()))
    layout = find_layout(table, records, reading, likely.text_column or ())
    if not reading.text_column and layout.has(likely.text_column):
        reading = reading.model_copy(update={"text_column": likely.text_column})
    if not reading.label_column and layout.has([likely.label_column or ""]):
        reading = reading.model_copy(update={"label_column": likely.label_column})
    records = [record for record in records if record[0] >= layout.first]
    if not records:
        raise InputError(f"{table.source} has no row with both a text and a label")
    text_at, label_at = _choose(layout, reading)
    rows, numbers, unlabelled, set_aside, notes = _rows(
        layout, records, text_at, label_at, reading.label_separator
    )
    if not rows:
        raise InputError(f"{table.source} has no row with both a text and a label")
    shown = layout.shown
    texts, label = [shown[at] for at in text_at], shown[label_at]
    summary = [
        f"{PurePath(table.source).name or table.source}: {len(rows):,} rows, text in column "
        f"{' + '.join(map(repr, texts))}, label in column {label!r}",
        *layout.notes,
        *notes,
        *(f"set aside {count:,} {why}" for why, count in set_aside.items()),
    ]
    return Labelled(
        rows,
        table.hash(),
        "; ".join(summary),
        len(records),
        shown,
        texts,
        [label],
        set_aside,
        unlabelled,
        numbers,
        bool(reading.multi_label) or any(len(row.labels) != 1 for row in rows),
    )


def _choose(layout: Layout, reading: Reading) -> tuple[list[int], int]:
    wanted = reading.label_column
    asked = [] if wanted is None else [find_column(layout, wanted, "label")]
    text_at = choose_text(layout, reading.text_column, asked)
    label_at = asked[0] if asked else choose_label(layout, text_at, reading.label_separator)
    if label_at in text_at:
        source = layout.table.source
        raise InputError(f"{source}: the text and the label cannot both be column {label_at}")
    return text_at, label_at


def _rows(
    layout: Layout, records: Sequence[Record], text_at: list[int], label_at: int, split: str | None
) -> tuple[list[Row], list[int], list[str], dict[str, int], list[str]]:
    needed = max(*text_at, label_at) + 1
    layout = replace(layout, overflow=max(layout.overflow, needed))
    mends, header = layout.mends(text_at), layout.header
    heading = text_of(header, text_at) if header else None
    rows, numbers, unlabelled, spilled = [], [], [], []
    set_aside: Counter[str] = Counter()
    for number, typed in records:
        cells = layout.fitted(number, typed, needed)
        if layout.spills(cells):
            spilled.append((number, cells))
            cells = layout.mended(cells) if mends else cells
        try:
            text, labels = text_of(cells, text_at), labels_of(cells[label_at], split)
        except CellError as error:
            raise InputError(f"{layout.table.place(number)}: {error}") from None
        if header and text == heading and cells[label_at] == header[label_at]:
            set_aside["repeating the header"] += 1
        elif not text:
            set_aside["with no text"] += 1
        elif labels is None:
            set_aside["with no label"] += 1
            unlabelled.append(text)
        else:
            rows.append(Row(text, labels))
            numbers.append(number)
    if spilled and label_at > min(text_at):
        _refuse_shifted(layout, spilled, label_at, rows)
    what = f"joined {len(spilled):,} texts that ran on into unnamed columns"
    if not mends:
        what = f"did not read the cells that {len(spilled):,} rows have in unnamed columns"
    return rows, numbers, unlabelled, dict(set_aside), [what] * bool(spilled)


def _refuse_shifted(layout: Layout, spilled: list[Record], label_at: int, rows: list[Row]) -> None:
    """A text that was cut at a separator pushes its label to the right, and takes its place."""
    sizes = Counter(label for row in rows for label in row.labels)
    for number, cells in spilled:
        label, *later = (str(cell).strip() for cell in cells[label_at:])
        if not is_blank(cells[label_at]) and sizes[label] == 1 and any(sizes[x] > 1 for x in later):
            raise InputError(
                f"{layout.table.place(number)}: the text runs on into the label's column. "
                "A cell that holds the separator needs quotes"
            )
