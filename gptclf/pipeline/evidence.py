"""Gathers what question 3 needs from the store, classifying only the rows with no stored answer."""

from collections.abc import Sequence

from gptclf.data.dataset import Dataset
from gptclf.data.reader import Row
from gptclf.data.splits import SIDES, Side, row_hash
from gptclf.errors import DamagedError
from gptclf.gate.fitness import Evidence, Rival
from gptclf.inference.engine import Engine
from gptclf.model.classifier import Classifier
from gptclf.progress import Reporter
from gptclf.store.live import live
from gptclf.store.records import Manifest
from gptclf.store.store import Store
from gptclf.store.version import Version
from gptclf.text import as_lines
from gptclf.training.evaluation import predictions
from gptclf.training.records import Prediction


def gather(
    store: Store,
    version: Version,
    manifest: Manifest,
    engine: Engine,
    candidate: Classifier,
    dataset: Dataset | None,
    reporter: Reporter,
) -> Evidence:
    """`dataset` is None if the version's files can no longer be read as they were."""

    def answers(
        version: Version, manifest: Manifest, classifier: Classifier | None = None
    ) -> list[Prediction]:
        known = version.predictions(manifest)
        done = {one.row for one in known}.union(version.assignments().rows["train"])
        missing = {side: [r for key, r in held_out[side] if key not in done] for side in held_out}
        if not any(missing.values()):
            return known
        same = manifest.base.hash == engine.base.hash
        own = engine if same else Engine(store.base(manifest.base), engine.device)
        classifier = classifier or version.classifier(manifest, own.base).to(own.device)
        for side, rows in missing.items():
            known += classify_rows(own, classifier, rows, side, reporter)
        return known

    plan = version.plan()
    held_out = {
        side: [(row_hash(row.text), row) for row in dataset.sides[side]] if dataset else []
        for side in SIDES[1:]
    }
    rival = None
    if (pointer := live(store, version.name)) and pointer.version != version.number:
        try:
            other = store.version(version.name, pointer.version)
            theirs = other.manifest()
            obstacle = None if dataset else "the data files have changed or are gone"
            rival = Rival(other.number, theirs.spec, answers(other, theirs), obstacle)
        except DamagedError as error:
            rival = Rival(pointer.version, obstacle=str(error))
    pinned = store.pinned(plan.pinned).rows if plan.pinned else []
    texts = {key: as_lines(row.text) for rows in held_out.values() for key, row in rows}
    texts |= {row_hash(row.text): as_lines(row.text) for row in pinned}
    return Evidence(
        spec=manifest.spec,
        evaluation=manifest.evaluation,
        predictions=answers(version, manifest, candidate),
        minimums=plan.minimums,
        pinned=classify_rows(engine, candidate, pinned, "test", reporter),
        rival=rival,
        texts=texts if plan.config.examples else {},
    )


def classify_rows(
    engine: Engine, classifier: Classifier, rows: Sequence[Row], side: Side, reporter: Reporter
) -> list[Prediction]:
    texts = [engine.encode(classifier, row.text).tokens for row in rows]
    return predictions(classifier.spec, rows, engine.classify(classifier, texts, reporter), side)
