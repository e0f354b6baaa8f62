"""The third stage: judge a trained version, or weights that were tuned elsewhere."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from gptclf.backends import DTYPES, choose_device, describe_device
from gptclf.choices import Device, OnForgetting
from gptclf.data.dataset import Dataset
from gptclf.errors import DamagedError
from gptclf.gate.baseline import NEAR_TIE, baseline_for
from gptclf.gate.fitness import gather, is_it_fit
from gptclf.gate.foreign import load_tuned
from gptclf.gate.precisions import try_precisions
from gptclf.gate.questions import Examiner
from gptclf.gate.remedies import remedies, remedies_elsewhere
from gptclf.gate.report.page import as_page
from gptclf.gate.suite import Suite, stored_suite
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_classifier, stored_base
from gptclf.model.checkpoint import Base, load_base, locate_base
from gptclf.progress import SILENT, Reporter
from gptclf.records import hash_bytes
from gptclf.records.gate import Baseline, BaseRef, CheckpointReport, Decision, GateReport
from gptclf.store.store import Store, Version


def gate_version(
    store: Store,
    version: Version,
    on_forgetting: OnForgetting | None = None,
    dataset: Dataset | None = None,
    reporter: Reporter = SILENT,
    wanted: Device | None = None,
    base: Base | None = None,
) -> GateReport:
    """Judge the artifact as it is stored, and add the report. Missing evidence is a refusal."""
    plan, artifact = version.plan(), version.artifact_hash()
    on_forgetting = on_forgetting or plan.config.on_forgetting
    device = choose_device(wanted or plan.config.device)
    manifest, trials = None, []
    try:
        suite, baseline = stored_suite(store, plan.suite), store.baseline(plan.baseline)
        engine, manifest = (
            Engine(base or stored_base(store, plan.base), device),
            version.manifest(artifact),
        )
        candidate = load_classifier(version, manifest, engine.base)
        candidate.with_autocast(device, engine.dtype)
        fitness = is_it_fit(gather(store, version, manifest, engine, candidate, dataset, reporter))
    except DamagedError as error:
        decision, advice = Decision(passed=False, reasons=[str(error)]), []
    else:
        examiner = Examiner(engine, suite, baseline, reporter)
        decision = examiner.decide(candidate, on_forgetting, fitness, manifest.probes)
        trials = list(try_precisions(store, version, manifest, engine, dataset))
        named = f"{version.name} {version.number}"
        advice = list(remedies(decision, manifest.spec, manifest.training, named))
    approved = {"fp32", manifest and manifest.training.precision}
    approved.update(trial.precision for trial in trials if trial.approved)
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
        trials=trials,
        checkpoints=manifest.training.epochs if manifest else [],
        chosen_checkpoint=manifest.training.chosen_epoch if manifest else None,
    )
    page = as_page(report, manifest.spec, manifest.evaluation.test) if manifest else as_page(report)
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
    """This needs no store. Question 2 here shows that this machine reproduces the baseline."""
    engine = Engine(load_base(locate_base(base_id)), choose_device(device, strict=True))
    tuned = load_tuned(folder, engine.base)
    baseline = baseline_for(engine, base_id, suite, stored, reporter)
    decision = Examiner(engine, suite, baseline, reporter).decide(tuned)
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
        remedies=list(
            remedies_elsewhere(decision, tuned.tokenizer.hash != engine.base.tokenizer.hash)
        ),
    )
