"""Connects to Ray: a cluster that the user names, or a private one that leaves nothing behind.

Ray reads some settings as it is imported, so import it only inside `connected`.
"""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from gptclf.errors import GptclfError
from gptclf.progress import SILENT, Reporter

_TAG = "GPTCLF_EMBEDDED_RAY"  # every process of one embedded Ray inherits it
_OBJECT_STORE_BYTES = 2**29  # it carries only rows and results; Ray spills what does not fit
_LONGEST_TEMP_FOLDER = 20  # Ray's socket paths add to it, and must stay within 104 bytes


@contextmanager
def connected(address: str | None, reporter: Reporter = SILENT) -> Iterator[None]:
    """With no address, start an embedded Ray that offers this machine's GPUs and cores."""
    with _attached(address) if address else _embedded(reporter):
        yield


@contextmanager
def _attached(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise GptclfError(f"cannot connect to Ray at {address}: {cause}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded(reporter: Reporter) -> Iterator[None]:
    if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise GptclfError("Ray was imported before gptclf could confine it to loopback")
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    folder = tempfile.mkdtemp(prefix="gptclf-", dir=None if short else "/tmp")
    settings = {
        _TAG: folder,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one to the home folder
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # how soon the end of training is noticed
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process less to start
    }
    keep_logs = False
    with mock.patch.dict(os.environ, settings):
        import ray

        try:
            # Ray starts its API server even with the dashboard off, only to ask cloud metadata
            # addresses which cloud this is. It has no setting to prevent that.
            with mock.patch("ray._private.node.Node.start_api_server"), _own_signal_handlers():
                ray.init(
                    address="local",
                    num_gpus=torch.cuda.device_count(),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                )
            yield
        except Exception as error:
            keep_logs = not isinstance(error, GptclfError)
            raise
        finally:
            with _own_signal_handlers(signal.SIG_IGN):  # a second Ctrl-C must not cut this short
                started = _processes(folder)
                ray.shutdown()
                _end(started | _processes(folder))
                if keep_logs:
                    reporter.say(f"Ray's logs are in {Path(folder, 'session_latest', 'logs')}")
                else:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _own_signal_handlers(meanwhile: Any = None) -> Iterator[None]:
    """Put the caller's handlers back afterwards. Ray's would exit without our clean-up."""
    on_main = threading.current_thread() is threading.main_thread()
    before = {s: signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        for number in before if meanwhile is not None else ():
            signal.signal(number, meanwhile)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _processes(tag: str) -> set[psutil.Process]:
    """Those with our tag, and their descendants: a process that renames itself can lose it."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_TAG) == tag:
                found |= {process, *process.children(recursive=True)}
    return found


def _end(processes: set[psutil.Process]) -> None:
    """Ray's workers and agents would outlive `ray.shutdown` for a while, some for a minute."""
    deadline = time.monotonic() + 5
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
