"""How well `gptclf audit` finds flipped labels, beside cleanlab on MiniLM embeddings.

python benchmarks/wrong_labels.py FILE [--base ID] [--share 0.08] [--seeds 0 1 2] [--time ROWS]

It needs `pip install cleanlab`. The peer follows cleanlab's tutorial: five-fold logistic regression
and `find_label_issues`. A flagged row counts as right only if this script flipped it, so the
file's own wrong labels count against both tools. `--time` instead compares the CPU time of
`gptclf audit` and `gptclf run` on that many rows.
"""

import argparse
import csv
import resource
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any

import numpy as np
from commands import timed
from few_labels import PEER_C, Peer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from gptclf.choices import DEFAULT_BASE
from gptclf.data.reader import read_labelled
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.stages.audit import audit_rows
from gptclf.training.finetune import MAX_TOKENS


def flipped(rows: Sequence[Row], share: float, seed: int) -> tuple[list[Row], set[int]]:
    """Give some rows another label, chosen evenly. Also return their places."""
    pick, labels = Random(seed), sorted({row.labels for row in rows})
    noisy, places = list(rows), pick.sample(range(len(rows)), round(share * len(rows)))
    for at in places:
        noisy[at] = Row(rows[at].text, pick.choice([x for x in labels if x != rows[at].labels]))
    return noisy, set(places)


def by_cleanlab(embeddings: Any, rows: Sequence[Row], penalty: float) -> list[int]:
    from cleanlab.filter import find_label_issues

    labels = np.unique([row.labels[0] for row in rows], return_inverse=True)[1]
    model = LogisticRegression(alpha=1 / penalty, max_iter=400)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    probs = cross_val_predict(model, embeddings, labels, cv=folds, method="predict_proba")
    return list(np.flatnonzero(find_label_issues(labels, probs, n_jobs=1)))


def compare(data: Path, base: str, share: float, seeds: Sequence[int]) -> None:
    file = read_labelled(data)
    embeddings = Peer(MAX_TOKENS).embed(file.rows).numpy()
    results = defaultdict(list)
    for seed in seeds:
        rows, wrong = flipped(file.rows, share, seed)
        ranked = audit_rows(
            replace(file, rows=rows, numbers=range(len(rows))), RunConfig(base=base)
        )
        flags: dict[str, Collection[int]] = {"gptclf": [one.row for one in ranked if one.doubtful]}
        for penalty in (1, PEER_C):  # scikit-learn's default, and one that suits MiniLM
            theirs = flags[f"cleanlab, C={penalty}"] = by_cleanlab(embeddings, rows, penalty)
            flags[f"gptclf, as many as C={penalty}"] = [one.row for one in ranked[: len(theirs)]]
        for name, own in flags.items():
            hits = len(wrong.intersection(own))
            results[name].append((len(own), hits / max(len(own), 1), hits / max(len(wrong), 1)))
    for name, found in results.items():
        count, precision, recall = map(mean, zip(*found, strict=True))
        print(f"{name}: {count:.0f} flagged, precision {precision:.1%}, recall {recall:.1%}")


def compare_time(data: Path, base: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        some = Path(folder, "some.csv")
        with some.open("w", encoding="utf-8", newline="") as file:
            rows = Random(0).sample(read_labelled(data).rows, count)
            csv.writer(file).writerows([("text", "label"), *((r.text, *r.labels) for r in rows)])
        for command in ("audit", "--output", f"{folder}/audit.csv"), ("run", "--store", folder):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            timed("-m", "gptclf", *command, some, "--base", base)
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            print(f"gptclf {command[0]}: {seconds:.0f} CPU-seconds", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--share", type=float, default=0.08)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--time", type=int, metavar="ROWS")
    given = parser.parse_args()
    if given.time:
        compare_time(given.data, given.base, given.time)
    else:
        compare(given.data, given.base, given.share, given.seeds)


if __name__ == "__main__":
    main()
