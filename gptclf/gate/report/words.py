"""Each answer in a line, for the terminal and the page alike."""

from gptclf.records.gate import VERDICTS, Answer, Fitness, GateReport

QUESTIONS = (
    "Did the tuned weights forget?",
    "Is the base as served still the base?",
    "Is the classifier fit to be live?",
)
ROUTED = "Not blocking, by --on-forgetting route: only classification meets these weights."


def of_suite(answer: Answer) -> str:
    if not answer.verdicts:
        return "Weights untouched, verified by hash."
    counts = ", ".join(f"{n} {verdict}" for verdict in VERDICTS if (n := answer.count(verdict)))
    counts += f" ({answer.near_ties} near-ties excused)" if answer.near_ties else ""
    return f"{'Not covered: ' * (answer.status == 'not covered')}{counts}."


def of_fitness(fitness: Fitness) -> str:
    parts = [f"{'Better' if fitness.guessing.met else 'No better'} than guessing"]
    if minimums := fitness.minimums:
        parts.append(f"{sum(one.met for one in minimums)} of {len(minimums)} minimums met")
    if fitness.pinned:
        right = fitness.pinned - len(fitness.pinned_wrong)
        parts.append(f"{right} of {fitness.pinned} pinned examples right")
    if (comparison := fitness.comparison) is None:
        parts.append("no other version is live")
    elif overall := comparison.overall:
        parts.append(
            f"against version {comparison.live}, {overall.won} won and {overall.lost} lost "
            f"of {overall.rows:,} rows"
        )
    else:
        parts.append(f"not compared with version {comparison.live}")
    if comparison and comparison.added:
        parts.append(f"new classes: {len(comparison.added)}")
    return "; ".join(parts) + "."


def of_precisions(report: GateReport) -> str:
    line = f"It may be served in {', '.join(report.precisions)}."
    for trial in report.trials:
        line += f" {'In' if trial.approved else 'Not in'} {trial.precision}"
        if trial.loss is None:
            line += ": too few validation rows to try it on."
        else:
            line += (
                f", {trial.changed:.1%} of {trial.rows:,} validation answers change, accuracy by "
                f"{0 - trial.loss * 100:+.1f} points and confidence by {trial.shift:.3f}."
            )
    return line
