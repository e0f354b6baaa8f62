"""The main job, whole and stage by stage. Each way in keeps a record of itself in the store.

Heavy imports wait until the data has been read, so that a bad file is refused at once.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from heapq import nsmallest
from typing import TYPE_CHECKING, Protocol

from gptclf.choices import OnForgetting
from gptclf.cluster.connect import LOCAL, connected
from gptclf.data.dataset import Dataset
from gptclf.errors import InputError, NotComparedError, RefusedError
from gptclf.progress import SILENT, Reporter
from gptclf.records.config import RunConfig, SettledConfig, store_location
from gptclf.records.data import as_lines, row_hash
from gptclf.records.display import as_html
from gptclf.stages.heartbeat import Heartbeat, recorded
from gptclf.stages.inputs import Given, inherit, name_of, read_splits
from gptclf.store.files import files_at

if TYPE_CHECKING:
    from gptclf.model.checkpoint import Base
    from gptclf.records.gate import GateReport
    from gptclf.records.version import Manifest
    from gptclf.stages.prepare import Prepared
    from gptclf.store.store import Store, Version

MAX_GATES = 5  # in one run, while other jobs go on promoting


@dataclass(frozen=True, repr=False)
class Outcome:
    store: Store
    version: Version
    manifest: Manifest
    report: GateReport
    promoted: bool
    to_label: list[str]  # the unlabelled texts that are most worth labelling, the best first

    def __repr__(self) -> str:
        state = "promoted" if self.promoted else "passed" if self.report.passed else "refused"
        test = self.manifest.evaluation.test
        return f"<{self.version}: {state}{f', test accuracy {test.accuracy:.2%}' if test else ''}>"

    def _repr_html_(self) -> str:
        return as_html(repr(self)[1:-1], self.report.reasons, self.manifest.evaluation.test)


class Runner(Protocol):
    """Calls the stage functions for one version, in this process or on Ray's workers."""

    store: Store
    version: Version
    job: Heartbeat
    config: SettledConfig  # the plan's

    def finetune(self, dataset: Dataset) -> None: ...

    def gate(self, on_forgetting: OnForgetting | None, dataset: Dataset | None) -> GateReport: ...


class InProcessRunner:
    def __init__(self, store: Store, version: Version, job: Heartbeat, base: Base | None) -> None:
        """`base` is the version's base, if `prepare` has just loaded it."""
        from gptclf.backends import choose_device

        self.store, self.version, self.job, self.base = store, version, job, base
        self.config = version.plan().config
        self.cuda = choose_device(self.config.device, strict=True).type == "cuda"
        if self.config.device == "auto" and not self.cuda:
            job.say("Falling back to the CPU: CUDA is not available")

    def finetune(self, dataset: Dataset) -> None:
        from gptclf.stages.finetune import finetune_version

        self.job.note_device(self.config.device, cuda=self.cuda)
        self.job.enter("finetune")
        with _stage():
            finetune_version(self.store, self.version, dataset, self.job, base=self.base)

    def gate(self, on_forgetting: OnForgetting | None, dataset: Dataset | None) -> GateReport:
        from gptclf.stages.gate import gate_version

        self.job.enter("gate")
        with _stage():
            return gate_version(
                self.store, self.version, on_forgetting, dataset, self.job, base=self.base
            )


def run(
    config: RunConfig,
    address: str | None = None,
    reporter: Reporter = SILENT,
    given: Given | None = None,
) -> Outcome:
    """Prepare, fine-tune, gate and promote. With no address, it all happens in this process."""
    with _recorded(config, reporter) as job:
        base: Base | None
        store, version, dataset, base = _prepare(config, given, job, trains=address is None)
        if address := _training_address(version, address):
            base = None  # Ray's workers load their own, and may need this one's memory
        with _runner(store, version, address, job, base) as runner:
            manifest = _finetune(runner, dataset)
            report, promoted = _gate_and_promote(runner, dataset)
            return Outcome(store, version, manifest, report, promoted, _to_label(manifest, dataset))


def run_prepare(config: RunConfig, reporter: Reporter = SILENT) -> Prepared:
    with _recorded(config, reporter) as job:
        return _prepare(config, None, job, trains=False)


def run_finetune(
    store: Store, version: Version, address: str | None, reporter: Reporter = SILENT
) -> Manifest:
    from gptclf.gate.suite import stored_suite
    from gptclf.stages.prepare import reread, with_general

    version.require_untrained()
    with recorded(store.folder, version.name, "prepare", reporter) as job:
        job.note(version=version.number)
        plan = version.plan()
        dataset = with_general(reread(version), plan.config, stored_suite(store, plan.suite), job)
        with _runner(store, version, _training_address(version, address), job) as runner:
            return _finetune(runner, dataset)


def run_gate(
    store: Store,
    version: Version,
    on_forgetting: OnForgetting | None,
    address: str | None,
    reporter: Reporter = SILENT,
) -> GateReport:
    from gptclf.stages.prepare import reread

    version.artifact_hash()  # refuses an untrained version before any work
    with recorded(store.folder, version.name, "prepare", reporter) as job:
        job.note(version=version.number)
        try:
            dataset = reread(version)
        except InputError as error:
            dataset = None
            job.say(f"Going by stored answers, with no texts to show: {error}")
        with _runner(store, version, address, job) as runner:
            return _gate(runner, on_forgetting, dataset)


def _recorded(config: RunConfig, reporter: Reporter) -> AbstractContextManager[Heartbeat]:
    return recorded(files_at(store_location(config.store)), name_of(config), "prepare", reporter)


def _prepare(config: RunConfig, given: Given | None, job: Heartbeat, *, trains: bool) -> Prepared:
    config = inherit(config, job)
    files = read_splits(config, given)
    from gptclf.stages.prepare import prepare

    with _stage():
        prepared = prepare(config, job, files, trains_here=trains and config.workers == 1)
    job.note(version=prepared.version.number)
    return prepared


def _finetune(runner: Runner, dataset: Dataset) -> Manifest:
    runner.finetune(dataset)
    manifest = runner.version.manifest()
    # A worker can be given a GPU that torch cannot use, so the artifact has the last word.
    cuda = manifest.training.device_type == "cuda"
    runner.job.note_device(runner.config.device, cuda=cuda)
    return manifest


def _to_label(manifest: Manifest, dataset: Dataset) -> list[str]:
    texts = {row_hash(text): as_lines(text) for text in dataset.unlabelled}
    guessing = manifest.training.guessing
    return [texts[key] for key in guessing.to_label] if guessing else []


def _gate(
    runner: Runner, on_forgetting: OnForgetting | None, dataset: Dataset | None
) -> GateReport:
    from gptclf.gate.precisions import MAX_TEXTS

    if dataset:  # Of the training rows, the gate needs only enough to try a precision on.
        train = nsmallest(MAX_TEXTS, dataset.splits["train"], key=lambda row: row_hash(row.text))
        dataset = replace(dataset, splits=dataset.splits | {"train": train}, general=())
    report = runner.gate(on_forgetting, dataset)
    if not report.passed:
        runner.job.note(exit_code=RefusedError.exit_code)
    return report


def _gate_and_promote(runner: Runner, dataset: Dataset) -> tuple[GateReport, bool]:
    from gptclf.store.live import promote

    for _ in range(MAX_GATES):
        report = _gate(runner, None, dataset)
        if not (report.passed and runner.config.promote):
            return report, False
        runner.job.enter("promote")
        try:
            return report, promote(runner.store, runner.version, automatic=True)
        except NotComparedError as error:
            overtaken = error
            runner.job.say("Another job has promoted a version meanwhile, so the gate runs again")
    raise overtaken


def _training_address(version: Version, address: str | None) -> str | None:
    """Several workers are several processes, which a private Ray starts."""
    return address or (LOCAL if version.plan().config.workers > 1 else None)


@contextmanager
def _runner(
    store: Store,
    version: Version,
    address: str | None,
    job: Heartbeat,
    base: Base | None = None,
) -> Iterator[Runner]:
    if not address:
        yield InProcessRunner(store, version, job, base)
        return
    from gptclf.backends import return_free_memory

    return_free_memory()
    job.enter("wait")
    job.say("Starting a private Ray" if address == LOCAL else f"Connecting to Ray at {address}")
    with connected(address, job):
        from gptclf.cluster.train import RayRunner

        yield RayRunner(store, version, job)


@contextmanager
def _stage() -> Iterator[None]:
    """Ignore a caller's `no_grad`, and afterwards give back the stage's memory, on a GPU too."""
    import torch

    from gptclf.backends import return_free_memory

    with torch.enable_grad():
        yield
    return_free_memory()
