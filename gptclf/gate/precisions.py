"""Finds the precisions that a classifier may be served in. That never decides whether it passes."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gptclf.backends import native_precisions
from gptclf.choices import Precision
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.gate.fitness import classify_rows
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_classifier, reproduces
from gptclf.progress import SILENT
from gptclf.records.classifier import METHODS
from gptclf.records.data import Row, row_hash
from gptclf.records.gate import Trial
from gptclf.records.training import Prediction
from gptclf.records.version import Manifest
from gptclf.store.store import Store, Version

MIN_ROWS = 100
MAX_LOSS = 0.005  # of accuracy
MAX_CHANGED = 0.02  # of the answers, right or wrong
MAX_SHIFT = 0.01  # of the confidence, on average, so that thresholds and calibration still hold


def try_precision(
    precision: Precision,
    before: Sequence[Prediction],
    classify: Callable[[], Sequence[Prediction]],
    holds: Callable[[], bool],
) -> Trial:
    """`before` is what training made of some validation rows, and `classify` answers them anew.

    `holds` checks whatever else the classifier is bound to.
    """
    if len(before) < MIN_ROWS:
        return Trial(precision=precision, approved=False, rows=len(before))
    pairs = list(zip(before, classify(), strict=True))
    loss = statistics.fmean(old.right - new.right for old, new in pairs)
    changed = statistics.fmean(set(old.chosen) != set(new.chosen) for old, new in pairs)
    shift = statistics.fmean(abs(old.confidence - new.confidence) for old, new in pairs)
    return Trial(
        precision=precision,
        approved=loss <= MAX_LOSS and changed <= MAX_CHANGED and shift <= MAX_SHIFT and holds(),
        rows=len(pairs),
        loss=loss,
        changed=changed,
        shift=shift,
    )


MAX_ROWS, MAX_CHARACTERS = 1000, 100_000  # so that a trial takes seconds


def try_precisions(
    store: Store,
    version: Version,
    manifest: Manifest,
    engine: Engine,
    dataset: Dataset | None,
) -> Iterator[Trial]:
    """fp32 needs no trial, and nor does the precision in which the scores were measured."""
    if dataset is None:  # the rows are gone, and with them any way to know better
        earlier = version.latest_report()
        if earlier and earlier.trials:
            yield from earlier.trials
            return
    known = {one.row: one for one in version.predictions(manifest) if one.split == "validation"}
    by_hash = {row_hash(row.text): row for row in dataset.splits["validation"]} if dataset else {}
    rows: list[Row] = []
    room = MAX_CHARACTERS
    for key in sorted(known.keys() & by_hash.keys())[:MAX_ROWS]:
        if room > 0 or len(rows) < MIN_ROWS:
            rows.append(by_hash[key])
            room -= len(by_hash[key].text)
    before = [known[row_hash(row.text)] for row in rows]
    plan = version.plan()
    pinned = store.pinned(plan.pinned).rows if plan.pinned else []

    def holds(own: Engine, candidate: Classifier) -> bool:
        answers = classify_rows(own, candidate, pinned, "test", SILENT)
        return all(one.right for one in answers) and reproduces(own, candidate, manifest.probes)

    precision: Precision
    for precision in native_precisions(engine.device, METHODS[manifest.spec.method]):
        if precision not in ("fp32", manifest.training.precision):
            own = engine.at(precision)
            candidate = load_classifier(version, manifest, own.base)
            candidate.for_inference(own.device, own.dtype)
            again = partial(classify_rows, own, candidate, rows, "validation", SILENT)
            yield try_precision(precision, before, again, partial(holds, own, candidate))
