"""What can be said of labelled rows without a tokenizer."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gptclf.data.label_cells import whole_number
from gptclf.data.reader import Labelled
from gptclf.records.data import Row, row_hash


@dataclass(frozen=True)
class Profile:
    labels: dict[str, int]  # rows of each class, commonest first
    respelled: dict[str, str]  # other spellings, and the class that each is read as
    multi_label: bool
    repeats: int  # rows whose text an earlier row has
    conflicts: int  # texts that recur with different labels


def profile(labelled: Labelled) -> Profile:
    usual = spellings(labelled.rows)
    rows = respell(labelled.rows, usual)
    hashes = [row_hash(row.text) for row in rows]
    return Profile(
        labels=dict(Counter(label for row in rows for label in row.labels).most_common()),
        respelled={typed: label for typed, label in usual.items() if typed != label},
        multi_label=labelled.multi_label,
        repeats=len(rows) - len(set(hashes)),
        conflicts=count_conflicts(hashes, rows),
    )


def spellings(rows: Iterable[Row], known: Iterable[str] = ()) -> dict[str, str]:
    """Map each label of the rows to its `known` spelling, or else to its commonest."""
    counts = Counter(label for row in rows for label in row.labels)
    return match_spellings((label for label, _ in counts.most_common()), known)


def match_spellings(labels: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Labels such as Spam and spam, or 1.0 and 1, are one class, spelled as `known` or as first."""
    usual = {whole_number(label).casefold(): label for label in known}
    return {label: usual.setdefault(whole_number(label).casefold(), label) for label in labels}


def respell(rows: Iterable[Row], usual: dict[str, str]) -> list[Row]:
    return [Row(row.text, tuple(sorted({usual[label] for label in row.labels}))) for row in rows]


def is_multi_label(rows: Iterable[Row]) -> bool:
    return any(len(row.labels) != 1 for row in rows)


def count_conflicts(hashes: Iterable[str], rows: Iterable[Row]) -> int:
    labellings = defaultdict(set)
    for key, row in zip(hashes, rows, strict=True):
        labellings[key].add(row.labels)
    return sum(len(found) > 1 for found in labellings.values())
