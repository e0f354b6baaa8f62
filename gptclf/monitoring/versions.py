"""What is exported of a classifier's newest gated version, and of its live one."""

from collections.abc import Iterator

from gptclf.gate.report import Answer
from gptclf.monitoring.series import Sample
from gptclf.store.live import live
from gptclf.store.store import Store
from gptclf.store.version import Version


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
    for question, answer in ("forgetting", report.forgetting), ("serving", report.serving):
        if answer:
            yield from _categories(question, answer)
    yield from _scores(version, "gated")


def live_samples(store: Store, name: str) -> Iterator[Sample]:
    if pointer := live(store, name):
        yield Sample("live_version", pointer.version)
        yield from _scores(store.version(name, pointer.version), "live")


def _categories(question: str, answer: Answer) -> Iterator[Sample]:
    for name, counts in answer.verdicts.items():
        for verdict, count in counts.items():
            yield Sample("gate_cases", count, (question, name, verdict))
    for name, category in answer.categories.items():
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
