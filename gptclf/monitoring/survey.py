"""Reads a whole store into samples. After the first time, it reads only what may have changed."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gptclf.config import check_name
from gptclf.errors import GptclfError, InputError, UnreachableError
from gptclf.monitoring.jobs import job_samples
from gptclf.monitoring.listing import Listing, list_store
from gptclf.monitoring.series import Sample
from gptclf.monitoring.versions import gate_samples, live_samples
from gptclf.s3 import is_uri
from gptclf.store.jobs import Job
from gptclf.store.store import Store

_S3_READERS = 8  # who mostly wait for the network

logger = logging.getLogger(__name__)


@dataclass
class _Reading:
    """Of one classifier."""

    location: str
    stamp: int
    samples: list[Sample] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    running: bool = False  # a job that is killed changes no file

    @contextmanager
    def part(self) -> Iterator[None]:
        """Damage to one kind of record leaves the others to be read."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UnreachableError):
                # This raises in an outage, and not if S3 withholds one object.
                Store.open(self.location, patient=False)
            self.faults.append(_describe(error))


class Survey:
    def __init__(self, location: str) -> None:
        self.location = location
        self._readings: dict[str, _Reading] = {}
        self._faults: set[str] = set()

    def take(self) -> tuple[list[Sample], bool]:
        """The samples, and whether every record could be read."""
        now = datetime.now(UTC)
        try:
            self._update(list_store(self.location), now)
        except Exception as error:
            self._report({_describe(error)})
            return [], False
        self._report({fault for one in self._readings.values() for fault in one.faults})
        samples = [Sample("store_read_timestamp_seconds", now.timestamp())]
        for name, reading in sorted(self._readings.items()):
            if reading.samples or reading.faults:
                samples += [sample.of(name) for sample in reading.samples]
                samples.append(Sample("classifier_readable", not reading.faults).of(name))
        return samples, not self._faults

    def _update(self, listing: Listing, now: datetime) -> None:
        def refresh(name: str) -> None:
            self._readings[name] = _read(listing, name, now)

        self._readings = {
            name: known
            for name, known in self._readings.items()
            if known.stamp == listing.stamps.get(name) and not (known.faults or known.running)
        }
        due = [name for name in listing.stamps if name not in self._readings and _valid(name)]
        with ThreadPoolExecutor(_S3_READERS if is_uri(self.location) else 1) as readers:
            list(readers.map(refresh, due))

    def _report(self, faults: set[str]) -> None:
        for fault in sorted(faults - self._faults):
            logger.warning("Cannot read the store: %s", fault)
        self._faults = faults


def _read(listing: Listing, name: str, now: datetime) -> _Reading:
    reading = _Reading(str(listing.store), listing.stamps[name])
    jobs: list[Job] = []
    # `extend` keeps what came before a damaged record.
    for samples in gate_samples, live_samples:
        with reading.part():
            reading.samples.extend(samples(listing.store, name))
    with reading.part():
        jobs.extend(listing.store.jobs(name))
    with reading.part():
        reading.samples.extend(job_samples(jobs, now))
        reading.running = any(job.alive(now) for job in jobs)
    return reading


def _valid(name: str) -> bool:
    """Any other folder is not ours."""
    with suppress(InputError):
        return bool(check_name(name))
    return False


def _describe(error: Exception) -> str:
    """An unforeseen error's message could quote a record."""
    return str(error) if isinstance(error, GptclfError | OSError) else type(error).__name__
