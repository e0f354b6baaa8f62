"""The third stage: judge a trained version, or weights that were tuned elsewhere."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from gptclf.backends import DTYPES, choose_device, describe_device, native_precisions
from gptclf.choices import Device, OnForgetting
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.errors import DamagedError
from gptclf.gate.baseline import NEAR_TIE, baseline_for
from gptclf.gate.fitness import FitnessInputs, LiveVersion, is_it_fit
from gptclf.gate.foreign import load_tuned
from gptclf.gate.mistakes import with_word_weights
from gptclf.gate.precisions import MIN_TEXTS, check_precision, trial_texts
from gptclf.gate.questions import Examiner
from gptclf.gate.remedies import remedies, remedies_elsewhere
from gptclf.gate.report.page import as_page
from gptclf.gate.suite import Suite, stored_suite
from gptclf.inference.engine import Engine, may_copy
from gptclf.inference.load import load_classifier, load_for_inference, reproduces, stored_base
from gptclf.model.checkpoint import Base, load_base
from gptclf.model.hub import locate_base
from gptclf.progress import SILENT, Reporter
from gptclf.records import hash_bytes
from gptclf.records.data import SPLITS, Row, Split, as_lines, row_hash
from gptclf.records.gate import (
    Baseline,
    BaseRef,
    CheckpointReport,
    Decision,
    GateReport,
    PrecisionCheck,
)
from gptclf.records.training import Prediction
from gptclf.records.version import Manifest
from gptclf.store.live import live
from gptclf.store.store import Store, Version
from gptclf.training.metrics import predictions


def gate_version(
    store: Store,
    version: Version,
    on_forgetting: OnForgetting | None = None,
    dataset: Dataset | None = None,
    reporter: Reporter = SILENT,
    wanted: Device | None = None,
    base: Base | None = None,
) -> GateReport:
    """Judge the artifact as it is stored, and add the report. A damaged file is a refusal.

    `dataset` is None if the version's files can no longer be read as they were.
    """
    plan, artifact = version.plan(), version.artifact_hash()
    on_forgetting = on_forgetting or plan.config.on_forgetting
    device = choose_device(wanted or plan.config.device)
    manifest, checks = None, []
    try:
        suite, baseline = stored_suite(store, plan.suite), store.baseline(plan.baseline)
        engine = Engine(base or stored_base(store, plan.base, device), device)
        manifest = version.manifest(artifact)
        candidate = _Candidate(store, version, manifest, engine, dataset, reporter)
        fitness = is_it_fit(candidate.fitness_inputs())
        test = dataset.splits["test"] if dataset else []
        fitness = with_word_weights(fitness, engine, candidate.classifier, test)
    except DamagedError as error:
        decision, advice = Decision(passed=False, reasons=[str(error)]), []
    else:
        examiner = Examiner(engine, suite, baseline, reporter)
        decision = examiner.decide(candidate.classifier, on_forgetting, fitness, manifest.probes)
        checks = list(candidate.check_precisions())
        named = f"{version.name} {version.number}"
        advice = list(remedies(decision, manifest.spec, manifest.training, named))
    approved = {"fp32", manifest and manifest.training.precision}
    approved.update(check.precision for check in checks if check.approved)
    report = GateReport(
        **dict(decision),
        name=version.name,
        version=version.number,
        artifact=artifact,
        base=plan.base,
        suite=plan.suite,
        baseline=plan.baseline,
        on_forgetting=on_forgetting,
        near_tie_margin=NEAR_TIE,
        device=describe_device(device),
        created=datetime.now(UTC),
        remedies=advice,
        precisions=[precision for precision in DTYPES if precision in approved],
        trials=checks,
        checkpoints=manifest.training.epochs if manifest else [],
        chosen_checkpoint=manifest.training.chosen_epoch if manifest else None,
    )
    page = as_page(report, manifest.spec, manifest.evaluation) if manifest else as_page(report)
    version.add_report(report, page)
    return report


def gate_checkpoint(
    folder: Path,
    base_id: str,
    suite: Suite,
    stored: Sequence[Baseline] = (),
    device: Device = "auto",
    reporter: Reporter = SILENT,
) -> CheckpointReport:
    """Judge weights with no store. Question 2 shows that this machine reproduces the baseline."""
    chosen = choose_device(device, strict=True)
    engine = Engine(load_base(locate_base(base_id), chosen), chosen)
    tuned = load_tuned(folder, engine.base)
    if tuned.hash != engine.base.hash:
        suite = suite.widened(chat=bool(engine.base.tokenizer.chat_template))
    baseline = baseline_for(engine, base_id, suite, stored, reporter)
    decision = Examiner(engine, suite, baseline, reporter).decide(tuned)
    other_tokenizer = tuned.tokenizer.hash != engine.base.tokenizer.hash
    return CheckpointReport(
        **dict(decision),
        checkpoint=str(folder),
        artifact=tuned.hash,
        base=BaseRef(id=base_id, hash=engine.base.hash),
        suite=suite.hash,
        baseline=hash_bytes(baseline.to_bytes()),
        near_tie_margin=NEAR_TIE,
        device=describe_device(engine.device),
        created=datetime.now(UTC),
        remedies=list(remedies_elsewhere(decision, other_tokenizer)),
    )


class _Candidate:
    """Runs a stored version, and the live one, on the rows by which question 3 judges them."""

    def __init__(
        self,
        store: Store,
        version: Version,
        manifest: Manifest,
        engine: Engine,
        dataset: Dataset | None,
        reporter: Reporter,
    ) -> None:
        self.store, self.version, self.manifest = store, version, manifest
        self.engine, self.dataset, self.reporter = engine, dataset, reporter
        self.classifier = load_classifier(version, manifest, engine.base)
        self.classifier.with_autocast(engine.device, engine.dtype)
        self.plan = version.plan()
        self.pinned = store.pinned(self.plan.pinned).rows if self.plan.pinned else []
        self.held_out = {split: dataset.scored(split) if dataset else [] for split in SPLITS[1:]}
        self.corrected = version.assignments().corrected

    def fitness_inputs(self) -> FitnessInputs:
        corrections = self.dataset.corrections if self.dataset else []
        rows = [*self.held_out["validation"], *self.held_out["test"], *self.pinned, *corrections]
        texts = {row_hash(row.text): as_lines(row.text) for row in rows}
        return FitnessInputs(
            spec=self.manifest.spec,
            evaluation=self.manifest.evaluation,
            live_version=self._live_version(),
            predictions=self._predictions(self.version, self.manifest, self.classifier),
            minimums=self.plan.minimums,
            pinned=_classify(self.engine, self.classifier, self.pinned, "test", self.reporter),
            texts=texts if self.plan.config.examples else {},
            rename=self.plan.config.rename,
            corrected=self.corrected,
            corrections=_classify(
                self.engine, self.classifier, corrections, "train", self.reporter
            ),
        )

    def check_precisions(self) -> Iterator[PrecisionCheck]:
        """Check each precision of this device, but for fp32 and the one that training used."""
        # Once the rows are gone, so is any way to know better than the last report.
        if not self.dataset and (earlier := self.version.latest_report()) and earlier.trials:
            yield from earlier.trials
            return
        texts = trial_texts(self.dataset) if self.dataset else []
        tokens = cache(lambda: [self.engine.encode(self.classifier, one).tokens for one in texts])
        before = cache(lambda: self.engine.classify(self.classifier, tokens()))
        for precision in native_precisions(self.engine.device, self.classifier.method):
            if precision in ("fp32", self.manifest.training.precision):
                continue
            if precision == "int8" and not may_copy(self.engine.base.model.config):
                continue
            if len(texts) < MIN_TEXTS:
                yield PrecisionCheck(precision=precision, approved=False, rows=len(texts))
                continue
            engine = self.engine.at(precision)
            classifier = load_classifier(self.version, self.manifest, engine.base)
            classifier.for_inference(engine.device, engine.dtype)
            after = engine.classify(classifier, tokens())
            holds = all(one.right for one in _classify(engine, classifier, self.pinned, "test"))
            holds = holds and reproduces(engine, classifier, self.manifest.probes)
            check = check_precision(precision, classifier.task, before(), after, holds)
            coarse = precision == "int8" and engine.backend.int8_is_coarse
            yield check.model_copy(update={"coarse": coarse})

    def _live_version(self) -> LiveVersion | None:
        pointer = live(self.store, self.version.name)
        if not pointer or pointer.version == self.version.number:
            return None
        try:
            other = self.store.version(self.version.name, pointer.version)
            theirs = other.manifest()
            obstacle = None if self.dataset else "the data files have changed or are gone"
            return LiveVersion(
                other.number, theirs.spec, self._predictions(other, theirs), obstacle
            )
        except DamagedError as error:
            return LiveVersion(pointer.version, obstacle=str(error))

    def _predictions(
        self, version: Version, manifest: Manifest, classifier: Classifier | None = None
    ) -> list[Prediction]:
        """Return a version's stored predictions, and new ones for held-out rows new to it."""
        known = version.predictions(manifest)
        # People correct what the live version got wrong, so those rows are no fair test of it.
        done = {one.row for one in known}.union(version.assignments().rows["train"], self.corrected)
        missing = {
            split: [row for row in rows if row_hash(row.text) not in done]
            for split, rows in self.held_out.items()
        }
        if not any(missing.values()):
            return known
        engine = self.engine
        if manifest.base.hash != engine.base.hash:
            engine = Engine(stored_base(self.store, manifest.base, engine.device), engine.device)
        classifier = classifier or load_for_inference(version, manifest, engine)
        for split, rows in missing.items():
            known += _classify(engine, classifier, rows, split, self.reporter)
        return known


def _classify(
    engine: Engine,
    classifier: Classifier,
    rows: Sequence[Row],
    split: Split,
    reporter: Reporter = SILENT,
) -> list[Prediction]:
    texts = [engine.encode(classifier, row.text).tokens for row in rows]
    return predictions(classifier.task, rows, engine.classify(classifier, texts, reporter), split)
