"""Divides rows into training, validation and test sides, and remembers who went where."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, Self, get_args

from gptclf.data.reader import Row
from gptclf.hashing import hash_bytes
from gptclf.schema import Schema
from gptclf.text import nfc

Side = Literal["train", "validation", "test"]
SIDES: tuple[Side, ...] = get_args(Side)

HELD_OUT_SHARE = 0.1  # of a class's distinct texts, for each held-out side
FEWEST_TO_SPLIT = 5  # distinct texts in a class: three to learn from, and one for each other side


def row_hash(text: str) -> str:
    """Texts that differ only in letter case or spacing are the same row."""
    folded = " ".join(nfc(text).casefold().split())
    return hash_bytes(folded.encode())[:32]


def split(
    rows: Sequence[Row], held_out: Sequence[Side], earlier: Mapping[str, Side], seed: int
) -> dict[Side, list[Row]]:
    """Draw the `held_out` sides from the rows, class by class; the rest is for training.

    Repeats of a text stay together, and a text in `earlier` keeps its side if that side is
    being drawn. The order of the rows makes no difference to who goes where.
    """
    hashes = [row_hash(row.text) for row in rows]
    labels_of: dict[str, set[str]] = defaultdict(set)
    for key, row in zip(hashes, rows, strict=True):
        labels_of[key] |= set(row.labels)
    sizes = Counter(label for labels in labels_of.values() for label in labels)
    classes = defaultdict(list)
    for key, labels in labels_of.items():  # a text with several labels counts for its rarest
        classes[min(labels, key=lambda label: (sizes[label], label), default="")].append(key)

    side_of = {key: earlier[key] for key in labels_of if key in earlier}
    for keys in classes.values():
        counts = Counter(side_of.get(key) for key in keys)
        wanted = max(1, round(len(keys) * HELD_OUT_SHARE)) if len(keys) >= FEWEST_TO_SPLIT else 0
        new = [key for key in keys if key not in side_of]
        new.sort(key=lambda key: hash_bytes(f"{seed}:{key}".encode()))
        for key in new:
            side: Side = min(held_out, key=counts.__getitem__) if held_out else "train"
            if counts[side] >= wanted or not counts["train"]:
                side = "train"
            side_of[key] = side
            counts[side] += 1

    sides: dict[Side, list[Row]] = {side: [] for side in ("train", *held_out)}
    for key, row in zip(hashes, rows, strict=True):
        sides.get(side_of[key], sides["train"]).append(row)
    return sides


class Assignments(Schema):
    """The hashes of the rows on each side. It holds no text."""

    rows: dict[Side, list[str]]
    absent: dict[str, Side]  # rows of earlier versions, in case they come back

    @classmethod
    def of(cls, sides: Mapping[Side, Sequence[Row]], earlier: Mapping[str, Side]) -> Self:
        rows = {side: sorted({row_hash(row.text) for row in sides[side]}) for side in SIDES}
        present = {key for keys in rows.values() for key in keys}
        return cls(rows=rows, absent={k: side for k, side in earlier.items() if k not in present})

    def sides(self) -> dict[str, Side]:
        """A row that users' own files put on two sides counts as on the one that saw it most."""
        return self.absent | {key: side for side in reversed(SIDES) for key in self.rows[side]}
