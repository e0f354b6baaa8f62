"""Compares replies with the baseline, case by case: a gain never offsets a loss."""

from collections.abc import Collection, Sequence

from gptclf.gate.baseline import Baseline
from gptclf.gate.replies import Reply
from gptclf.gate.report import VERDICTS, Answer, Difference, Verdict
from gptclf.gate.suite import Suite


def verdict(*, same_tokens: bool, base_passed: bool, candidate_passed: bool) -> Verdict:
    if same_tokens:
        return "unchanged"
    if base_passed == candidate_passed:
        return "changed"
    return "regressed" if base_passed else "improved"


def compare(
    suite: Suite, baseline: Baseline, replies: Sequence[Reply], failing: Collection[Verdict]
) -> Answer:
    """The answer is "failed" if any case has a `failing` verdict."""
    counts = {category: dict.fromkeys(VERDICTS, 0) for category in suite.categories.values()}
    differences = []
    for case, reply in zip(suite.cases, replies, strict=True):
        before, faults = baseline.outputs[case.id], case.faults(reply.text)
        found = verdict(
            same_tokens=reply.tokens == before.tokens,
            base_passed=not case.faults(before.text),
            candidate_passed=not faults,
        )
        counts[suite.categories[case.id]][found] += 1
        if found != "unchanged":
            differences.append(
                Difference(
                    id=case.id,
                    category=suite.categories[case.id],
                    verdict=found,
                    prompt=case.prompt,
                    baseline=before.text,
                    candidate=reply.text,
                    faults=faults,
                )
            )
    return Answer(
        status="failed" if any(d.verdict in failing for d in differences) else "passed",
        verdicts=counts,
        differences=sorted(differences, key=lambda d: d.verdict != "regressed"),
        near_ties=sum(reply.near_ties for reply in replies),
    )
