"""What a worker does for the fine-tune and gate stages. `remote` gets it onto one."""

from datetime import UTC, datetime

import safetensors.torch

from gptclf import __version__
from gptclf.config import OnForgetting
from gptclf.data.dataset import Dataset
from gptclf.errors import DamagedError, GptclfError
from gptclf.gate.questions import decide
from gptclf.gate.replies import NEAR_TIE
from gptclf.gate.report import Decision, GateReport
from gptclf.hashing import hash_bytes, hash_json
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import hash_weights
from gptclf.model.device import choose_device, describe_device
from gptclf.progress import SILENT, Reporter
from gptclf.store.records import Manifest
from gptclf.store.store import Store
from gptclf.store.version import Version
from gptclf.training.checkpoints import Checkpoints
from gptclf.training.finetune import finetune
from gptclf.training.methods import make_settings


def finetune_version(
    store: Store, version: Version, dataset: Dataset, reporter: Reporter = SILENT
) -> Manifest:
    plan = version.plan()
    device = choose_device(plan.config.device, strict=True)
    reporter.say(f"Fine-tuning {version} with {plan.spec.method} on {describe_device(device)}")
    base = store.base(plan.base)
    engine = Engine(base, device)
    settings = make_settings(plan.config, len(dataset.sides["train"]))
    # Named by all that decides the run's course, so that the same command finds it again.
    course: list[object] = [__version__, device.type, plan.base.hash, plan.spec.model_dump()]
    course += [dataset.sides, settings.model_dump(exclude={"target_precision"})]
    checkpoints = Checkpoints(store.scratch(f"{version.name}-{hash_json(course)[:32]}"), reporter)
    classifier, training, evaluation = finetune(
        engine, plan.spec, dataset, settings, reporter, checkpoints
    )
    if hash_weights(base.model) != base.weights_hash:
        raise GptclfError("the base's weights changed during training, so nothing was stored")
    weights = safetensors.torch.save(classifier.cpu().state_dict())
    manifest = Manifest(
        created=datetime.now(UTC),
        base=plan.base,
        spec=classifier.spec,
        weights=hash_bytes(weights),
        training=training,
        evaluation=evaluation,
    )
    version.add_artifact(manifest, weights)
    checkpoints.clear()
    return manifest


def gate_version(
    store: Store,
    version: Version,
    on_forgetting: OnForgetting | None = None,
    reporter: Reporter = SILENT,
) -> GateReport:
    """Judge the artifact as it is stored, and add the report. Missing evidence is a refusal."""
    plan, artifact = version.plan(), version.artifact_hash()
    on_forgetting = on_forgetting or plan.config.on_forgetting
    device = choose_device(plan.config.device)
    try:
        suite, baseline = store.suite(plan.suite), store.baseline(plan.baseline)
        base = store.base(plan.base)
        candidate = version.classifier(version.manifest(artifact), base).to(device)
    except DamagedError as error:
        decision = Decision(passed=False, reasons=[str(error)])
    else:
        decision = decide(Engine(base, device), candidate, suite, baseline, on_forgetting, reporter)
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
    )
    version.add_report(report)
    return report
