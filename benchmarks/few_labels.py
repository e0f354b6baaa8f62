"""Accuracy from the classes' names alone, and what labelling some texts then adds.

python benchmarks/few_labels.py TRAIN TEST [--base ID] [--texts N] [--draws N] [SETTING=VALUE ...]

A sample of TRAIN is the unlabelled texts, and its labels are shown only where a person would have
labelled a text. With --draws, the texts that the first run names are labelled, and then as many
random ones, so many times. Every run is scored on the same sample of TEST.
"""

import argparse
import time
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import gptclf
from gptclf.choices import DEFAULT_BASE
from gptclf.data.reader import read_labelled
from gptclf.job import Outcome

Pairs = list[tuple[str, str]]


def sample(location: str, size: int) -> Pairs:
    rows = [(row.text, row.labels[0]) for row in read_labelled(location).rows]
    return Random(1).sample(rows, min(size, len(rows)))


def run(title: str, labelled: Pairs | None, **settings: Any) -> Outcome:
    started = time.monotonic()
    with TemporaryDirectory() as store:
        done = gptclf.train(labelled, name="trial", store=store, progress=False, **settings)
    scores = done.manifest.evaluation.test
    assert scores
    print(
        f"{title}: accuracy {scores.accuracy:.1%}, macro-F1 {scores.macro_f1:.3f}, calibration "
        f"error {scores.calibration_error:.3f}; {time.monotonic() - started:.0f} s",
        flush=True,
    )
    return done


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--texts", type=int, default=500)
    parser.add_argument("--test-rows", type=int, default=600)
    parser.add_argument("--draws", type=int, default=0)
    given = parser.parse_intermixed_args()
    pool, test = sample(given.train, given.texts), sample(given.test, given.test_rows)
    common = dict(one.split("=", 1) for one in given.settings) | {"base": given.base, "test": test}
    names = sorted({row.labels[0] for row in read_labelled(given.train).rows})
    guessing = common | {"unlabelled": [text for text, _ in pool], "labels": names}
    named = run("No labels", None, **guessing).to_label
    if not given.draws:
        return
    truth = dict(pool)
    run(f"The {len(named)} named texts", [(text, truth[text]) for text in named], **guessing)
    for draw in range(given.draws):
        labelled = Random(draw).sample(pool, len(named))
        run(f"Random texts, draw {draw}", labelled, **guessing)
        run("  the same, with no unlabelled texts", labelled, **common)


if __name__ == "__main__":
    main()
