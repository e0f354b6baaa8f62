"""Runs fine-tuning on Ray Train and the gate as a Ray task, on whichever Ray is connected."""

import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.train import RunConfig, WorkerGroupError
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from gptclf.config import OnForgetting
from gptclf.data.dataset import Dataset
from gptclf.errors import GptclfError
from gptclf.gate.report import GateReport
from gptclf.pipeline import stages
from gptclf.pipeline.relay import Relay, RelayReporter
from gptclf.pipeline.resources import use_threads, worker_resources
from gptclf.progress import Reporter
from gptclf.store.records import Manifest
from gptclf.store.store import Store
from gptclf.store.version import Version

Result = TypeVar("Result")


class _Trainer(DataParallelTrainer):
    """Not TorchTrainer, whose process group listens on every interface, even for one worker."""

    def _create_default_callbacks(self) -> list[Any]:
        # Each starts a process that this job has no use for. The cleaner also needs Ray's
        # dashboard, and without it holds up the end of training by a minute.
        unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in unused]


class Workers:
    """One worker at a time, on a GPU if the cluster has one, with its progress shown here."""

    def __init__(self, store: Store, version: Version, reporter: Reporter) -> None:
        self.store = store
        self.version = version
        self.reporter = reporter
        self.resources = worker_resources(version.plan().config.device)
        self.relay: Any = ray.remote(Relay).options(num_cpus=0).remote()

    def finetune(self, dataset: Dataset) -> Manifest:
        work = self._on_worker(stages.finetune_version, dataset)
        # A new name each time: Ray Train silently resumes a run whose name it has seen.
        scratch = Path(tempfile.mkdtemp())
        trainer = _Trainer(
            lambda: work(),
            scaling_config=ScalingConfig(
                num_workers=1, use_gpu="GPU" in self.resources, resources_per_worker=self.resources
            ),
            run_config=RunConfig(
                name=scratch.name,
                storage_path=str(scratch.parent),
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=2),
            ),
        )
        try:
            self._relaying(trainer.fit)
        except WorkerGroupError as error:
            for cause in error.worker_failures.values():
                if isinstance(cause, GptclfError):
                    raise cause from None
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return self.version.manifest()

    def gate(self, on_forgetting: OnForgetting | None, dataset: Dataset | None) -> GateReport:
        work = self._on_worker(stages.gate_version, on_forgetting, dataset)
        task = ray.remote(lambda: work()).options(
            name="gate", num_cpus=self.resources["CPU"], num_gpus=self.resources.get("GPU", 0)
        )
        try:
            return self._relaying(lambda: ray.get(task.remote()))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, GptclfError):
                raise error.cause from None
            raise

    def _on_worker(self, stage: Callable[..., Result], *arguments: object) -> Callable[[], Result]:
        bound = partial(stage, self.store, self.version, *arguments, RelayReporter(self.relay))
        cpus = int(self.resources["CPU"])

        def work() -> Result:
            use_threads(cpus)
            return bound()

        return work

    def _relaying(self, wait: Callable[[], Result]) -> Result:
        """Wait in another thread, where Ray Train cannot turn Ctrl-C into exit code 0."""
        outcome: Future[Result] = Future()

        def settle() -> None:
            try:
                outcome.set_result(wait())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=settle, daemon=True).start()
        while True:
            with suppress(TimeoutError):
                outcome.exception(timeout=0.2)
            done = outcome.done()
            for method, arguments in ray.get(self.relay.take.remote()):
                getattr(self.reporter, method)(*arguments)
            if done:
                return outcome.result()
