"""Measures the time and the memory of the main job on a large base.

python benchmarks/large_base.py TRAIN TEST [--base ID | --shape 8b] [--rows N] [options of run]

It takes the first rows of both CSV files. `--shape` makes a base with random weights, which answers
no case right, so its suite is cut to the first case of each category.
"""

import argparse
import csv
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import gptclf_run
from shapes import SHAPES, save_random_base

from gptclf.backends import CPU
from gptclf.gate.suite import BUILT_IN
from gptclf.model.checkpoint import weight_files
from gptclf.model.hub import locate_base


def first_rows(source: Path, count: int, target: Path) -> Path:
    with source.open(newline="") as rows, target.open("w", newline="") as file:
        csv.writer(file).writerows(islice(csv.reader(rows), count + 1))
    return target


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--test-rows", type=int, default=300)
    given, options = parser.parse_known_args()
    with TemporaryDirectory() as name:
        folder, base = Path(name), given.base
        if given.shape:
            base, suite = folder / "base", folder / "suite"
            base.mkdir()
            suite.mkdir()
            save_random_base(base, given.shape, CPU)
            for file in BUILT_IN.glob("*.jsonl"):
                (suite / file.name).write_text(file.read_text().splitlines()[0])
            options += ["--suite", str(suite)]
        size = sum(file.stat().st_size for file in weight_files(locate_base(str(base))))
        train = first_rows(given.train, given.rows, folder / "train.csv")
        test = first_rows(given.test, given.test_rows, folder / "test.csv")
        title = f"{given.shape or base}, whose weights are {size / 1e9:.1f} GB"
        result = gptclf_run(title, train, "--test", test, "--base", base, *options).output
        gate = result["gate"]
        print(f"Question 2: {gate['serving']['status']}. Reasons to refuse: {gate['reasons']}")


if __name__ == "__main__":
    main()
