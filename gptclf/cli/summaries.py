"""Results in words."""

from collections.abc import Iterator

from gptclf.gate.report import VERDICTS, Answer, GateReport
from gptclf.store.records import Manifest
from gptclf.store.version import Version
from gptclf.training.records import Interval

_MOST_CASES = 10
_MOST_CLASSES = 5


def training_lines(manifest: Manifest) -> Iterator[str]:
    training, scores = manifest.training, manifest.evaluation
    yield f"Kept epoch {training.chosen_epoch} of {len(training.epochs)}."
    test, unseen = scores.test, scores.test_unseen
    if test is None:
        yield "Test: no rows, so the accuracy is unknown."
        return
    accuracy = "all labels right" if manifest.spec.multi_label else "accuracy"
    yield f"Test, on {test.rows:,} rows, with 95% intervals:"
    yield f"  {accuracy} {_share(test.accuracy, test.accuracy_interval)}"
    low, high = test.macro_f1_interval
    yield f"  macro-F1 {test.macro_f1:.3f} ({low:.3f} to {high:.3f})"
    yield f"  calibration error {test.calibration_error:.3f}"
    if unseen is None:
        yield "  Every test row also occurs in training, so these say nothing of new texts."
    elif unseen.rows < test.rows:
        yield f"  {accuracy} {unseen.accuracy:.2%} on the {unseen.rows:,} rows not also in training"
    if test.abstention:
        precision = _share(test.abstention.precision, test.abstention.precision_interval)
        yield f"  It answers {test.abstention.coverage:.1%} of rows, with precision {precision}"
    weakest = sorted(test.classes.items(), key=lambda item: item[1].f1)[:_MOST_CLASSES]
    if len(weakest) < len(test.classes):
        yield f"  The weakest of {len(test.classes)} classes (--json has them all):"
    for label, own in weakest:
        recall = _share(own.recall, own.recall_interval)
        precision = _share(own.precision, own.precision_interval)
        yield f"    {label} ({own.rows:,} rows): recall {recall}, precision {precision}"
    if scores.unevaluated:
        yield f"  Unevaluated classes: {', '.join(scores.unevaluated)}"


def _share(value: float, interval: Interval) -> str:
    return f"{value:.2%} ({interval[0] * 100:.1f} to {interval[1] * 100:.1f})"


def gate_lines(version: Version, report: GateReport) -> Iterator[str]:
    yield f"The gate {'passed' if report.passed else 'REFUSED'} {version}."
    for reason in report.reasons:
        yield f"  Reason: {reason}."
    if report.forgetting and report.serving:
        yield f"  1. Did the tuned weights forget? {_counts(report.forgetting)}"
        yield from _cases(report.forgetting, only_regressed=True)
        if report.forgetting.status == "failed" and report.on_forgetting == "route":
            yield "     Not blocking, by --on-forgetting route: only classification meets them."
        elif report.forgetting.status == "failed":
            yield "     Remedies: --method readout, which cannot forget; a lower --lr; or keep the"
            yield "     weights for classification alone, with no retraining:"
            yield f"     gptclf gate {version.name} {version.number} --on-forgetting route"
        yield f"  2. Is the base as served still the base? {_counts(report.serving)}"
        yield from _cases(report.serving, only_regressed=False)
    yield f"  Report: {version.report_path(version.reports()[-1])}"


def _counts(answer: Answer) -> str:
    if not answer.verdicts:
        return "Weights untouched, verified by hash."
    counts = ", ".join(f"{n} {verdict}" for verdict in VERDICTS if (n := answer.count(verdict)))
    return counts + (f" ({answer.near_ties} near-ties excused)." if answer.near_ties else ".")


def _cases(answer: Answer, *, only_regressed: bool) -> Iterator[str]:
    cases = [d for d in answer.differences if d.verdict == "regressed" or not only_regressed]
    for case in cases[:_MOST_CASES]:
        yield f"     {case.category}/{case.id}: {case.prompt}"
        yield f"       base:      {case.baseline.strip()}"
        faults = f"   [{case.faults[0]}]" if case.faults else ""
        yield f"       candidate: {case.candidate.strip()}{faults}"
    if len(cases) > _MOST_CASES:
        yield f"     and {len(cases) - _MOST_CASES} more in the report."
