"""`gptclf run` on data made from a text,label CSV.

python benchmarks/derived.py larger TRAIN TEST TIMES   the rows so many times over
python benchmarks/derived.py rarer DATA LABEL SHARE    LABEL thinned to that share of training
"""

import csv
import random
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from commands import gptclf_run

from gptclf.data.reader import read_labelled
from gptclf.data.splits import assign_splits
from gptclf.records.data import Row

OPENINGS = ["Hi", "Hello", "Hey", "Well", "So", "Okay", "Sorry", "Please", "Right", "Also"]


def save(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((r.text, *r.labels) for r in rows)])
    return path


def larger(folder: Path, train: str, test: str, times: str) -> None:
    """Each copy opens with another word, so that copies share no cached activations."""
    rows = read_labelled(Path(train)).rows
    copies = [Row(f"{word} {r.text}", r.labels) for word in OPENINGS[: int(times)] for r in rows]
    gptclf_run(f"{len(copies):,} rows", save(folder / "rows.csv", copies), "--test", test)


def rarer(folder: Path, data: str, label: str, share: str) -> None:
    """Two tenths of the rows are the test, unthinned, so that recall has enough rows to go by."""
    splits = assign_splits(read_labelled(Path(data)).rows, ["validation", "test"], {}, seed=0)
    rare = [row for row in splits["train"] if label in row.labels]
    common = [row for row in splits["train"] if label not in row.labels]
    count = min(len(rare), round(len(common) * float(share) / (1 - float(share))))
    train = save(folder / "train.csv", common + random.Random(0).sample(rare, count))
    test = save(folder / "test.csv", splits["validation"] + splits["test"])
    run = gptclf_run(f"{count} {label} of {len(common) + count}", train, "--test", test)
    print(run.output["test"]["macro_f1_interval"], run.output["test"]["classes"][label])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"larger": larger, "rarer": rarer}[sys.argv[1]](Path(scratch), *sys.argv[2:])
