"""What a worker does for the fine-tune and gate stages. `remote` gets it onto one."""

from datetime import UTC, datetime

import safetensors.torch

from gptclf import __version__
from gptclf.backends import DTYPES, choose_device, describe_device
from gptclf.choices import Device, OnForgetting
from gptclf.data.dataset import Dataset
from gptclf.errors import DamagedError, GptclfError
from gptclf.gate.fitness import is_it_fit
from gptclf.gate.questions import Examiner
from gptclf.gate.remedies import remedies
from gptclf.gate.replies import NEAR_TIE
from gptclf.gate.report import Decision, GateReport
from gptclf.hashing import hash_bytes, hash_json
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_classifier, record_probes
from gptclf.model.checkpoint import hash_weights
from gptclf.pipeline.evidence import gather
from gptclf.pipeline.trials import try_precisions
from gptclf.progress import SILENT, Reporter
from gptclf.reports.page import as_page
from gptclf.store.records import Manifest, Predictions
from gptclf.store.store import Store
from gptclf.store.version import Version
from gptclf.training.checkpoints import Checkpoints
from gptclf.training.defaults import make_settings
from gptclf.training.distributed import ONE_WORKER, WorkerGroup
from gptclf.training.finetune import Trainer


def finetune_version(
    store: Store,
    version: Version,
    dataset: Dataset,
    reporter: Reporter = SILENT,
    wanted: Device | None = None,
    team: WorkerGroup = ONE_WORKER,
) -> None:
    """Add the artifact. `wanted` takes the place of the plan's device."""
    plan = version.plan()
    device = choose_device(wanted or plan.config.device, strict=True)
    where = f"{team.size} workers, each on " * (team.size > 1) + describe_device(device)
    reporter.say(f"Fine-tuning {version} with {plan.spec.method} on {where}")
    base = store.base(plan.base)
    engine = Engine(base, device)
    examiner = Examiner(engine, store.suite(plan.suite), store.baseline(plan.baseline), reporter)
    settings = make_settings(plan.config, len(dataset.sides["train"]))
    general = [row.whole(base.tokenizer, base.model.config.context) for row in dataset.general]
    # Named by all that decides the run's course, so that the same command finds it again.
    course: list[object] = [__version__, device.type, plan.base.hash, plan.spec.model_dump()]
    course += [dataset.sides, settings.model_dump(exclude={"target_precision"})]
    course += [general, plan.suite, team.size]
    checkpoints = Checkpoints(
        store.folder, f"scratch/{version.name}-{hash_json(course)[:32]}", reporter
    )
    trainer = Trainer(engine, settings, reporter, checkpoints, examiner.checkpoint, general, team)
    trained = trainer.train(plan.spec, dataset)
    if not team.is_rank_zero:
        return
    if hash_weights(base.model) != base.weights_hash:
        raise GptclfError("the base's weights changed during training, so nothing was stored")
    probes = record_probes(engine, trained.classifier)
    weights = safetensors.torch.save(trained.classifier.cpu().state_dict())
    predictions = Predictions(rows=trained.predictions).to_bytes()
    manifest = Manifest(
        created=datetime.now(UTC),
        base=plan.base,
        spec=trained.classifier.spec,
        weights=hash_bytes(weights),
        predictions=hash_bytes(predictions),
        probes=probes,
        training=trained.training,
        evaluation=trained.evaluation,
    )
    version.add_artifact(manifest, weights, predictions)
    checkpoints.clear()


def gate_version(
    store: Store,
    version: Version,
    on_forgetting: OnForgetting | None = None,
    dataset: Dataset | None = None,
    reporter: Reporter = SILENT,
    wanted: Device | None = None,
) -> GateReport:
    """Judge the artifact as it is stored, and add the report. Missing evidence is a refusal."""
    plan, artifact = version.plan(), version.artifact_hash()
    on_forgetting = on_forgetting or plan.config.on_forgetting
    device = choose_device(wanted or plan.config.device)
    manifest, trials = None, []
    try:
        suite, baseline = store.suite(plan.suite), store.baseline(plan.baseline)
        engine, manifest = Engine(store.base(plan.base), device), version.manifest(artifact)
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
