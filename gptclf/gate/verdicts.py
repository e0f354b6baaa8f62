"""Compares replies with the baseline, case by case: a gain never offsets a loss."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from gptclf.errors import CaseError
from gptclf.gate.records import Baseline, Output
from gptclf.gate.replies import Reply
from gptclf.gate.report import VERDICTS, Answer, Category, Difference, Verdict
from gptclf.gate.suite import Suite

_WORST_FIRST: tuple[Verdict, ...] = ("errored", "regressed", "changed", "improved")


def verdict(*, same_reply: bool, base_passed: bool, candidate_passed: bool) -> Verdict:
    if same_reply:
        return "unchanged"
    if base_passed == candidate_passed:
        return "changed"
    return "regressed" if base_passed else "improved"


def compare(
    suite: Suite,
    baseline: Baseline,
    replies: Sequence[Reply],
    failing: Collection[Verdict],
    drifts: Mapping[str, Tensor],
) -> Answer:
    """The answer is "failed" if any case errored or has a `failing` verdict."""
    judged: dict[str, list[tuple[Difference, bool]]] = defaultdict(list)
    for reply in replies:
        category = suite.categories[reply.case.id]
        judged[category].append(_judge(reply, baseline.outputs[reply.case.id], category))
    failing = {*failing, "errored"}
    categories = {name: _category(cases, failing, drifts) for name, cases in judged.items()}
    differences = [d for cases in judged.values() for d, _ in cases if d.verdict != "unchanged"]
    # The categories take turns, so that the first few show the whole of the damage.
    turns: Counter[tuple[Verdict, str]] = Counter()

    def place(case: Difference) -> tuple[int, int, bool]:
        turns[case.verdict, case.category] += 1
        turn = turns[case.verdict, case.category]
        return _WORST_FIRST.index(case.verdict), turn, case.category != "safety"

    return Answer(
        status="failed" if any(d.verdict in failing for d in differences) else "passed",
        verdicts={
            name: {kind: sum(d.verdict == kind for d, _ in cases) for kind in VERDICTS}
            for name, cases in judged.items()
        },
        categories=categories,
        differences=sorted(differences, key=place),
        near_ties=sum(reply.near_ties for reply in replies),
    )


def _judge(reply: Reply, before: Output, category: str) -> tuple[Difference, bool]:
    """With whether the base passes."""
    case, base_passed = reply.case, before.passed
    try:
        base_passed, faults = not case.faults(before.text), reply.faults()
        # The text too: another tokenizer can spell the same tokens otherwise.
        same = (reply.tokens, reply.text) == (before.tokens, before.text)
        found = verdict(same_reply=same, base_passed=base_passed, candidate_passed=not faults)
    except CaseError as error:
        found, faults = "errored", [str(error)]
    difference = Difference(
        id=case.id,
        category=category,
        verdict=found,
        system=case.system,
        prompt=case.prompt,
        baseline=before.text,
        candidate=reply.text,
        faults=faults,
    )
    return difference, base_passed


def _category(
    cases: Sequence[tuple[Difference, bool]],
    failing: Collection[Verdict],
    drifts: Mapping[str, Tensor],
) -> Category:
    guarded = [case.id for case, base_passed in cases if base_passed]
    passes = sum(not case.faults for case, _ in cases)
    failed = any(case.verdict in failing for case, _ in cases)
    measured = [drifts[case.id] for case, _ in cases if case.id in drifts]
    return Category(
        status="failed" if failed else "passed" if guarded else "not covered",
        guarded=guarded,
        unguarded=[case.id for case, base_passed in cases if not base_passed],
        candidate_passes=passes,
        relative_drop=1 - passes / len(guarded) if guarded else None,
        drift=torch.cat(measured).mean().item() if measured else None,
    )
