"""Connects to Ray: a cluster that the user names, or a private one that leaves nothing behind.

Ray reads some settings as it is imported, so import it only inside `connected`.
"""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from gptclf.errors import GptclfError
from gptclf.pipeline import janitor
from gptclf.progress import SILENT, Reporter

_OBJECT_STORE_BYTES = 2**29  # it carries only rows and results; Ray spills what does not fit
_TOKEN = secrets.token_hex(32)  # one for the process, because Ray remembers the first
_LONGEST_TEMP_FOLDER = 20  # Ray's socket paths add to it, and must stay within 104 bytes


@contextmanager
def connected(address: str | None, reporter: Reporter = SILENT) -> Iterator[None]:
    """With no address, start an embedded Ray that offers this machine's GPUs and cores."""
    with _attached(address) if address else _embedded(reporter):
        yield


@contextmanager
def _attached(address: str) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # by the program that calls gptclf, which will want it still
        yield
        return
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
    early = sys.modules.get("ray")
    if early and (early._private.ray_constants.ENABLE_RAY_CLUSTER or early.is_initialized()):
        raise GptclfError(
            "Ray was imported before gptclf could confine it to loopback: do not import it first, "
            "or give the address of a Ray of your own"
        )
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    folder = tempfile.mkdtemp(prefix="gptclf-", dir=None if short else "/tmp")
    settings = {
        janitor.TAG: folder,
        "SPT_NOENV": "1",  # or a process that sets its title would overwrite the tag
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,  # or Ray would write one to the home folder
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # how soon the end of training is noticed
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process less to start
        "THP_MEM_ALLOC_ENABLE": "1",  # torch's large tensors get huge pages, and far fewer faults
    }
    with janitor.watching(folder), mock.patch.dict(os.environ, settings):
        import ray

        try:
            # Ray starts its API server even with the dashboard off, only to ask cloud metadata
            # addresses which cloud this is. It has no setting to prevent that.
            with mock.patch("ray._private.node.Node.start_api_server"), _keeping_sigterm():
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
            logs = Path(folder, "session_latest", "logs")
            if not isinstance(error, GptclfError) and logs.is_dir():
                reporter.say(f"Ray's logs are in {logs.rename(f'{folder}-logs')}")
            raise
        finally:
            ray.shutdown()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the handler with one that would report a stopped run as a crash."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)
