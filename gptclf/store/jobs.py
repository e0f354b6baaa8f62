"""What each job is doing, or how it ended. Unlike a version's files, its record is rewritten."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, Field

from gptclf.config import check_name
from gptclf.errors import DamagedError
from gptclf.schema import Schema
from gptclf.store.files import Files, MissingError

Stage = Literal["prepare", "wait", "finetune", "gate", "promote"]

SECONDS_BETWEEN_HEARTBEATS = 10
SECONDS_UNTIL_CRASHED = 120  # with no heartbeat
KEPT = 20  # records for each classifier


class Job(Schema):
    """One `run`, `prepare`, `finetune` or `gate`. It holds no message, which could quote a text."""

    format: Literal[1] = 1
    started: AwareDatetime
    heartbeat: AwareDatetime  # once the job has ended, when it did
    progressed: AwareDatetime  # when the work was last seen to move
    stage: Stage  # the present one, or the last; "wait" is for Ray and its nodes
    seconds: dict[Stage, float] = Field(default_factory=dict)  # so far
    version: int | None = None
    device: Literal["cpu", "cuda"] | None = None  # that training got
    fallback: bool = False  # whether CUDA was wanted, and the CPU was used
    exit_code: int | None = None  # None while it runs, and for ever if it was killed

    def alive(self, now: datetime) -> bool:
        silence = (now - self.heartbeat).total_seconds()
        return self.exit_code is None and silence < SECONDS_UNTIL_CRASHED


class Jobs:
    """Those of one classifier."""

    def __init__(self, files: Files, name: str) -> None:
        self.files = files
        self.key = f"classifiers/{check_name(name)}/jobs"

    def __iter__(self) -> Iterator[Job]:
        """Yield the readable records, newest first."""
        for number in reversed(self.files.numbers(self.key)):
            with self.files.skipping(), suppress(MissingError):  # a new job has just dropped it
                yield self.files.load(self._key(number), Job)

    def versions_in_use(self, now: datetime) -> set[int]:
        """Raise DamagedError if an unreadable record is recent enough to be a running job's."""
        jobs, stats = [], self.files.walk(self.key)
        for key in map(self._key, self.files.numbers(self.key)):
            try:
                jobs.append(self.files.load(key, Job))
            except MissingError:
                continue
            except DamagedError as error:
                if key in stats and now.timestamp() - stats[key].modified < SECONDS_UNTIL_CRASHED:
                    raise DamagedError(f"{error}. Its job may still be running") from None
                self.files.skip(str(error))
        return {job.version for job in jobs if job.version and job.alive(now)}

    def add(self, job: Job) -> int:
        number = self.files.append(self.key, job.to_bytes())
        for old in self.files.numbers(self.key)[:-KEPT]:
            with suppress(OSError):
                self.files.delete(self._key(old))
        return number

    def update(self, number: int, job: Job) -> None:
        with self.files.replacing(self._key(number)) as file:
            file.write(job.to_bytes())

    def _key(self, number: int) -> str:
        return f"{self.key}/{number}.json"
