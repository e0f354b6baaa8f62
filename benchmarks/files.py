"""Speed and peak memory of reading and writing each format, on small and large files.

python benchmarks/files.py [ROWS...]      by default 1,000 and 1,000,000 rows
"""

import csv
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from gptclf.data.reader import SAMPLE, read_labelled
from gptclf.data.texts import open_texts
from gptclf.data.writers import writing
from gptclf.records.config import Reading

FORMATS = ["csv", "tsv", "csv.gz", "jsonl", "json", "parquet", "xlsx"]


def write(seed: Path, path: Path) -> None:
    """Includes reading the rows from a CSV."""
    with open_texts(seed, Reading()) as texts, writing(path, texts, {"confidence": float}) as put:
        for _, cells in texts:
            put([*cells, 0.9876])


def stream(_: Path, path: Path) -> None:
    with open_texts(path, Reading()) as texts:
        assert sum(1 for _ in texts) == texts.count


def labelled(_: Path, path: Path) -> None:
    read_labelled(path)


def measured(task: Callable[[Path, Path], None], seed: Path, path: Path) -> str:
    """In CPU seconds, which other work on the machine affects the least."""
    start = time.process_time()
    task(seed, path)
    per_megabyte = 1e6 if sys.platform == "darwin" else 1e3
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_megabyte
    return f"{time.process_time() - start:.2f} s, {peak:.0f} MB"


def main(sizes: list[int]) -> None:
    sample = read_labelled(SAMPLE).rows
    print("| Rows | Format | Write | Stream texts | Read labelled |\n|---|---|---|---|---|")
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        seed = Path(folder, "seed.csv")
        for size in sizes:
            with seed.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["id", "text", "label"])
                for n in range(size):
                    row = sample[n % len(sample)]
                    writer.writerow([n, f"{row.text} {n}", *row.labels])
            for extension in FORMATS:
                path = Path(folder, f"rows.{extension}")
                tasks = (
                    pool.submit(measured, task, seed, path) for task in (write, stream, labelled)
                )
                figures = " | ".join(task.result() for task in tasks)
                print(f"| {size:,} | {extension} | {figures} |", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [1_000, 1_000_000])
