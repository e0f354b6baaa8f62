"""Runs fine-tuning on Ray Train and the gate as a Ray task, on whichever Ray is connected."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import ray
import torch
from ray.train import ControllerError, RunConfig, WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from gptclf import stages
from gptclf.choices import Device, OnForgetting
from gptclf.data.dataset import Dataset
from gptclf.errors import GptclfError, LostWorkerError, UnreachableError
from gptclf.pipeline import janitor
from gptclf.pipeline.heartbeat import Heartbeat
from gptclf.pipeline.relay import Relaying
from gptclf.pipeline.rendezvous import join_team
from gptclf.pipeline.resources import RESTARTS, Room, find_room, use_threads
from gptclf.progress import SILENT, Reporter
from gptclf.records.gate import GateReport
from gptclf.records.version import Manifest
from gptclf.store.store import Store, Version

Result = TypeVar("Result")

_LOSSES = (
    LostWorkerError,
    UnreachableError,
    WorkerHealthCheckFailedError,
    ControllerError,  # as when another job takes the room first
    ray.exceptions.RayActorError,
)


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Each starts a process that this job has no use for. The cleaner also needs Ray's
        # dashboard, and without it holds up the end of training by a minute.
        unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in unused]


class Workers:
    """For one version, with their progress shown here."""

    def __init__(self, store: Store, version: Version, job: Heartbeat) -> None:
        self.store = store
        self.version = version
        self.job = job
        self.config = version.plan().config
        self.device: Device = self.config.device  # "cpu" once training has fallen back
        self.relay = Relaying(job)

    def finetune(self, dataset: Dataset) -> Manifest:
        restarts = 0
        while not self.version.trained:
            try:
                self._train(dataset)
            except _LOSSES as error:
                cause = str(error).strip().partition("\n")[0]
                if (restarts := restarts + 1) > RESTARTS:
                    raise GptclfError(
                        f"training lost a worker {restarts} times, perhaps for lack of memory. "
                        f"The same command resumes it. The last cause: {cause}"
                    ) from None
                self.job.say(f"Restarting from the last checkpoint ({restarts}): {cause}")
        manifest = self.version.manifest()
        self._note_device(cuda=manifest.training.device.startswith("CUDA"))
        return manifest

    def gate(self, on_forgetting: OnForgetting | None, dataset: Dataset | None) -> GateReport:
        room = self._find_room(1)
        self.job.enter("gate")
        work = self._on_worker(partial(stages.gate_version, on_forgetting=on_forgetting), room)
        task = ray.remote(lambda: work(dataset=dataset))
        task = task.options(name="gate", num_cpus=room.cpus, num_gpus=room.gpus)
        return self.relay.during(lambda: ray.get(task.remote()))

    def _train(self, dataset: Dataset) -> None:
        room = self._find_room(self.config.workers)
        self._note_device(cuda=room.gpus > 0)
        self.job.enter("finetune")
        work = self._on_worker(partial(_finetune, dataset=dataset), room)
        scaling = ScalingConfig(
            num_workers=self.config.workers,
            use_gpu=room.gpus > 0,
            resources_per_worker=room.resources,
        )
        # Checkpoints go to the store, where any later job finds them. This folder gets none.
        within = os.environ.get(janitor.TAG)  # an embedded Ray's, which not even a kill leaves
        with tempfile.TemporaryDirectory(dir=within, ignore_cleanup_errors=True) as folder:
            once = FailureConfig(max_failures=0, controller_failure_limit=1)
            settings = RunConfig(storage_path=folder, failure_config=once)
            trainer = _Trainer(lambda: work(), scaling_config=scaling, run_config=settings)
            try:
                self.relay.during(trainer.fit)
            except WorkerGroupError as error:
                causes = sorted(
                    error.worker_failures.values(), key=lambda c: isinstance(c, _LOSSES)
                )
                if isinstance(causes[0], (GptclfError, *_LOSSES)):
                    raise causes[0] from None
                raise

    def _find_room(self, workers: int) -> Room:
        self.job.enter("wait")
        room = find_room(self.device, workers, self.config.gpu_wait, self.job)
        if not room.gpus:
            self.device = "cpu"
        return room

    def _note_device(self, *, cuda: bool) -> None:
        fallback = not cuda and self.config.device == "auto"
        self.job.note(device="cuda" if cuda else "cpu", fallback=fallback)

    def _on_worker(self, stage: Callable[..., Result], room: Room) -> Callable[..., Result]:
        store, version, device, reporter = (
            self.store,
            self.version,
            self.device,
            self.relay.reporter,
        )

        def work(**arguments: object) -> Result:
            use_threads(room.cpus)
            version.require_in_sight()
            return stage(store, version, reporter=reporter, wanted=device, **arguments)

        return work


def _finetune(
    store: Store, version: Version, dataset: Dataset, reporter: Reporter, wanted: Device
) -> None:
    team = join_team(cuda=wanted != "cpu" and torch.cuda.is_available())
    reporter = reporter if team.is_rank_zero else SILENT
    stages.finetune_version(store, version, dataset, reporter, wanted, team)
