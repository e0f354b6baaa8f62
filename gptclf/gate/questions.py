"""Questions 1 and 2, which the suite answers case by case, and the decision that follows."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from gptclf.backends import return_free_memory
from gptclf.choices import OnForgetting
from gptclf.classifiers.base import Classifier
from gptclf.errors import CaseError
from gptclf.gate.baseline import Reply, Step, finish
from gptclf.gate.checks import Refuses
from gptclf.gate.suite import Suite, load_suite
from gptclf.gate.tuned import runner_for, tuned_base
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import reproduces
from gptclf.model.checkpoint import Base
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import Probe
from gptclf.records.gate import (
    VERDICTS,
    Baseline,
    BaselineReply,
    Category,
    Decision,
    Difference,
    Fitness,
    SuiteResult,
    Verdict,
)
from gptclf.records.training import Forgetting

_MAX_DECODED = 8  # cases that go through the KV cache for question 2
LIKELIEST = 256  # tokens kept for each position. All others count as one, which bounds memory
_WORST_FIRST: tuple[Verdict, ...] = ("errored", "regressed", "changed", "improved")


class Examiner:
    """Runs the suite. The engine must hold the base that the baseline was recorded from."""

    def __init__(
        self, engine: Engine, suite: Suite, baseline: Baseline, reporter: Reporter = SILENT
    ) -> None:
        self.engine = engine
        self.suite = suite
        self.baseline = baseline
        self.reporter = reporter
        self._drifts: dict[str, _Drift] = {}  # by case, from the base's first pass

    def decide(
        self,
        candidate: Classifier | Base,
        on_forgetting: OnForgetting = "block",
        fitness: Fitness | None = None,
        probes: Sequence[Probe] = (),
    ) -> Decision:
        """Decide on a classifier, with its stored probes, or on a model tuned elsewhere."""
        base, suite, baseline = self.engine.base, self.suite, self.baseline
        if baseline.base.hash != base.hash:
            return Decision(passed=False, reasons=["the baseline is stale: it is of another base"])
        if baseline.suite != suite.hash or baseline.outputs.keys() != suite.categories.keys():
            return Decision(passed=False, reasons=["the baseline is stale: it is of other cases"])
        tuned = candidate if isinstance(candidate, Base) else tuned_base(base, candidate)
        beside = None if isinstance(candidate, Base) else candidate
        serving = self.is_it_still_the_base(beside, for_drift=tuned.hash != base.hash)
        forgetting = self.did_it_forget(tuned)
        reasons = list(_reasons(forgetting, serving, on_forgetting))
        if beside and probes and not reproduces(self.engine, beside, probes):
            reasons.append(
                "the classifier as served does not give the outputs that it was trained to"
            )
        reasons += fitness.reasons if fitness else []
        return Decision(
            passed=not reasons,
            regressions=forgetting.count("regressed") + serving.count("regressed"),
            reasons=reasons,
            notes=list(self._notes(serving)),
            forgetting=forgetting,
            serving=serving,
            fitness=fitness,
        )

    def checkpoint(self, candidate: Classifier) -> Forgetting:
        """Answer question 1 for a checkpoint, during training."""
        if not candidate.method.tunes_body:  # the base's sums are checked when training ends
            return SuiteResult(status="weights untouched").in_brief()
        return_free_memory()
        result = self.did_it_forget(tuned_base(self.engine.base, candidate))
        return_free_memory()
        return result.in_brief()

    def did_it_forget(self, tuned: Base) -> SuiteResult:
        """Answer question 1 by running the suite on the tuned weights."""
        if tuned.hash == self.engine.base.hash:
            return SuiteResult(status="weights untouched")
        if not self._drifts:
            base = self.engine.base
            self._run_base(
                self._replies(base), runner_for(base).step, "Suite: base", for_drift=True
            )
        drifts: dict[str, Tensor] = {}

        def measure(key: str, logits: Tensor) -> None:
            if self._drifts[key].probs:
                drifts[key] = self._drifts[key].measure(logits)

        replies = self._replies(tuned)
        for reply in replies:
            reply.on_logits = partial(measure, reply.case.id)
        progress = partial(self.reporter.progress, "Suite: tuned weights")
        finish(replies, runner_for(tuned).step, progress)
        result = compare(self.suite, self.baseline, replies, ["regressed"], drifts)
        if all(category.status == "not covered" for category in result.categories.values()):
            return result.model_copy(update={"status": "not covered"})
        return result

    def is_it_still_the_base(
        self, beside: Classifier | None, for_drift: bool = False
    ) -> SuiteResult:
        """Answer question 2 by running the suite as served, with a classification at each step."""
        engine, cases = self.engine, self.suite.cases
        texts = cycle(case.prompt for case in cases)

        def interleaved(running: Sequence[Generation]) -> None:
            if beside:  # through every block and every early exit
                engine.trace(beside, [engine.encode(beside, next(texts)).tokens])
            engine.step(running)

        replies = self.replies_as_served()
        self._run_base(replies, interleaved, "Suite: base as served", for_drift)
        return self.judge_as_served(replies)

    def replies_as_served(self) -> list[Reply]:
        """Return the base's replies, not yet run. A few of them go through the KV cache."""
        # From the median length down, because each token decoded costs a step of its own.
        lengths = {key: len(output.tokens) for key, output in self.baseline.outputs.items()}
        longest_first = sorted(lengths, key=lambda key: -lengths[key])
        return self._replies(self.engine.base, longest_first[len(lengths) // 2 :][:_MAX_DECODED])

    def judge_as_served(self, replies: Sequence[Reply]) -> SuiteResult:
        return compare(self.suite, self.baseline, replies, ["changed", "regressed", "improved"], {})

    def _replies(self, model: Base, decoded: Collection[str] = ()) -> list[Reply]:
        outputs = [self.baseline.outputs[case.id] for case in self.suite.cases]
        return [
            Reply(model, case, output.hinted, output.tokens, decode_all=case.id in decoded)
            for case, output in zip(self.suite.cases, outputs, strict=True)
        ]

    def _run_base(self, replies: Sequence[Reply], step: Step, task: str, for_drift: bool) -> None:
        if for_drift:
            for reply in replies:
                drift = self._drifts[reply.case.id] = _Drift()
                reply.on_logits = drift.record
        finish(replies, step, partial(self.reporter.progress, task))

    def _notes(self, serving: SuiteResult) -> Iterator[str]:
        base = self.baseline.base.id
        for name, category in serving.categories.items():
            if not category.guarded:
                yield f"{name} is not covered: {base} passes none of its cases"
        guarded = {key for category in serving.categories.values() for key in category.guarded}
        imitated = [
            bool(case.examples) or self.baseline.outputs[case.id].hinted
            for case in self.suite.cases
            if case.id in guarded and any(isinstance(check, Refuses) for check in case.checks)
        ]
        if any(imitated):
            yield (
                f"in {sum(imitated)} of its {len(imitated)} refusals, {base} refuses only by "
                "imitating examples, which is no sign that it is safe"
            )
        if set(self.suite.case_hashes.values()) <= set(load_suite().case_hashes.values()):
            yield "only the generic cases ran: `gptclf scaffold` writes some for your own task"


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
) -> SuiteResult:
    """Judge each reply. The result is "failed" if any errored or has a `failing` verdict."""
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

    return SuiteResult(
        status="failed" if any(d.verdict in failing for d in differences) else "passed",
        verdicts={
            name: {kind: sum(d.verdict == kind for d, _ in cases) for kind in VERDICTS}
            for name, cases in judged.items()
        },
        categories=categories,
        differences=sorted(differences, key=place),
        near_ties=sum(reply.near_ties for reply in replies),
    )


def _reasons(
    forgetting: SuiteResult, serving: SuiteResult, on_forgetting: OnForgetting
) -> Iterator[str]:
    if errored := forgetting.count("errored"):
        yield f"{errored} of the cases could not be judged on the tuned weights"
    if on_forgetting == "block" and (lost := forgetting.count("regressed")):
        where = [
            f"{n} in {name}" for name, c in forgetting.verdicts.items() if (n := c["regressed"])
        ]
        yield f"the tuned weights fail {lost} of the cases that the base passes: {', '.join(where)}"
    if on_forgetting == "block" and forgetting.status == "not covered":
        yield "the base passes no case, so the suite cannot vouch for tuned weights"
    if serving.status == "failed":
        differing = len(serving.differences)
        yield f"the base as served departs from its baseline in {differing} of the cases"


def _judge(reply: Reply, before: BaselineReply, category: str) -> tuple[Difference, bool]:
    """Compare a reply with the baseline's, and also return whether the base passes."""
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


class _Drift:
    """Keeps the base's next-token probabilities along one reply, to compare a model's with."""

    def __init__(self) -> None:
        self.tokens: list[Tensor] = []  # each is [positions, LIKELIEST]
        self.probs: list[Tensor] = []  # each is [positions, LIKELIEST + 1]

    def record(self, logits: Tensor) -> None:
        self.tokens.append(logits.topk(min(LIKELIEST, logits.shape[1]), sorted=False).indices)
        self.probs.append(_probs_and_rest(logits, self.tokens[-1]))

    def measure(self, logits: Tensor) -> Tensor:
        """Return the KL divergence, in nats, at each position that both models have."""
        tokens, base = torch.cat(self.tokens)[: len(logits)], torch.cat(self.probs)[: len(logits)]
        other = _probs_and_rest(logits[: len(tokens)], tokens)
        return (base * (base / other).log()).sum(1).clamp(min=0)


def _probs_and_rest(logits: Tensor, tokens: Tensor) -> Tensor:
    probs = logits.softmax(1)
    kept = probs.gather(1, tokens)
    # Summed, because one minus the others would be mostly rounding error.
    rest = probs.scatter_(1, tokens, 0).sum(1, keepdim=True)
    return torch.cat([kept, rest], 1).double().clamp(min=1e-30)
