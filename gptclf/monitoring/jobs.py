"""What is exported of a classifier's jobs, and which of them count as failed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

from gptclf.errors import InputError, RefusedError
from gptclf.monitoring.series import Sample
from gptclf.store.jobs import Job, Stage

_REASONS = {None: "killed", InputError.exit_code: "input", 130: "stopped"}
_OTHERWISE = "error"


def job_samples(jobs: Sequence[Job], now: datetime) -> Iterator[Sample]:
    """`jobs` are newest first."""
    if not jobs:
        return
    running = [job for job in jobs if job.alive(now)]
    yield Sample("jobs_running", len(running))
    yield Sample("job_started_timestamp_seconds", jobs[0].started.timestamp())
    yield Sample("job_heartbeat_timestamp_seconds", max(j.heartbeat for j in jobs).timestamp())

    failed = Counter(
        _REASONS.get(job.exit_code, _OTHERWISE)
        for place, job in enumerate(jobs)
        if not (job.alive(now) or _finished(job))
        and not any(_makes_up_for(job, later) for later in jobs[:place])
    )
    for reason in (*_REASONS.values(), _OTHERWISE):
        yield Sample("jobs_failed", failed[reason], (reason,))

    idle: dict[Stage, float] = {}
    for job in running:
        idle[job.stage] = max(idle.get(job.stage, 0), (now - job.progressed).total_seconds())
    durations = {stage: seconds for job in reversed(jobs) for stage, seconds in job.seconds.items()}
    for gauge, values in ("job_idle_seconds", idle), ("job_stage_seconds", durations):
        for stage, seconds in values.items():
            yield Sample(gauge, seconds, (stage,))

    if trained := next((job for job in jobs if job.device), None):
        yield Sample("job_device", 1, (str(trained.device),))
        yield Sample("job_cpu_fallback", trained.fallback)


def _finished(job: Job) -> bool:
    """A refusal before the gate leaves no report, so nothing else would tell of it."""
    refused = job.exit_code == RefusedError.exit_code and job.stage in ("gate", "promote")
    return job.exit_code == 0 or refused


def _makes_up_for(failed: Job, later: Job) -> bool:
    """One that ended before the failure, or only prepared, does not show that the cause is gone."""
    worked = later.stage not in ("prepare", "wait")
    return _finished(later) and worked and later.heartbeat >= failed.heartbeat
