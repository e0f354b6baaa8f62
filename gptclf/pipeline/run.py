"""The main job: prepare, fine-tune, gate, promote."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gptclf.config import RunConfig
from gptclf.gate.report import GateReport
from gptclf.model.device import return_free_memory
from gptclf.pipeline.cluster import connected
from gptclf.pipeline.prepare import prepare
from gptclf.progress import SILENT, Reporter
from gptclf.store.live import promote
from gptclf.store.records import Manifest
from gptclf.store.store import Store
from gptclf.store.version import Version

if TYPE_CHECKING:
    from gptclf.pipeline.remote import Workers


@dataclass(frozen=True)
class Outcome:
    store: Store
    version: Version
    manifest: Manifest
    report: GateReport
    promoted: bool


@contextmanager
def on_ray(
    store: Store, version: Version, address: str | None, reporter: Reporter = SILENT
) -> Iterator["Workers"]:
    """Workers for one version, on the cluster at `address` or else on an embedded Ray."""
    reporter.say(f"Connecting to Ray at {address}" if address else "Starting an embedded Ray")
    with connected(address, reporter):
        from gptclf.pipeline.remote import Workers

        yield Workers(store, version, reporter)


def run(config: RunConfig, address: str | None = None, reporter: Reporter = SILENT) -> Outcome:
    store, version, dataset = prepare(config, reporter)
    return_free_memory()  # that of the base, which the workers load for themselves
    with on_ray(store, version, address, reporter) as workers:
        manifest = workers.finetune(dataset)
        report = workers.gate(None, dataset)
    promoted = report.passed and config.promote and promote(store, version, automatic=True)
    return Outcome(store, version, manifest, report, promoted)
