"""The second stage: train a prepared version, and store its artifact."""

from datetime import UTC, datetime
from mmap import ACCESS_READ, mmap
from pathlib import Path
from tempfile import NamedTemporaryFile

import safetensors.torch
from safetensors import SafetensorError

from gptclf import __version__
from gptclf.backends import choose_device, describe_device
from gptclf.choices import Device
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.errors import GptclfError
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import stored_suite
from gptclf.inference.engine import Engine
from gptclf.inference.load import record_probes, stored_base
from gptclf.model.checkpoint import Base, checksums
from gptclf.progress import SILENT, Reporter
from gptclf.records import hash_bytes, hash_json
from gptclf.records.version import Manifest, Predictions
from gptclf.store.store import Store, Version
from gptclf.training.checkpoints import Checkpoints
from gptclf.training.distributed import ONE_WORKER, WorkerGroup
from gptclf.training.few_shot import FewShotTrainer
from gptclf.training.finetune import Trainer, make_settings
from gptclf.training.loop import as_tokens
from gptclf.training.memory import require_room


def finetune_version(
    store: Store,
    version: Version,
    dataset: Dataset,
    reporter: Reporter = SILENT,
    wanted: Device | None = None,
    workers: WorkerGroup = ONE_WORKER,
    base: Base | None = None,
) -> None:
    """Add the artifact. `wanted` replaces the plan's device. `base` is its base, if loaded."""
    plan = version.plan()
    device = choose_device(wanted or plan.config.device, strict=True)
    where = describe_device(device)
    if workers.size > 1:
        where = f"{workers.size} workers, each on {where}"
    reporter.say(f"Fine-tuning {version} with {plan.spec.method} on {where}")
    if base is None:  # or else `prepare` has just seen that there is room
        base = stored_base(store, plan.base, device)
        require_room(base, plan.config, dataset, device, reporter)
    engine = Engine(base, device)
    suite, baseline = stored_suite(store, plan.suite), store.baseline(plan.baseline)
    examiner = Examiner(engine, suite, baseline, reporter)
    settings = make_settings(plan.config, len(dataset.splits["train"]), plan.spec.method)
    general = [as_tokens(row, base) for row in dataset.general]
    # Named by all that decides the run's course, so that the same command finds it again.
    identity: list[object] = [__version__, device.type, plan.base.hash, plan.spec.model_dump()]
    identity += [dataset.splits, settings.model_dump(exclude={"target_precision"})]
    identity += [general, plan.suite, workers.size]
    scratch = f"scratch/{version.name}-{hash_json(identity)[:32]}"
    checkpoints = Checkpoints(store.folder, scratch, reporter)
    trainer = (FewShotTrainer if dataset.few_shot else Trainer)(
        engine, settings, reporter, checkpoints, examiner.checkpoint, general, workers
    )
    untouched = checksums(engine.base.model)
    trained = trainer.train(plan.spec, dataset)
    if not workers.is_rank_zero:
        return
    if checksums(engine.base.model) != untouched:
        raise GptclfError("the base's weights changed during training, so nothing was stored")
    probes = record_probes(engine, trained.classifier)
    predictions = Predictions(rows=trained.predictions).to_bytes()
    weights = _serialized(trained.classifier)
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


def _serialized(classifier: Classifier) -> mmap:
    """Return its weights' bytes from a file, since those of `full` are as large as a model."""
    with NamedTemporaryFile(prefix="gptclf-") as named:
        try:
            safetensors.torch.save_file(classifier.cpu().state_dict(), named.name)
        except SafetensorError as error:
            raise GptclfError(f"cannot write the weights to {named.name}: {error}") from None
        with Path(named.name).open("rb") as file:
            return mmap(file.fileno(), 0, access=ACCESS_READ)  # which outlives the file's name
