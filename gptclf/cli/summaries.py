"""Results in words."""

from collections.abc import Iterator

from gptclf.gate.report import VERDICTS, Answer, GateReport
from gptclf.store.records import Manifest
from gptclf.store.version import Version

_MOST_CASES = 10


def training_lines(manifest: Manifest) -> Iterator[str]:
    training, scores = manifest.training, manifest.evaluation
    yield f"Kept epoch {training.chosen_epoch} of {len(training.epochs)}."
    if scores.test is None:
        yield "Test: no rows, so the accuracy is unknown."
        return
    test, unseen = scores.test, scores.test_unseen
    yield f"Test: accuracy {test.accuracy:.2%}, macro-F1 {test.macro_f1:.3f} ({test.rows:,} rows)."
    if unseen and unseen.rows < test.rows:
        yield f"  {unseen.accuracy:.2%} on the {unseen.rows:,} that do not also occur in training."
    if scores.unevaluated:
        yield f"  Unevaluated classes: {', '.join(scores.unevaluated)}"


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
