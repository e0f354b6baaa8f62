"""What gptclf does to a process that is its own: a command, a Ray worker or a replica.

As a library, it changes nothing, and only asks how much memory is left.
"""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

CGROUP = Path("/sys/fs/cgroup")
CPU_QUOTA = CGROUP / "cpu.max"
_MALLOC = {-1: 2**28, -2: 2**26, -3: 2**25}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD
_SECONDS_LATER = 0.02
_SPINS = 10_000


def torch_settings() -> dict[str, str]:
    """Return what torch should find in the environment as it loads. The user's own values win."""
    settings = {"THP_MEM_ALLOC_ENABLE": "1"}  # huge pages, and far fewer page faults
    # A thread would spin for milliseconds, on a core that the thread it waits for may need.
    if "OMP_WAIT_POLICY" not in os.environ:
        settings["GOMP_SPINCOUNT"] = str(_SPINS)
    return {name: os.environ.get(name, value) for name, value in settings.items()}


def configure_command() -> None:
    """Set what torch reads as it loads."""
    os.environ.update(torch_settings())
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # or CUDA could need a C compiler
    # In a container with a CPU limit, torch would start a thread for each of the host's cores.
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        if (cores := max(1, quota // period)) < _physical_cores():
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    _keep_freed_memory()


def configure_worker(cpus: int) -> None:
    """Use the cores that Ray gave, one thread each. A core's second thread only slows matmuls."""
    import torch

    torch.set_num_threads(max(1, min(cpus, _physical_cores())))
    _keep_freed_memory()


def available_memory() -> int:
    """Return the bytes that the machine has left, or that a container's limit leaves if less."""
    import psutil

    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no limit
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit - int(used["anon"]) - int(used["shmem"]))
    return available


@contextmanager
def interruptible() -> Iterator[None]:
    """Turn Ctrl-C and SIGTERM into a KeyboardInterrupt that cannot get lost on its way up.

    Extension modules discard one that is raised while they load, and Python discards one that is
    raised in a finalizer. In both cases it is raised a moment later.
    """
    report = sys.unraisablehook

    def discarded(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            _interrupt_later()
        else:
            report(unraisable)

    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            # A shell starts background work with Ctrl-C ignored, and means it.
            if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, _interrupt))
        undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        undo.callback(setattr, sys, "unraisablehook", report)
        sys.unraisablehook = discarded
        yield


def _physical_cores() -> int:
    import psutil

    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _keep_freed_memory() -> None:
    """glibc would hand back each pass's tensors, and faulting them in again costs a tenth."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, size in _MALLOC.items():
            mallopt(setting, size)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A second signal does not wait, in case the import is stuck."""
    second, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    modules = {one.f_globals.get("__name__") for one, _ in traceback.walk_stack(frame)}
    if second or modules.isdisjoint({"importlib._bootstrap", "_frozen_importlib"}):
        raise KeyboardInterrupt
    _interrupt_later()


def _interrupt_later() -> None:
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_LATER)
