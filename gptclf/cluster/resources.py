"""Finds cores and GPUs on the connected Ray, and starts work again when a worker is lost.

Left to itself, Ray waits for ever for resources that no node has.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import ray

from gptclf.choices import Device
from gptclf.cluster import patches
from gptclf.cluster.connect import PRIVATE_LABEL
from gptclf.errors import GptclfError, InputError, LostWorkerError, first_line
from gptclf.progress import SILENT, Reporter

USUAL_GPU_WAIT, CPU_WAIT = 600.0, 1800.0  # seconds
SECONDS_TO_LAUNCH = 60.0  # for an autoscaler that gives no answer to start adding a node
RESTARTS = 3  # after a lost worker. A mistake or a bug would only recur, so it gets none
_SECONDS_TO_FREE = 3.0  # for what the last stage held to show as free
_SECONDS_TO_SETTLE = 0.3  # for nodes to report a change


@dataclass(frozen=True)
class PerWorker:
    cpus: int
    gpus: int

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}


class _InfeasibleError(Exception):
    """The nodes do not have the resources, and no node that has them will be added."""


def find_resources(
    device: Device, workers: int = 1, gpu_wait: float | None = None, reporter: Reporter = SILENT
) -> PerWorker:
    """Find a GPU for each worker if they come within `gpu_wait` seconds, or else only cores."""
    if device != "cpu":
        gpus = "a GPU" if workers == 1 else f"{workers} GPUs"
        seconds = USUAL_GPU_WAIT if gpu_wait is None else gpu_wait
        try:
            # Only the user can know that a node is about to be added by hand.
            if cpus := _wait(workers, 1, seconds, gpus, reporter, expected=gpu_wait is not None):
                return PerWorker(cpus, 1)
            kind, why = GptclfError, f"{gpus} did not come in {seconds:g} s"
        except _InfeasibleError:
            kind, why = InputError, f"Ray does not have {gpus}, and no node is being added"
        if device == "cuda":
            raise kind(f"the device 'cuda' was asked for, but CUDA is not available: {why}")
        reporter.say(f"Falling back to the CPU: {why}")
    cores = "a core" if workers == 1 else f"{workers} cores"
    try:
        if cpus := _wait(workers, 0, CPU_WAIT, cores, reporter):
            return PerWorker(cpus, 0)
    except _InfeasibleError:
        raise InputError(
            f"Ray's nodes do not have {cores} to work on, and no node is being added"
        ) from None
    raise GptclfError(f"Ray did not have {cores} free within {CPU_WAIT:g} s")


def workers_that_fit(device: Device) -> int:
    """Count the workers that would use the whole cluster as it is now."""
    nodes = [n for n in patches.free_resources_per_node() if n.get("CPU", 0) >= 1]
    gpus = sum(int(min(n.get("GPU", 0), n["CPU"])) for n in nodes if device != "cpu")
    return gpus or len(nodes) or 1


def cpus_for_each(nodes: Iterable[Mapping[str, float]], workers: int, gpus: int) -> int:
    """Return the most cores that every worker can have, or 0 if the workers do not fit.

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


def _wait(
    workers: int, gpus: int, seconds: float, what: str, reporter: Reporter, expected: bool = False
) -> int:
    """Return the free cores for each worker, or 0 if there are none within `seconds`."""

    def free() -> int:
        return cpus_for_each(patches.free_resources_per_node(), workers, gpus)

    def exist() -> bool:
        totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return cpus_for_each(totals, workers, gpus) > 0

    started = last_hope = time.monotonic()
    while exist() and time.monotonic() - started < _SECONDS_TO_FREE:
        if cpus := free():
            return cpus
        time.sleep(0.05)
    if not exist() and any(PRIVATE_LABEL in node["Labels"] for node in ray.nodes()):
        raise _InfeasibleError

    said = False
    while not (cpus := free()) and time.monotonic() - started < seconds:
        # A pending request is what makes an autoscaler add nodes.
        request = ray.util.placement_group([PerWorker(1, gpus).resources] * workers)
        try:
            while time.monotonic() - started < seconds:
                can_come = expected or patches.autoscaler_can_place(request)
                if can_come or exist():
                    last_hope = time.monotonic()
                elif can_come is False or time.monotonic() - last_hope > SECONDS_TO_LAUNCH:
                    raise _InfeasibleError
                if not said:
                    reporter.say(f"Waiting up to {seconds:g} s for {what}")
                    said = True
                if request.wait(1):  # briefly, because Ctrl-C does not end a wait
                    break
        finally:
            ray.util.remove_placement_group(request)
        time.sleep(_SECONDS_TO_SETTLE)
    return cpus


def with_restarts[Result](attempt: Callable[[], Result], what: str, reporter: Reporter) -> Result:
    """Call `attempt` again each time that it loses a worker. Any other error ends it."""
    for restart in range(1, RESTARTS + 1):
        try:
            return attempt()
        except LostWorkerError as error:
            reporter.say(f"Restarting {what} ({restart} of {RESTARTS}): {error}")
    try:
        return attempt()
    except LostWorkerError as error:
        raise GptclfError(f"{what} failed {RESTARTS + 1} times. The last cause: {error}") from None


def worker_died(error: BaseException) -> LostWorkerError:
    cause = first_line(error)
    return LostWorkerError(f"a worker died, perhaps for lack of memory ({cause})")
