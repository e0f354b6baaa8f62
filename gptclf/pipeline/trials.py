"""Tries a version in each precision that the gate's hardware has."""

from collections.abc import Iterator
from functools import partial

from gptclf.backends import native_precisions
from gptclf.choices import Precision
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.data.reader import Row
from gptclf.data.splits import row_hash
from gptclf.gate.precisions import FEWEST_ROWS, try_precision
from gptclf.gate.report import Trial
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_classifier, reproduces
from gptclf.pipeline.evidence import classify_rows
from gptclf.progress import SILENT
from gptclf.records.classifier import METHODS
from gptclf.store.records import Manifest
from gptclf.store.store import Store
from gptclf.store.version import Version

MOST_ROWS, MOST_CHARACTERS = 1000, 100_000  # so that a trial takes seconds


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
    known = {one.row: one for one in version.predictions(manifest) if one.side == "validation"}
    by_hash = {row_hash(row.text): row for row in dataset.sides["validation"]} if dataset else {}
    rows: list[Row] = []
    room = MOST_CHARACTERS
    for key in sorted(known.keys() & by_hash.keys())[:MOST_ROWS]:
        if room > 0 or len(rows) < FEWEST_ROWS:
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
