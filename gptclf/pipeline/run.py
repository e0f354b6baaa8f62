"""The main job, whole and stage by stage. Each way in keeps a record of itself in the store.

Heavy imports wait until the data has been read, so that a bad file is refused at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gptclf.choices import OnForgetting
from gptclf.data.dataset import Dataset
from gptclf.errors import InputError, NotComparedError, RefusedError
from gptclf.gate.suite import stored_suite
from gptclf.pipeline.heartbeat import Heartbeat, recorded
from gptclf.progress import SILENT, Reporter
from gptclf.records.config import RunConfig, store_location
from gptclf.stages.inheritance import inherit
from gptclf.stages.inputs import Given, name_of, read_sides
from gptclf.store.files import files_at

if TYPE_CHECKING:
    from gptclf.pipeline.remote import Workers
    from gptclf.records.gate import GateReport
    from gptclf.records.version import Manifest
    from gptclf.store.store import Store, Version

Prepared = tuple["Store", "Version", Dataset]

MOST_GATES = 5  # in one run, while other jobs go on promoting


@dataclass(frozen=True, repr=False)
class Outcome:
    store: "Store"
    version: "Version"
    manifest: "Manifest"
    report: "GateReport"
    promoted: bool

    def __repr__(self) -> str:
        state = "promoted" if self.promoted else "passed" if self.report.passed else "refused"
        test = self.manifest.evaluation.test
        return f"<{self.version}: {state}{f', test accuracy {test.accuracy:.2%}' if test else ''}>"


def run(
    config: RunConfig,
    address: str | None = None,
    reporter: Reporter = SILENT,
    given: Given | None = None,
) -> Outcome:
    with (
        _preparing(config, given, reporter) as (job, (store, version, dataset)),
        _on_ray(store, version, address, job) as workers,
    ):
        manifest = workers.finetune(dataset)
        report, promoted = _gate_and_promote(workers, dataset)
        return Outcome(store, version, manifest, report, promoted)


def run_prepare(config: RunConfig, reporter: Reporter = SILENT) -> Prepared:
    with _preparing(config, None, reporter) as (_, prepared):
        return prepared


def run_finetune(
    store: "Store", version: "Version", address: str | None, reporter: Reporter = SILENT
) -> "Manifest":
    from gptclf.stages.prepare import reread, with_general

    version.require_untrained()
    with recorded(store.folder, version.name, "prepare", reporter) as job:
        plan = version.plan()
        dataset = with_general(reread(version), plan.config, stored_suite(store, plan.suite), job)
        with _on_ray(store, version, address, job) as workers:
            return workers.finetune(dataset)


def run_gate(
    store: "Store",
    version: "Version",
    on_forgetting: OnForgetting | None,
    address: str | None,
    reporter: Reporter = SILENT,
) -> "GateReport":
    from gptclf.stages.prepare import reread

    version.artifact_hash()  # an untrained version is refused before Ray starts
    with recorded(store.folder, version.name, "prepare", reporter) as job:
        try:
            dataset = reread(version)
        except InputError as error:
            dataset = None
            job.say(f"Going by stored answers, with no texts to show: {error}")
        with _on_ray(store, version, address, job) as workers:
            return _noted(workers.gate(on_forgetting, dataset), job)


def _gate_and_promote(workers: "Workers", dataset: Dataset) -> tuple["GateReport", bool]:
    from gptclf.store.live import promote

    job, version = workers.job, workers.version
    for _ in range(MOST_GATES):
        report = _noted(workers.gate(None, dataset), job)
        if not (report.passed and workers.config.promote):
            return report, False
        job.enter("promote")
        try:
            return report, promote(workers.store, version, automatic=True)
        except NotComparedError as error:
            overtaken = error
            job.say("Another job has promoted a version meanwhile, so the gate runs again")
    raise overtaken


def _noted(report: "GateReport", job: Heartbeat) -> "GateReport":
    if not report.passed:
        job.note(exit_code=RefusedError.exit_code)
    return report


@contextmanager
def _preparing(
    config: RunConfig, given: Given | None, reporter: Reporter
) -> Iterator[tuple[Heartbeat, Prepared]]:
    files = files_at(store_location(config.store))
    with recorded(files, name_of(config), "prepare", reporter) as job:
        config = inherit(config, job)
        sides = read_sides(config, given)
        from gptclf.stages.prepare import prepare

        prepared = prepare(config, job, sides)
        job.note(version=prepared[1].number)
        yield job, prepared


@contextmanager
def _on_ray(
    store: "Store", version: "Version", address: str | None, job: Heartbeat
) -> Iterator["Workers"]:
    """Workers on the cluster at `address`, or else on an embedded Ray."""
    from gptclf.backends import return_free_memory
    from gptclf.pipeline.cluster import connected

    return_free_memory()  # that of the base, which the workers load for themselves
    job.note(version=version.number)
    job.enter("wait")
    job.say(f"Connecting to Ray at {address}" if address else "Starting an embedded Ray")
    with connected(address, job):
        from gptclf.pipeline.remote import Workers

        yield Workers(store, version, job)
