"""Keeps a job's record in the store fresh, so that a crash shows though nothing reports it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from gptclf.choices import Device
from gptclf.errors import GptclfError, UnreachableError
from gptclf.progress import Reporter
from gptclf.records.version import SECONDS_BETWEEN_HEARTBEATS, Job, Stage
from gptclf.store.files import MARKER, Files
from gptclf.store.store import Jobs


class Heartbeat(Reporter):
    """Passes progress on, and takes it as a sign of life. Its own failures never fail the job."""

    def __init__(self, files: Files, name: str, stage: Stage, reporter: Reporter) -> None:
        self.jobs = Jobs(files, name)
        self.reporter = reporter
        now = datetime.now(UTC)
        self._known: dict[str, Any] = {"started": now, "progressed": now}
        self._entered: list[tuple[Stage, float]] = [(stage, time.monotonic())]
        self._number: int | None = None
        self._changed = threading.Event()
        self._ended = False

    def say(self, message: str) -> None:
        self._known["progressed"] = datetime.now(UTC)
        self.reporter.say(message)

    def progress(self, task: str, done: int, total: int) -> None:
        self._known["progressed"] = datetime.now(UTC)
        self.reporter.progress(task, done, total)

    def enter(self, stage: Stage) -> None:
        self._entered.append((stage, time.monotonic()))
        self.note(progressed=datetime.now(UTC))

    def note(self, **fields: object) -> None:
        """Set these fields of the record."""
        self._known = self._known | fields
        self._changed.set()

    def note_device(self, wanted: Device, *, cuda: bool) -> None:
        self.note(device="cuda" if cuda else "cpu", fallback=wanted == "auto" and not cuda)

    def end(self, exit_code: int) -> None:
        self._known = {"exit_code": exit_code} | self._known
        self._ended = True
        self._changed.set()

    def beat_until_ended(self) -> None:
        while True:
            self._changed.clear()
            ended = self._ended
            with suppress(GptclfError, OSError):
                self._write()
            if ended:
                return
            self._changed.wait(SECONDS_BETWEEN_HEARTBEATS)

    def _write(self) -> None:
        entered, seconds = list(self._entered), dict[Stage, float]()
        ends = [at for _, at in entered[1:]] + [time.monotonic()]
        for (stage, start), end in zip(entered, ends, strict=True):
            seconds[stage] = round(seconds.get(stage, 0) + end - start, 3)
        job = Job(heartbeat=datetime.now(UTC), stage=entered[-1][0], seconds=seconds, **self._known)
        if self._number is not None:
            self.jobs.update(self._number, job)
        elif self.jobs.files.exists(MARKER):  # a mistaken command does not create a store
            self._number = self.jobs.add(job)


@contextmanager
def recorded(files: Files, name: str, stage: Stage, reporter: Reporter) -> Iterator[Heartbeat]:
    """Record the job and how it ends. A job that the gate refuses notes that exit code itself."""
    job = Heartbeat(files, name, stage, reporter)
    seconds_for_last_write = 60
    beating = threading.Thread(target=job.beat_until_ended, daemon=True)
    beating.start()
    try:
        yield job
        job.end(0)
    except BaseException as error:
        stopped = isinstance(error, KeyboardInterrupt)
        job.end(130 if stopped else getattr(error, "exit_code", 1))
        if stopped or isinstance(error, UnreachableError):
            seconds_for_last_write = 2
        raise
    finally:
        beating.join(seconds_for_last_write)
