"""The gate's metrics. They come from the store at each scrape, so they outlive any job."""

from collections.abc import Iterable

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gptclf.errors import GptclfError
from gptclf.store.live import live
from gptclf.store.store import Store

_PER_CLASSIFIER = {
    "gate_passed": "1 if the gate passed the newest gated version, 0 if it refused.",
    "gate_regressions": "Cases that the base passes and that version fails.",
    "gate_weights_untouched": "1 if that version's body has the base's hash.",
    "gate_version": "The newest gated version.",
    "gate_timestamp_seconds": "When the gate decided.",
    "live_version": "The version that the store's pointer names.",
}


class GateCollector(Collector):
    """Series are per classifier and never per version, so they stay few."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def collect(self) -> Iterable[Metric]:
        gauges = {
            key: GaugeMetricFamily(f"gptclf_{key}", text, labels=["classifier"])
            for key, text in _PER_CLASSIFIER.items()
        }
        cases = GaugeMetricFamily(
            "gptclf_gate_cases",
            "Cases by verdict, for the newest gated version.",
            labels=["classifier", "question", "category", "verdict"],
        )
        readable = self.store.folder.exists("store.json")
        for name in self.store.names():
            try:
                for key, value in self._values(name, cases).items():
                    gauges[key].add_metric([name], value)
            except (GptclfError, OSError):
                readable = False
        yield from (*gauges.values(), cases)
        yield GaugeMetricFamily("gptclf_store_readable", "0 if a record was not.", value=readable)

    def _values(self, name: str, cases: GaugeMetricFamily) -> dict[str, float]:
        values: dict[str, float] = {}
        if pointer := live(self.store, name):
            values["live_version"] = pointer.version
        reports = (version.latest_report() for version in self.store.versions(name))
        if report := next(filter(None, reports), None):
            untouched = report.forgetting and report.forgetting.status == "weights untouched"
            values |= {
                "gate_passed": report.passed,
                "gate_regressions": report.regressions,
                "gate_weights_untouched": bool(untouched),
                "gate_version": report.version,
                "gate_timestamp_seconds": report.created.timestamp(),
            }
            for question, answer in ("forgetting", report.forgetting), ("serving", report.serving):
                for category, counts in answer.verdicts.items() if answer else ():
                    for verdict, count in counts.items():
                        cases.add_metric([name, question, category, verdict], count)
        return values
