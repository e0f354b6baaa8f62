"""Runs fine-tuning on Ray Train and the gate as a Ray task, on whichever Ray is connected."""

import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial

import psutil
import ray
import torch
import torch.distributed as dist
from ray.exceptions import (
    NodeDiedError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
    WorkerCrashedError,
)
from ray.train import (
    ControllerError,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    WorkerGroupError,
    get_context,
)
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gptclf.choices import Device, OnForgetting
from gptclf.cluster import patches, reaper
from gptclf.cluster.resources import PerWorker, find_resources, with_restarts, worker_died
from gptclf.data.dataset import Dataset
from gptclf.errors import GptclfError, LostWorkerError, UnreachableError, first_line
from gptclf.process import configure_worker
from gptclf.progress import SILENT, Reporter
from gptclf.records.gate import GateReport
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_version
from gptclf.stages.heartbeat import Heartbeat
from gptclf.store.store import Store, Version
from gptclf.training.distributed import ONE_WORKER, WorkerGroup

_SECONDS_BETWEEN_UPDATES = 0.2
# The others wait while rank 0 runs the suite. A death is noticed at once, by Ray.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
_DEATHS = (RayActorError, WorkerCrashedError, NodeDiedError, OutOfMemoryError)


class QueueReporter(Reporter):
    """Carries a worker's messages and progress to the driver."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        self.updated = 0.0

    def say(self, message: str) -> None:
        self.queue.put(message)

    def progress(self, task: str, done: int, total: int) -> None:
        if done == total or time.monotonic() - self.updated > _SECONDS_BETWEEN_UPDATES:
            self.updated = time.monotonic()
            self.queue.put((task, done, total))

    def pass_on(self, shown: Reporter) -> None:
        for event in self.queue.get_nowait_batch(self.queue.size()):
            match event:
                case (task, done, total):
                    shown.progress(task, done, total)
                case message:
                    shown.say(message)


class RayRunner:
    """Runs the stages of one version on Ray's workers, and shows their progress here."""

    def __init__(self, store: Store, version: Version, job: Heartbeat) -> None:
        self.store = store
        self.version = version
        self.job = job
        self.config = version.plan().config
        self.device: Device = self.config.device  # "cpu" once it has fallen back
        self.reporter = QueueReporter()

    def finetune(self, dataset: Dataset) -> None:
        with_restarts(partial(self._finetune, dataset), "training", self.job)

    def gate(self, on_forgetting: OnForgetting | None, dataset: Dataset | None) -> GateReport:
        return with_restarts(partial(self._gate, on_forgetting, dataset), "the gate", self.job)

    def _finetune(self, dataset: Dataset) -> None:
        if self.version.trained:  # by a worker that was lost afterwards
            return
        each = self._find_resources(self.config.workers)
        self.job.note_device(self.config.device, cuda=each.gpus > 0)
        self.job.enter("finetune")
        # Ray Train sends its function through the object store, so the rows may be of any size.
        train = partial(
            _finetune_on_worker,
            self.store,
            self.version,
            dataset,
            self.reporter,
            self.device,
            each.cpus,
        )
        scaling = ScalingConfig(
            num_workers=self.config.workers,
            use_gpu=each.gpus > 0,
            resources_per_worker=each.resources,
        )
        # Ray Train's own retries would repeat a mistake or a bug too.
        once = FailureConfig(max_failures=0, controller_failure_limit=1)  # type: ignore[call-arg]
        # Checkpoints go to the store, where any later job finds them. This folder gets none.
        within = os.environ.get(reaper.TAG)  # a private Ray's folder, which not even a kill leaves
        with tempfile.TemporaryDirectory(dir=within, ignore_cleanup_errors=True) as folder:
            settings = RunConfig(storage_path=folder, failure_config=once)
            trainer = patches.data_parallel_trainer(
                lambda: train(), scaling_config=scaling, run_config=settings
            )
            try:
                self._showing_progress(trainer.fit)
            except WorkerGroupError as error:
                raise root_cause(error.worker_failures.values()) or error from None
            except ControllerError as error:
                if patches.is_train_startup_failure(error.controller_failure):
                    # Another job may have taken the resources first.
                    cause = first_line(error.controller_failure)
                    raise LostWorkerError(f"the workers did not start ({cause})") from None
                raise

    def _gate(self, on_forgetting: OnForgetting | None, dataset: Dataset | None) -> GateReport:
        each = self._find_resources(1)
        self.job.enter("gate")
        # The process ends with the task, or it would keep its GPU's memory. The rows are an
        # argument, because Ray refuses a function that holds over 100 MB.
        task = ray.remote(num_cpus=each.cpus, num_gpus=each.gpus, max_calls=1, max_retries=0)(
            _gate_on_worker
        )
        report = task.remote(
            self.store, self.version, on_forgetting, dataset, self.reporter, self.device, each.cpus
        )
        return self._showing_progress(lambda: ray.get(report))

    def _find_resources(self, workers: int) -> PerWorker:
        self.job.enter("wait")
        each = find_resources(self.device, workers, self.config.gpu_wait, self.job)
        if not each.gpus:
            self.device = "cpu"
        return each

    def _showing_progress[Result](self, work: Callable[[], Result]) -> Result:
        """Wait for `work` in another thread, where Ray Train cannot turn Ctrl-C into success."""
        outcome: Future[Result] = Future()

        def settle() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=settle, daemon=True).start()
        while wait([outcome], _SECONDS_BETWEEN_UPDATES).not_done:
            self.reporter.pass_on(self.job)
        self.reporter.pass_on(self.job)
        try:
            return outcome.result()
        except RayTaskError as error:
            if isinstance(error.cause, GptclfError):
                raise error.cause from None  # without Ray's traceback in its message
            raise
        except _DEATHS as error:
            raise worker_died(error) from None


def root_cause(failures: Iterable[BaseException]) -> GptclfError | None:
    """Choose the error to raise for these failures of Ray Train's workers, or None for a bug.

    When one worker fails the others lose it, so a lost worker is the last explanation.
    """
    lost: list[GptclfError] = []
    for failure in failures:
        if isinstance(failure, _DEATHS) or patches.is_train_worker_death(failure):
            lost.insert(0, worker_died(failure))
        elif isinstance(failure, LostWorkerError | UnreachableError):  # an outage may pass
            lost.append(LostWorkerError(str(failure)))
        else:
            return failure if isinstance(failure, GptclfError) else None
    return lost[0] if lost else None


def _finetune_on_worker(
    store: Store, version: Version, dataset: Dataset, reporter: Reporter, device: Device, cpus: int
) -> None:
    configure_worker(cpus)
    version.require_in_sight()
    workers = _init_process_group(cuda=device != "cpu" and torch.cuda.is_available())
    reporter = reporter if workers.is_rank_zero else SILENT
    finetune_version(store, version, dataset, reporter, device, workers)


def _gate_on_worker(
    store: Store,
    version: Version,
    on_forgetting: OnForgetting | None,
    dataset: Dataset | None,
    reporter: Reporter,
    device: Device,
    cpus: int,
) -> GateReport:
    configure_worker(cpus)
    version.require_in_sight()
    return gate_version(store, version, on_forgetting, dataset, reporter, device)


def _init_process_group(*, cuda: bool) -> WorkerGroup:
    """Join Ray Train's workers, listening only on the address by which Ray knows the node."""
    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    if size == 1:
        return ONE_WORKER
    address = ray.util.get_node_ip_address()
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", _interface(address))
    port, listener = 0, None
    if rank == 0:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server = socket.create_server((address, 0), family=family)
        port, listener = server.getsockname()[1], server.detach()
    host, port = broadcast_from_rank_zero((address, port))
    store = dist.TCPStore(  # type: ignore[attr-defined]
        host, port, size, rank == 0, master_listen_fd=listener, use_libuv=False
    )
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
    )
    return WorkerGroup(dist.group.WORLD)


def _interface(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (a.address for a in own)), "lo")
