"""The gauges that come from a store. No label holds a version, a class or a text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gptclf.errors import InputError, RefusedError
from gptclf.records.gate import GateReport
from gptclf.records.version import Job, Stage
from gptclf.store.live import live
from gptclf.store.store import Store, Version

_REASONS = {None: "killed", InputError.exit_code: "input", 130: "stopped"}
_OTHERWISE = "error"
_BY_CATEGORY = "classifier question category"

# Each gauge's labels and help text.
GAUGES = {
    "gate_passed": ("classifier", "1 if the gate passed the newest gated version, 0 if refused."),
    "gate_regressions": ("classifier", "Cases that the base passes and that version fails."),
    "gate_weights_untouched": ("classifier", "1 if that version's body has the base's hash."),
    "gate_version": ("classifier", "The newest gated version."),
    "gate_timestamp_seconds": ("classifier", "When the gate decided."),
    "gate_fit": ("classifier", "1 if that version is fit to replace the live one: question 3."),
    "gate_cases": (f"{_BY_CATEGORY} verdict", "Cases by verdict, for the newest gated version."),
    "gate_coverage_ratio": (_BY_CATEGORY, "The share of cases that the base passes."),
    "gate_drift_nats": (_BY_CATEGORY, "KL divergence from the base, for each token."),
    "live_version": ("classifier", "The version that the store's pointer names."),
    "test_accuracy": ("classifier role", "On the test rows, of the gated or the live version."),
    "test_macro_f1": ("classifier role", "On the test rows."),
    "test_lowest_recall": ("classifier role", "Of the worst class that has test rows."),
    "test_calibration_error": ("classifier role", "On the test rows."),
    "test_rows": ("classifier role", "How many rows those scores rest on."),
    "jobs_running": ("classifier", "Jobs with a fresh heartbeat."),
    "jobs_failed": ("classifier reason", "Jobs that failed, with no good job since."),
    "job_idle_seconds": ("classifier stage", "The longest that a running job has not moved."),
    "job_started_timestamp_seconds": ("classifier", "When the newest job began."),
    "job_heartbeat_timestamp_seconds": ("classifier", "When any job was last heard of."),
    "job_stage_seconds": ("classifier stage", "Of the newest job that reached the stage."),
    "job_device": ("classifier device", "1 for the device that the newest training got."),
    "job_cpu_fallback": ("classifier", "1 if that training wanted CUDA and got the CPU."),
    "classifier_readable": ("classifier", "0 if a record that is in use could not be read."),
    "damaged_records": ("classifier", "Records, however old, that could not be read."),
    "store_readable": ("", "0 if a record could not be read."),
    "store_read_timestamp_seconds": ("", "When the store was as these gauges say."),
    "store_info": ("store", "Where the store is."),
    "exporter_info": ("url", "Where a browser reaches the exporter."),
}


class Sample(NamedTuple):
    gauge: str
    value: float
    labels: tuple[str, ...] = ()

    def of(self, classifier: str) -> Sample:
        return Sample(self.gauge, self.value, (classifier, *self.labels))


def as_text(samples: Iterable[Sample]) -> bytes:
    """Write only the gauges that have samples, so that the texts of others can be appended."""
    return generate_latest(_Families(samples))


def newest_gated(store: Store, name: str) -> Version | None:
    return next((version for version in store.versions(name) if version.reports()), None)


def gate_samples(store: Store, name: str) -> Iterator[Sample]:
    if not ((version := newest_gated(store, name)) and (report := version.latest_report())):
        return
    untouched = report.forgetting and report.forgetting.status == "weights untouched"
    yield Sample("gate_passed", report.passed)
    yield Sample("gate_regressions", report.regressions)
    yield Sample("gate_weights_untouched", bool(untouched))
    yield Sample("gate_version", report.version)
    yield Sample("gate_timestamp_seconds", report.created.timestamp())
    if report.fitness:
        yield Sample("gate_fit", report.fitness.status == "passed")
    yield from _categories(report)
    yield from _scores(version, "gated")


def live_samples(store: Store, name: str) -> Iterator[Sample]:
    if pointer := live(store, name):
        yield Sample("live_version", pointer.version)
        yield from _scores(store.version(name, pointer.version), "live")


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
    yield from (Sample("job_idle_seconds", idle[stage], (stage,)) for stage in idle)
    yield from (Sample("job_stage_seconds", durations[stage], (stage,)) for stage in durations)

    if trained := next((job for job in jobs if job.device), None):
        yield Sample("job_device", 1, (str(trained.device),))
        yield Sample("job_cpu_fallback", trained.fallback)


class _Families(Collector):
    def __init__(self, samples: Iterable[Sample]) -> None:
        self.samples = samples

    def collect(self) -> Iterable[Metric]:
        found: dict[str, GaugeMetricFamily] = {}
        for gauge, value, values in self.samples:
            if gauge not in found:
                labels, text = GAUGES[gauge]
                found[gauge] = GaugeMetricFamily(f"gptclf_{gauge}", text, labels=labels.split())
            # A path can hold a lone surrogate.
            encodable = [one.encode(errors="backslashreplace").decode() for one in values]
            found[gauge].add_metric(encodable, value)
        return found.values()


def _categories(report: GateReport) -> Iterator[Sample]:
    for question, result in ("forgetting", report.forgetting), ("serving", report.serving):
        if result is None:
            continue
        for name, counts in result.verdicts.items():
            for verdict, count in counts.items():
                yield Sample("gate_cases", count, (question, name, verdict))
        for name, category in result.categories.items():
            cases = len(category.guarded) + len(category.unguarded)
            yield Sample("gate_coverage_ratio", len(category.guarded) / cases, (question, name))
            if category.drift is not None:
                yield Sample("gate_drift_nats", category.drift, (question, name))


def _scores(version: Version, role: str) -> Iterator[Sample]:
    if test := version.manifest().evaluation.test:
        yield Sample("test_accuracy", test.accuracy, (role,))
        yield Sample("test_macro_f1", test.macro_f1, (role,))
        yield Sample("test_calibration_error", test.calibration_error, (role,))
        yield Sample("test_rows", test.rows, (role,))
        if recalls := [scores.recall for scores in test.classes.values() if scores.rows]:
            yield Sample("test_lowest_recall", min(recalls), (role,))


def _finished(job: Job) -> bool:
    """A refusal before the gate leaves no report, so nothing else would tell of it."""
    refused = job.exit_code == RefusedError.exit_code and job.stage in ("gate", "promote")
    return job.exit_code == 0 or refused


def _makes_up_for(failed: Job, later: Job) -> bool:
    """A job that ended before the failure, or only prepared, does not show that all is well."""
    worked = later.stage not in ("prepare", "wait")
    return _finished(later) and worked and later.heartbeat >= failed.heartbeat
