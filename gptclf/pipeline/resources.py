"""Finds room on the connected Ray. Left to itself, Ray waits for ever for what no node has."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import psutil
import ray
import torch
from ray._private import state

from gptclf.choices import Device
from gptclf.errors import GptclfError, InputError
from gptclf.pipeline import janitor
from gptclf.progress import SILENT, Reporter

USUAL_GPU_WAIT, CPU_WAIT = 600.0, 1800.0  # seconds
RESTARTS = 3  # after a lost worker. A mistake or a bug would only recur, so it gets none
_SECONDS_TO_FREE = 3.0  # for what the last stage held to show as free
_SECONDS_TO_SETTLE = 0.3  # for nodes to report a change

Node = Mapping[str, float]


@dataclass(frozen=True)
class Room:
    """What each worker gets."""

    cpus: int
    gpus: int

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": 1} if self.gpus else {"CPU": self.cpus}


def find_room(
    device: Device, workers: int = 1, gpu_wait: float | None = None, reporter: Reporter = SILENT
) -> Room:
    """A GPU for each worker if they come within `gpu_wait` seconds, and otherwise only cores."""
    gpus = "a GPU" if workers == 1 else f"{workers} GPUs"
    if device != "cpu":
        seconds = USUAL_GPU_WAIT if gpu_wait is None else gpu_wait
        # Only the user can know that a node is about to join by hand. None joins an embedded Ray.
        expected = gpu_wait is not None and janitor.TAG not in os.environ
        hope = expected or _could_fit(workers, 1)
        if hope and (cpus := _wait(workers, 1, seconds, gpus, reporter)):
            return Room(cpus, 1)
        why = f"{gpus} did not come in {seconds:g} s" if hope else f"Ray does not have {gpus}"
        if device == "cuda":
            kind = GptclfError if hope else InputError
            raise kind(f"the device 'cuda' was asked for, but CUDA is not available: {why}")
        reporter.say(f"Falling back to the CPU: {why}")
    cores = "a core" if workers == 1 else f"{workers} cores"
    if not _could_fit(workers, 0):
        raise InputError(f"Ray's nodes do not have {cores} to work on")
    if cpus := _wait(workers, 0, CPU_WAIT, cores, reporter):
        return Room(cpus, 0)
    raise GptclfError(f"Ray did not have {cores} free within {CPU_WAIT:g} s")


def free_places(device: Device) -> int:
    """How many workers would use the whole cluster as it is now."""
    nodes = [n for n in state.available_resources_per_node().values() if n.get("CPU", 0) >= 1]
    gpus = sum(int(min(n.get("GPU", 0), n["CPU"])) for n in nodes if device != "cpu")
    return gpus or len(nodes) or 1


def cpus_for_each(nodes: Iterable[Node], workers: int, gpus: int) -> int:
    """The most that every worker can have, or 0 if they do not fit.

    A worker with a GPU leaves the node's other GPUs their share of the cores.
    """
    offers = []
    for node in nodes:
        cores, cards = int(node.get("CPU", 0)), int(node.get("GPU", 0))
        if gpus:
            offers += [max(1, cores // cards) for _ in range(min(cards, cores))]
        else:
            offers += [cores // sharing for sharing in range(1, workers + 1)]
    return sorted(offers)[-workers] if len(offers) >= workers else 0


def _could_fit(workers: int, gpus: int) -> bool:
    """Once other work has ended, or the autoscaler has added its nodes."""
    most = state.state.get_max_resources_from_cluster_config() or {}
    there = cpus_for_each(state.total_resources_per_node().values(), workers, gpus)
    return there > 0 or most.get("GPU" if gpus else "CPU", 0) >= workers


def _wait(workers: int, gpus: int, seconds: float, what: str, reporter: Reporter) -> int:
    started, said = time.monotonic(), False
    while not (cpus := cpus_for_each(state.available_resources_per_node().values(), workers, gpus)):
        waited = time.monotonic() - started
        if waited < _SECONDS_TO_FREE:
            time.sleep(0.05)
            continue
        if waited >= seconds:
            break
        if not said:
            reporter.say(f"Waiting up to {seconds:g} s for {what}")
            said = True
        # A request that is pending is what makes the autoscaler add nodes.
        request = ray.util.placement_group([Room(1, gpus).resources] * workers)
        try:
            while time.monotonic() - started < seconds and not request.wait(1):
                pass  # in short waits, because Ctrl-C does not end one
        finally:
            ray.util.remove_placement_group(request)
        time.sleep(_SECONDS_TO_SETTLE)
    return cpus


def use_threads(cpus: int) -> None:
    """One thread for each physical core: a core's second thread only slows matrix products."""
    torch.set_num_threads(max(1, min(cpus, psutil.cpu_count(logical=False) or cpus)))
