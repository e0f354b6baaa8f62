"""The rows of one run, on their sides, with everything about them that a user should know."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gptclf.data.reader import Labelled, Row
from gptclf.data.splits import FEWEST_TO_SPLIT, SIDES, Side, row_hash, split
from gptclf.errors import InputError

MAX_CLASSES = 1000


@dataclass(frozen=True)
class Dataset:
    labels: list[str]  # in class order
    sides: dict[Side, list[Row]]  # a held-out row's label may be missing from `labels`
    notes: list[str]


def build_dataset(
    files: Mapping[Side, Labelled], earlier: Mapping[str, Side], seed: int
) -> Dataset:
    """A held-out side that has no file of its own is drawn from the training file."""
    notes = [file.summary for file in files.values()]
    sides = _merge_spellings({side: file.rows for side, file in files.items()}, notes)
    sides |= split(sides["train"], [side for side in SIDES if side not in files], earlier, seed)
    labels = sorted({row.label for row in sides["train"]})
    if len(labels) < 2:
        raise InputError(f"a classifier needs two classes, and the training rows have {labels}")
    texts = len({row.text for row in sides["train"]})
    if len(labels) > MAX_CLASSES or (len(labels) > 20 and len(labels) > texts * 0.9):
        raise InputError(
            f"{len(labels):,} classes for {texts:,} training texts: is --label-column right? "
            f"Labels must repeat, and the limit is {MAX_CLASSES:,} classes"
        )
    notes.append(
        f"{len(labels)} classes; rows: " + ", ".join(f"{len(sides[s]):,} {s}" for s in SIDES)
    )
    for side in SIDES[1:]:
        found = {row.label for row in sides[side]}
        if side in files and found.isdisjoint(labels):
            raise InputError(
                f"the {side} file's labels ({_some(found)}) are not those of the training rows "
                f"({_some(labels)})"
            )
        if unknown := found.difference(labels):
            notes.append(f"{side} rows count as wrong where no training row has their label: "
                         f"{_some(unknown)}")  # fmt: skip
    if unevaluated := set(labels) - {row.label for row in sides["test"]}:
        why = "" if "test" in files else f" (a split needs {FEWEST_TO_SPLIT} distinct new texts)"
        notes.append(f"Trained but unevaluated, with no test row{why}: {_some(unevaluated)}")
    return Dataset(labels, sides, notes + _repeats(sides))


def _merge_spellings(sides: dict[Side, list[Row]], notes: list[str]) -> dict[Side, list[Row]]:
    """Labels that differ only in letter case are one class, under the commonest spelling."""
    spellings = defaultdict(list)
    for label, _ in Counter(row.label for rows in sides.values() for row in rows).most_common():
        spellings[label.casefold()].append(label)
    for usual, *others in spellings.values():
        if others:
            notes.append(f"Read the label {_some(others)} as {usual!r}")
    return {
        side: [Row(row.text, spellings[row.label.casefold()][0]) for row in rows]
        for side, rows in sides.items()
    }


def _repeats(sides: Mapping[Side, list[Row]]) -> list[str]:
    notes = []
    hashes = {side: [row_hash(row.text) for row in sides[side]] for side in SIDES}
    trained = set(hashes["train"])
    for side in SIDES[1:]:
        if count := sum(key in trained for key in hashes[side]):
            notes.append(f"{count:,} {side} rows also occur in training")
    pairs = {(k, r.label) for s in SIDES for k, r in zip(hashes[s], sides[s], strict=True)}
    if count := sum(n > 1 for n in Counter(key for key, _ in pairs).values()):
        notes.append(f"{count:,} texts occur with more than one label; all their rows are kept")
    return notes


def _some(labels: Collection[str], most: int = 10) -> str:
    more = f" and {len(labels) - most} more" if len(labels) > most else ""
    return ", ".join(repr(label[:40]) for label in sorted(labels)[:most]) + more
