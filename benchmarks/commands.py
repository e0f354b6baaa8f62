"""Runs a whole command as a user would, and prints its scores, time and peak memory."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from gptclf.errors import RefusedError


@dataclass(frozen=True)
class Measured:
    output: dict[str, Any]
    seconds: float


class Timed(NamedTuple):
    printed: str
    seconds: float
    memory: int  # bytes, at the peak


def gptclf_run(title: str, *options: object) -> Measured:
    """Unless the options name one, into a new store, so that copying the base is timed too."""
    with tempfile.TemporaryDirectory() as store:
        return _measure(title, "-m", "gptclf", "run", "--store", store, *options, "--json")


def peer(title: str, script: str, *arguments: object) -> Measured:
    return _measure(title, Path(__file__).with_name(script), *arguments)


def _measure(title: str, *arguments: object) -> Measured:
    printed, seconds, peak = timed(*arguments)
    result = json.loads(printed.splitlines()[-1])
    shown = ("accuracy", "macro_f1", "calibration_error")
    scores = ", ".join(f"{key} {result['test'][key]:.4f}" for key in shown if key in result["test"])
    print(f"{title}: {scores}; {seconds:.1f} s; peak {peak / 1e9:.1f} GB", flush=True)
    return Measured(result, seconds)


def timed(*arguments: object) -> Timed:
    """Python, with these arguments."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.monotonic(), 0
        command = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output, stderr=errors
        )
        while command.poll() is None:
            peak = max(peak, _memory(command.pid))
            with suppress(subprocess.TimeoutExpired):
                command.wait(2)
        seconds = time.monotonic() - started
        output.seek(0)
        errors.seek(0)
        if command.returncode not in (0, RefusedError.exit_code):
            sys.exit(errors.read())
        return Timed(output.read(), seconds, peak)


def _memory(pid: int) -> int:
    """Of a process and its descendants, with the pages that they share counted once."""
    total = 0
    with suppress(psutil.Error):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
