"""Training and prediction beside another checkout of gptclf, in turns, through public interfaces.

python benchmarks/releases.py OTHER_CHECKOUT TRAIN TEST [METHOD...]

Each checkout trains on the same rows, without early exits, and classifies with its own version.
"""

import csv
import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gptclf.data.reader import read_labelled

CLASSES = 10
ROWS = {"readout": 1000, "last-block": 1000, "lora": 500, "full": 500}
BULK, ALONE, ROUNDS = 300, 40, 3  # the best round counts
PREDICT = f"""
import json, sys, time
import gptclf
predictor, texts = gptclf.load(sys.argv[1], store=sys.argv[2]), json.loads(sys.argv[3])
def rate(batches):
    started = time.perf_counter()
    for batch in batches:
        predictor.predict(batch)
    return sum(map(len, batches)) / (time.perf_counter() - started)
ways = [texts], [[text] for text in texts[:{ALONE}]]
print(json.dumps([max(rate(way) for _ in range({ROUNDS})) for way in ways]))
"""


def python_in(checkout: Path, *arguments: object) -> Any:
    command, env = [sys.executable, *map(str, arguments)], {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, cwd=checkout, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def main(other: str, train: str, test: str, *methods: str, folder: Path) -> None:
    by_label = defaultdict(list)
    for row in read_labelled(train).rows:
        by_label[row.labels].append([row.text, *row.labels])
    rows = [row for own in list(by_label.values())[:CLASSES] for row in own]
    random.Random(0).shuffle(rows)
    texts = [row.text for row in random.Random(0).sample(read_labelled(test).rows, BULK)]
    checkouts = {"other": Path(other).resolve(), "this": Path(__file__).resolve().parents[1]}
    print("| Method | Checkout | Whole run | Training | In bulk | One at a time |")
    for method in methods or ROWS:
        with (data := folder / "rows.csv").open("w", encoding="utf-8", newline="") as out:
            csv.writer(out).writerows([["text", "label"], *rows[: ROWS[method]]])
        options = ["--name", method, "--method", method, "--no-early-exit", "--json"]
        if method != "readout":
            options += ["--epochs", "1", "--on-forgetting", "route"]
        for title, checkout in checkouts.items():
            store, started = folder / title, time.monotonic()
            run = python_in(checkout, "-m", "gptclf", "run", data, "--store", store, *options)
            whole = time.monotonic() - started
            bulk, alone = python_in(checkout, "-c", PREDICT, method, store, json.dumps(texts))
            times = f"{whole:.1f} s | {run['training']['seconds']:.1f} s"
            print(f"| {method} | {title} | {times} | {bulk:.0f}/s | {alone:.1f}/s |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(*sys.argv[1:], folder=Path(temporary))
