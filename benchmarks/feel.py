"""How soon commands answer, and whether `predict` needs more memory for more rows.

python benchmarks/feel.py STORE NAME FILE

The rows repeat 30 of FILE's texts, which are scored once in a chunk, so a million take a minute.
"""

import csv
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from commands import timed

from gptclf.data.reader import read_labelled


def seconds(expected: int, *arguments: object) -> float:
    command, times = [sys.executable, "-m", "gptclf", *map(str, arguments)], []
    for _ in range(5):
        started = time.monotonic()
        assert subprocess.run(command, capture_output=True).returncode == expected, command
        times.append(time.monotonic() - started)
    return median(times)


def main(store: str, name: str, file: str, folder: Path) -> None:
    (binary := folder / "binary.csv").write_bytes(bytes(range(256)) * 4000)
    where = "--store", store
    for title, code, *arguments in (
        ("--help", 0, "--help"),
        ("run --help", 0, "run", "--help"),
        ("list", 0, "list", *where),
        ("run, on a binary file", 2, "run", binary, "--store", folder / "store"),
        ("predict, on a binary file", 2, "predict", name, binary, *where),
        ("inspect", 0, "inspect", file),
        ("predict, one text", 0, "predict", name, "--text", "Hello there", *where),
    ):
        print(f"{title}: {seconds(code, *arguments):.2f} s", flush=True)
    texts = [row.text for row in read_labelled(file).rows[:30]]
    for count in (1000, 100_000, 1_000_000):
        with (rows := folder / "rows.csv").open("w", encoding="utf-8", newline="") as out:
            csv.writer(out).writerow(["id", "text"])
            csv.writer(out).writerows(enumerate(islice(cycle(texts), count)))
        found = timed("-m", "gptclf", "predict", name, rows, "--output", folder / "o.csv", *where)
        print(f"predict, {count:,} rows: {found.seconds:.1f} s, {found.memory / 1e9:.2f} GB")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(sys.argv[1], sys.argv[2], sys.argv[3], Path(temporary))
