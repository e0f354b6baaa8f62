"""The gauges that come from a store. No label holds a version, a class or a text."""

from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_BY_CATEGORY = "classifier question category"

# Each one's labels and help.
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
    "classifier_readable": ("classifier", "0 if one of its records could not be read."),
    "store_readable": ("", "0 if a record could not be read."),
    "store_read_timestamp_seconds": ("", "When the store was as these gauges say."),
    "store_info": ("store", "Where the store is."),
    "exporter_info": ("url", "Where a browser reaches the exporter."),
}


class Sample(NamedTuple):
    gauge: str
    value: float
    labels: tuple[str, ...] = ()

    def of(self, classifier: str) -> "Sample":
        return Sample(self.gauge, self.value, (classifier, *self.labels))


def as_text(samples: Iterable[Sample]) -> bytes:
    """Only the gauges that have samples, so that texts of different gauges can be joined."""
    return generate_latest(_Families(samples))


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
