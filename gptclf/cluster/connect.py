"""Connects to Ray: a cluster that the user names, or a private one that leaves nothing behind.

Ray reads some settings as it is imported, so import it only inside `connected`.
"""

import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gptclf.cluster import reaper
from gptclf.errors import GptclfError, first_line
from gptclf.process import torch_settings
from gptclf.progress import SILENT, Reporter

LOCAL = "local"  # the address of a private Ray
PRIVATE_LABEL = "gptclf-private"  # on its one node

_OBJECT_STORE_BYTES = 2**29  # it carries only rows and results; Ray spills what does not fit
_TOKEN = secrets.token_hex(32)  # one for the process, because Ray remembers the first
_LONGEST_TEMP_FOLDER = 16  # Ray's socket paths add to it, and must stay within 104 bytes


@contextmanager
def connected(address: str | None, reporter: Reporter = SILENT) -> Iterator[None]:
    """With `local` or no address, start a private Ray on this machine's GPUs and cores."""
    connection = _private(reporter) if address is None or address == LOCAL else _attached(address)
    # `ray.init` sets this variable, and `ray.shutdown` does not restore it.
    with environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}), connection:
        from gptclf.cluster import patches

        with patches.keeping_stdout_clean():
            yield


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set these variables, and afterwards restore them and no others."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _attached(address: str) -> Iterator[None]:
    import ray

    from gptclf.cluster import patches

    if ray.is_initialized():  # by the program that calls gptclf, which will want it still
        yield
        return
    try:
        with patches.keeping_sigterm_handler():
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = first_line(error)
        raise GptclfError(f"cannot connect to Ray at {address}: {cause}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(reporter: Reporter) -> Iterator[None]:
    if "ray" in sys.modules:
        _require_ray_unused()
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    folder = tempfile.mkdtemp(prefix="gptclf-", dir=None if short else "/tmp")
    settings = {
        reaper.TAG: folder,
        "SPT_NOENV": "1",  # or a process that sets its title would overwrite the tag
        "RAY_TMPDIR": folder,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node on 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,  # or Ray would write one to the home folder
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # how soon the end of training is noticed
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process less to start
        "RAY_worker_niceness": "0",  # or any other busy process would starve the workers
        **torch_settings(),
    }
    with reaper.watching(folder), environment(settings):
        import ray

        from gptclf.cluster import patches

        started = False
        try:
            with patches.keeping_sigterm_handler():
                patches.init_on_loopback(
                    num_gpus=_usable_gpus(),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    labels={PRIVATE_LABEL: "true"},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            started = True
            yield
        except Exception as error:
            logs = Path(folder, "ray", "session_latest", "logs")
            if not isinstance(error, GptclfError) and logs.is_dir():
                reporter.say(f"Ray's logs are in {logs.rename(f'{folder}-logs')}")
            if started:
                raise
            raise GptclfError(f"a private Ray did not start: {first_line(error)}") from None
        finally:
            ray.shutdown()


def _usable_gpus() -> int:
    """Ask torch. A process that has no other use for it asks in a child, and stays small."""
    if torch := sys.modules.get("torch"):
        return int(torch.cuda.device_count())
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-P", "-c", code]).split()[-1])


def _require_ray_unused() -> None:
    import ray

    from gptclf.cluster import patches

    if ray.is_initialized() or not patches.imported_for_loopback():
        raise GptclfError(
            "a private Ray cannot start, because Ray was imported before gptclf could confine it "
            "to loopback: do not import it first, or give the address of a Ray of your own"
        )
