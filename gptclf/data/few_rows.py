"""When labelled rows count as few. A run then trains on all of them, by the method `few-shot`."""

from collections.abc import Collection, Sequence

from gptclf.errors import InputError
from gptclf.records.data import Row, row_hash

FEW_ROWS, FEW_ROWS_PER_CLASS = 640, 32  # with more than either, `readout` is the default
MAX_ROWS = 2500
MIN_TO_CROSS_VALIDATE = 10  # texts. Fewer could all be right by chance


def is_few_shot(
    rows: Sequence[Row], classes: Collection[str], multi_label: bool, wanted: bool | None
) -> bool:
    """`wanted` is None if the run leaves the method open."""
    if wanted and multi_label:
        raise InputError("few-shot needs one label for each text, and some rows have several")
    if wanted and len(rows) > MAX_ROWS:
        raise InputError(
            f"few-shot takes up to {MAX_ROWS:,} labelled rows, and there are {len(rows):,}: "
            "give --reset method, or another --method"
        )
    if wanted is None:
        return not multi_label and are_few(rows, classes)
    return wanted


def are_few(rows: Sequence[Row], classes: Collection[str]) -> bool:
    return len(rows) <= min(FEW_ROWS, FEW_ROWS_PER_CLASS * len(classes))


def distinct(rows: Sequence[Row]) -> list[Row]:
    """A repeated row would vouch for itself. The result's order is not that of the file."""
    by_key = {(row_hash(row.text), row.labels): row for row in sorted(rows)}
    return [by_key[key] for key in sorted(by_key)]


def to_cross_validate(rows: Sequence[Row]) -> list[Row]:
    enough = len({row_hash(row.text) for row in rows}) >= MIN_TO_CROSS_VALIDATE
    return distinct(rows) if enough else []
