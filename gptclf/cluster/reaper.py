"""A process that cleans up after a private Ray, however its owner ends, even by SIGKILL.

Left to themselves, Ray's agents outlive their node by a minute.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

TAG = "GPTCLF_EMBEDDED_RAY"  # holds the Ray's folder, and all of its processes inherit it


@contextmanager
def watching(folder: str) -> Iterator[None]:
    """Afterwards, end the processes tagged with `folder`, and remove it."""
    # In a session of its own, where Ctrl-C does not reach it.
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _tagged(folder: str) -> list[psutil.Process]:
    """Living processes only: one that has ended has no environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(TAG) == folder:
                found.append(process)
    return found


def _clean_up(folder: str) -> None:
    deadline = time.monotonic() + 10
    while (processes := _tagged(folder)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        for process in processes:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    os.read(0, 1)  # returns when the owner closes the pipe, or dies
    _clean_up(sys.argv[1])
