"""Rows that are always trained on, and that overrule any other label of the same text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gptclf.data.cells import unguarded
from gptclf.data.reader import Labelled
from gptclf.errors import InputError
from gptclf.records.data import FIELD_SEPARATOR, Row, Split, row_hash

# What the store keeps of corrections: their labels, by their texts' hashes.
Corrected = Mapping[str, tuple[str, ...]]


def latest(rows: Iterable[Row]) -> dict[str, Row]:
    """Return the rows by hash. People append to such a file, so a text's last row counts."""
    return {row_hash(row.text): row for row in rows}


def as_stored(corrections: Iterable[Row]) -> dict[str, tuple[str, ...]]:
    return {key: row.labels for key, row in latest(corrections).items()}


def as_meant(file: Labelled, others: Iterable[Labelled], *, separated: bool) -> Labelled:
    """Undo what a sheet from `audit` or the review log would otherwise seem to say.

    A CSV file has an apostrophe before a text like a formula. And where labels are `separated`,
    an empty cell reads as no label, though here it is a row that nobody has checked.
    """
    typed = {row.text for other in others for row in other.rows}
    rows = [
        row if row.text in typed else row._replace(text=_unguarded(row.text))
        for row in file.rows
        if row.labels or not separated
    ]
    blank = len(file.rows) - len(rows)
    summary = f"{file.summary}; set aside {blank:,} with no label" if blank else file.summary
    return replace(file, rows=rows, summary=summary)


def require_fit(corrections: Sequence[Row], classes: Collection[str], multi_label: bool) -> None:
    """A slip in a correction must not add a class, or make the classifier multi-label."""
    for row in corrections:
        if not multi_label and len(row.labels) != 1:
            raise InputError(
                f"a correction has {len(row.labels)} labels, and every other row has one"
            )
        if unknown := [label for label in row.labels if label not in classes]:
            raise InputError(
                f"a correction has the label {unknown[0][:40]!r}, and no row of DATA does. Add "
                "a new class's rows to DATA, where some are held out to test it"
            )


def without_corrected(
    splits: Mapping[Split, list[Row]], corrections: Mapping[str, Row], notes: list[str]
) -> dict[Split, list[Row]]:
    """Take every row of a corrected text out of every split."""
    kept: dict[Split, list[Row]] = {split: [] for split in splits}
    overruled = set()
    for split, rows in splits.items():
        for row in rows:
            if (key := row_hash(row.text)) not in corrections:
                kept[split].append(row)
            elif row.labels != corrections[key].labels:
                overruled.add(key)
    notes.append(
        f"{len(corrections):,} corrections go to training; "
        f"{len(overruled):,} of them overrule an older label"
    )
    return kept


def recovered(corrected: Corrected, files: Iterable[Labelled]) -> Labelled:
    """Stand in for a file of corrections that is gone, by finding its texts in the other files."""
    texts = (t for file in files for t in (*(row.text for row in file.rows), *file.unlabelled))
    found = {key: text for text in texts if (key := row_hash(text)) in corrected}
    if missing := len(corrected) - len(found):
        raise InputError(
            "the file of inherited corrections is gone, and the store keeps no texts. "
            f"{missing:,} of the {len(corrected):,} are in no other file: give --corrections FILE, "
            "or --reset corrections"
        )
    rows = [Row(found[key], labels) for key, labels in corrected.items()]
    summary = "The inherited corrections are gone, so the store's record of their labels is used"
    return Labelled(rows, "", summary)


def _unguarded(text: str) -> str:
    return FIELD_SEPARATOR.join(map(unguarded, text.split(FIELD_SEPARATOR)))
