"""Results in words, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence

from gptclf.records.gate import (
    VERDICTS,
    AnyReport,
    Category,
    Difference,
    Fitness,
    GateReport,
    ReportedRow,
    SuiteResult,
)
from gptclf.records.training import Interval, Scores
from gptclf.records.version import Manifest

QUESTIONS = (
    "Did the tuned weights forget?",
    "Is the base as served still the base?",
    "Is the classifier fit to be live?",
)
ROUTED = "Not blocking, by --on-forgetting route: only classification meets these weights."
_MAX_SHOWN = 5
_MAX_CLASSES = 5
_MAX_CHARACTERS = 90  # of a text in the terminal


def of_suite(result: SuiteResult) -> str:
    if not result.verdicts:
        return "Weights untouched, verified by hash."
    counts = ", ".join(f"{n} {verdict}" for verdict in VERDICTS if (n := result.count(verdict)))
    counts += f"; {len(result.excused)} failed within noise" if result.excused else ""
    counts += f" ({result.near_ties} near-ties excused)" if result.near_ties else ""
    return f"Not covered: {counts}." if result.status == "not covered" else f"{counts}."


def of_slices(result: SuiteResult) -> str:
    if result.failed_slices:
        rises = (f"{name} {own.rise:+.1%}" for name, own in result.failed_slices.items())
        return f"The loss rises on {', '.join(rises)}."
    name, worst = max(result.slices.items(), key=lambda item: item[1].rise)
    return f"No slice of text fails. The loss rises most on {name}, {worst.rise:+.1%}."


def of_fitness(fitness: Fitness) -> str:
    if fitness.guessing.found is None:
        parts = ["Not scored"]
    else:
        parts = [f"{'Better' if fitness.guessing.met else 'No better'} than guessing"]
    if minimums := fitness.minimums:
        parts.append(f"{sum(one.met for one in minimums)} of {len(minimums)} minimums met")
    if fitness.pinned:
        right = fitness.pinned - len(fitness.pinned_wrong)
        parts.append(f"{right} of {fitness.pinned} pinned examples right")
    if fitness.corrections:
        right = fitness.corrections - len(fitness.corrections_wrong)
        parts.append(f"{right:,} of {fitness.corrections:,} corrections learned")
    if (comparison := fitness.comparison) is None:
        parts.append("no other version is live")
    elif overall := comparison.overall:
        parts.append(
            f"against version {comparison.live}, {overall.won} won and {overall.lost} lost "
            f"of {overall.rows:,} rows"
            + (f", and {overall.credited} credited for corrected rows" if overall.credited else "")
        )
    else:
        parts.append(f"not compared with version {comparison.live}")
    if comparison and comparison.added:
        parts.append(f"new classes: {len(comparison.added)}")
    if comparison and comparison.renamed:
        parts.append(f"renamed classes: {len(comparison.renamed)}")
    return "; ".join(parts) + "."


def of_precisions(report: GateReport) -> str:
    line = f"It may be served in {', '.join(report.precisions)}."
    for check in report.trials:
        line += f" {'In' if check.approved else 'Not in'} {check.precision}"
        if check.loss is None:
            line += ": too few texts to try it on."
        else:
            line += (
                f", {check.changed:.1%} of {check.rows:,} answers change, the expected "
                f"accuracy by {0 - check.loss * 100:+.1f} points and a probability by "
                f"{check.shift:.3f}."
            )
    return line


def training_lines(manifest: Manifest) -> Iterator[str]:
    training, scores = manifest.training, manifest.evaluation
    why = ", because those that do better on validation forgot" if training.held_back else ""
    if training.epochs:
        yield f"Kept epoch {training.chosen_epoch} of {len(training.epochs)}{why}."
    else:
        more = f" and {training.guessing.rows:,} unlabelled texts" if training.guessing else ""
        yield f"Learned from the classes' names, {training.rows:,} labelled rows{more}."
        if not scores.cross_validated:
            yield "With too few labelled rows to cross-validate, its confidence is not calibrated."
    if exits := manifest.spec.exits:
        shares = ", ".join(f"{one.leaving:.0%} after {one.depth}" for one in exits)
        yield f"Validation texts that need fewer than {manifest.spec.depth} blocks: {shares}."
    test, unseen = scores.test, scores.test_unseen
    if test is None:
        yield "Test: no rows, so the accuracy is unknown."
        return
    title = "Cross-validation" if scores.cross_validated == "test" else "Test"
    yield from score_lines(title, test, manifest.spec.multi_label)
    if training.guessing and scores.cross_validated == "test":
        yield "  Unless the labelled rows are a random sample, these can be far off: use --test."
    if unseen is None:
        yield "  Every test row also occurs in training, so these say nothing of new texts."
    elif unseen.rows < test.rows:
        yield f"  {unseen.accuracy:.2%} right on the {unseen.rows:,} rows not also in training"
    if scores.unevaluated:
        yield f"  Unevaluated classes: {', '.join(scores.unevaluated)}"


def to_label_lines(texts: Sequence[str], shown: bool) -> Iterator[str]:
    yield f"{len(texts):,} texts are most worth labelling next. --to-label FILE writes them all."
    for text in texts[:_MAX_SHOWN] if shown else ():
        yield f"  {short(text)}"


def score_lines(subject: str, test: Scores, multi_label: bool) -> Iterator[str]:
    accuracy = "all labels right" if multi_label else "accuracy"
    yield f"{subject}, on {test.rows:,} rows, with 95% intervals:"
    yield f"  {accuracy} {_share(test.accuracy, test.accuracy_interval)}"
    low, high = test.macro_f1_interval
    yield f"  macro-F1 {test.macro_f1:.3f} ({low:.3f} to {high:.3f})"
    yield f"  calibration error {test.calibration_error:.3f}"
    if test.abstention:
        precision = _share(test.abstention.precision, test.abstention.precision_interval)
        yield f"  It answers {test.abstention.coverage:.1%} of rows, with precision {precision}"
    weakest = sorted(test.classes.items(), key=lambda item: item[1].f1)[:_MAX_CLASSES]
    if len(weakest) < len(test.classes):
        yield f"  The weakest of {len(test.classes)} classes (--json has them all):"
    for label, own in weakest:
        recall = _share(own.recall, own.recall_interval)
        precision = _share(own.precision, own.precision_interval)
        yield f"    {label} ({own.rows:,} rows): recall {recall}, precision {precision}"


def gate_lines(report: AnyReport, page: str) -> Iterator[str]:
    yield f"The gate {'passed' if report.passed else 'REFUSED'} {report.subject}."
    for reason in report.reasons:
        yield f"  Reason: {reason}."
    if (forgetting := report.forgetting) and report.serving:
        yield f"  1. {QUESTIONS[0]} {of_suite(forgetting)}"
        for name, own in forgetting.categories.items():
            yield f"     {name}: {_category(own)}"
        if forgetting.slices:
            yield f"     {of_slices(forgetting)}"
        yield from _cases(forgetting.broken)
        if forgetting.excused and not forgetting.broken:
            yield "     These flips are within noise, and do not refuse:"
            yield from _cases(forgetting.excused)
        if forgetting.in_brief().blocks and getattr(report, "on_forgetting", None) == "route":
            yield f"     {ROUTED}"
        yield f"  2. {QUESTIONS[1]} {of_suite(report.serving)}"
        yield from _cases(report.serving.differences)
    if fitness := report.fitness:
        yield f"  3. {QUESTIONS[2]} {of_fitness(fitness)}"
        yield from _rows(fitness.pinned_wrong)
        if fitness.comparison and fitness.comparison.status == "failed":
            yield from _rows(fitness.comparison.flipped)
        if fitness.corrections_wrong:
            yield "     These corrections are still wrong, which does not refuse:"
            yield from _rows(fitness.corrections_wrong)
    if isinstance(report, GateReport) and report.passed:
        yield f"  {of_precisions(report)}"
    for note in report.notes:
        yield f"  Note: {note}."
    if report.remedies:
        yield "  Remedies:"
    for remedy in report.remedies:
        yield f"     {remedy.name}" + (f": {remedy.how}" if remedy.how else "")
    yield f"  Report: {page}"


def _category(own: Category) -> str:
    line = "not covered"
    if own.relative_drop is not None:
        line = f"passes {own.candidate_passes} where the base passes {len(own.guarded)}"
        line += "" if own.firm is None else f", {own.firm} of them firmly"
        line += f", relative drop {own.relative_drop:.0%}"
    return line + ("" if own.drift is None else f", KL drift {own.drift:.2g}")


def _cases(cases: Sequence[Difference]) -> Iterator[str]:
    for case in cases[:_MAX_SHOWN]:
        yield f"     {case.category}/{case.id}: {short(case.prompt)}"
        yield f"       base:      {short(case.baseline)}"
        faults = f"   [{short(case.faults[0])}]" if case.faults else ""
        yield f"       candidate: {short(case.candidate)}{faults}"
    if len(cases) > _MAX_SHOWN:
        yield f"     and {len(cases) - _MAX_SHOWN} more in the report."


def _rows(rows: Sequence[ReportedRow]) -> Iterator[str]:
    for row in rows[:_MAX_SHOWN]:
        before = "" if row.live is None else f", live: {', '.join(row.live)}"
        yield f"     {short(row.text or f'row {row.row[:12]}')}"
        labels, chosen = ", ".join(row.labels), ", ".join(row.candidate)
        yield f"       label: {labels}{before}, candidate: {chosen}"


def short(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."


def _share(value: float, interval: Interval) -> str:
    return f"{value:.2%} ({interval[0] * 100:.1f} to {interval[1] * 100:.1f})"
