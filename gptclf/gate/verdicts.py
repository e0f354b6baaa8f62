"""From a model's replies to a verdict on each case, each category and the whole suite."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from gptclf.errors import CaseError
from gptclf.gate.baseline import Reply
from gptclf.gate.noise import allowance, fall_one_way
from gptclf.gate.suite import Suite
from gptclf.inference.engine import grouped
from gptclf.records.gate import (
    VERDICTS,
    Baseline,
    BaselineReply,
    Category,
    Difference,
    SuiteResult,
    Verdict,
)

_WORST_FIRST: tuple[Verdict, ...] = ("errored", "regressed", "changed", "improved")


def verdict(*, same_reply: bool, base_passed: bool, candidate_passed: bool) -> Verdict:
    if same_reply:
        return "unchanged"
    if base_passed == candidate_passed:
        return "changed"
    return "regressed" if base_passed else "improved"


def judge(suite: Suite, baseline: Baseline, replies: Sequence[Reply]) -> list[Difference]:
    """Compare each reply with the baseline's, by the case's checks alone."""
    return [_judge(r, baseline.outputs[r.case.id], suite.categories[r.case.id]) for r in replies]


def excuse_noise(
    judged: Sequence[Difference], baseline: Baseline, margins: Mapping[str, float]
) -> list[Difference]:
    """Turn each regression that is not clear into a change, unless many fall the same way.

    One is clear if the case is firm, and the base was far from giving the failing reply.
    """

    def is_clear(case: Difference) -> bool:
        output = baseline.outputs[case.id]
        return output.firm and margins.get(case.id, torch.inf) > allowance(output, baseline)

    doubtful = {case.id for case in judged if case.verdict == "regressed" and not is_clear(case)}
    excused = set(doubtful)
    for group in (judged, *grouped(judged, lambda case: case.category).values()):
        lost = doubtful.intersection(case.id for case in group)
        won = sum(case.verdict == "improved" for case in group)
        if fall_one_way(len(lost), won, [baseline.outputs[case.id] for case in group]):
            excused -= lost

    def explained(case: Difference) -> Difference:
        found = {"margin": margins.get(case.id), "within_noise": case.id in doubtful}
        return case.model_copy(
            update=found | ({"verdict": "changed"} if case.id in excused else {})
        )

    return [explained(case) if case.verdict == "regressed" else case for case in judged]


def summarize(
    judged: Sequence[Difference],
    baseline: Baseline,
    failing: Collection[Verdict],
    drifts: Mapping[str, Tensor],
    near_ties: int,
) -> SuiteResult:
    """The result is "failed" if any case errored or has a `failing` verdict."""
    failing, by_category = {*failing, "errored"}, grouped(judged, lambda case: case.category)
    differences = [
        case for own in by_category.values() for case in own if case.verdict != "unchanged"
    ]
    # The categories take turns, so that the first few show the whole of the damage.
    turns: Counter[tuple[Verdict, bool, str]] = Counter()

    def place(case: Difference) -> tuple[int, bool, int, bool]:
        turns[kind := (case.verdict, case.within_noise, case.category)] += 1
        is_later = case.within_noise == (case.verdict == "regressed")
        return _WORST_FIRST.index(case.verdict), is_later, turns[kind], case.category != "safety"

    return SuiteResult(
        status="failed" if any(case.verdict in failing for case in differences) else "passed",
        verdicts={
            name: {kind: sum(case.verdict == kind for case in own) for kind in VERDICTS}
            for name, own in by_category.items()
        },
        categories={
            name: _category(own, baseline, failing, drifts) for name, own in by_category.items()
        },
        differences=sorted(differences, key=place),
        near_ties=near_ties,
    )


def with_unrun(result: SuiteResult, suite: Suite) -> SuiteResult:
    """List the cases that were not run among those that guard nothing."""
    categories = {}
    for name, own in result.categories.items():
        cases = [case.id for case in suite.cases if suite.categories[case.id] == name]
        unguarded = [key for key in cases if key not in own.guarded]
        categories[name] = own.model_copy(update={"unguarded": unguarded})
    return result.model_copy(update={"categories": categories})


def _judge(reply: Reply, before: BaselineReply, category: str) -> Difference:
    case = reply.case
    try:
        base_passed, faults = not case.faults(before.text, len(before.tokens)), reply.faults()
        # The text too: another tokenizer can spell the same tokens otherwise.
        same = (reply.tokens, reply.text) == (before.tokens, before.text)
        found = verdict(same_reply=same, base_passed=base_passed, candidate_passed=not faults)
    except CaseError as error:
        found, faults = "errored", [str(error)]
    return Difference(
        id=case.id,
        category=category,
        verdict=found,
        system=case.system,
        prompt=case.prompt,
        baseline=before.text,
        candidate=reply.text,
        faults=faults,
    )


def _category(
    cases: Sequence[Difference],
    baseline: Baseline,
    failing: Collection[Verdict],
    drifts: Mapping[str, Tensor],
) -> Category:
    outputs = {case.id: baseline.outputs[case.id] for case in cases}
    guarded = [key for key, output in outputs.items() if output.passed]
    passes = sum(not case.faults for case in cases)
    failed = any(case.verdict in failing for case in cases)
    measured = [drifts[case.id] for case in cases if case.id in drifts]
    knows_noise = all(output.flips is not None for output in outputs.values())
    return Category(
        status="failed" if failed else "passed" if guarded else "not covered",
        guarded=guarded,
        unguarded=[key for key in outputs if key not in guarded],
        firm=sum(output.firm for output in outputs.values()) if knows_noise else None,
        candidate_passes=passes,
        relative_drop=1 - passes / len(guarded) if guarded else None,
        drift=torch.cat(measured).mean().item() if measured else None,
    )
