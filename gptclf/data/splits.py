"""Divides rows into training, validation and test splits, and remembers who went where."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from gptclf.records import hash_bytes
from gptclf.records.data import Row, Split, row_hash

HELD_OUT_SHARE = 0.1  # of a class's distinct texts, for each held-out split
MIN_TO_SPLIT = 5  # distinct texts in a class: three to learn from, and one for each other split


def assign_splits(
    rows: Sequence[Row], held_out: Sequence[Split], earlier: Mapping[str, Split], seed: int
) -> dict[Split, list[Row]]:
    """Draw the `held_out` sides from the rows, class by class; the rest is for training.

    Repeats of a text stay together, and a text in `earlier` keeps its split if that split is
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

    split_of = {key: earlier[key] for key in labels_of if key in earlier}
    for keys in classes.values():
        counts = Counter(split_of.get(key) for key in keys)
        wanted = max(1, round(len(keys) * HELD_OUT_SHARE)) if len(keys) >= MIN_TO_SPLIT else 0
        new = [key for key in keys if key not in split_of]
        new.sort(key=lambda key: hash_bytes(f"{seed}:{key}".encode()))
        for key in new:
            split: Split = min(held_out, key=counts.__getitem__) if held_out else "train"
            if counts[split] >= wanted or not counts["train"]:
                split = "train"
            split_of[key] = split
            counts[split] += 1

    splits: dict[Split, list[Row]] = {split: [] for split in ("train", *held_out)}
    for key, row in zip(hashes, rows, strict=True):
        splits.get(split_of[key], splits["train"]).append(row)
    return splits
