"""The measurements. Every engine gets the same texts, and they take turns."""

import csv
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import timed

from inference.engines import Ours
from inference.results import Command
from inference.worker import Turn, Worker

WARM_UP_TEXTS = 48


def take_turns(
    workers: Mapping[str, Worker], texts: Sequence[str], bulk: bool, seconds: float, turns: int
) -> tuple[dict[str, Turn], dict[str, str]]:
    """On as many of the first texts as the slowest gets through. Also gives the settings."""
    print(f"Timing {'in bulk' if bulk else 'one at a time'}", file=sys.stderr, flush=True)
    spare = texts[-WARM_UP_TEXTS if bulk else -WARM_UP_TEXTS // 8 :]
    slowest = max(sum(worker.turn(spare, bulk).seconds) for worker in workers.values())
    size = max(min(int(seconds / slowest * len(spare)), len(texts)) // turns, 1)
    settings = {name: worker.tune(texts[:size], bulk) for name, worker in workers.items()}
    found = {name: Turn([], []) for name in workers}
    for turn, start in enumerate(range(0, min(size * turns, len(texts)), size)):
        # There and back, so that a steady drift cancels.
        for name in list(workers)[:: -1 if turn % 2 else 1]:
            labels, times = workers[name].turn(texts[start : start + size], bulk)
            found[name].labels.extend(labels)
            found[name].seconds.extend(times)
    return found, settings


def time_command(engine: Ours, texts: Sequence[str]) -> Command:
    first = timed(*engine.command(f"--text={texts[0]}"))
    with TemporaryDirectory() as folder:
        source = Path(folder, "texts.csv")
        with source.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([text] for text in ["text", *texts])
        output = Path(folder, "scored.csv")
        whole = timed(*engine.command(source, "--text-column", "text", "--output", output))
    return Command(
        cold_start=first.seconds, texts=len(texts), seconds=whole.seconds, memory=whole.memory
    )
