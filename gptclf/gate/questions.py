"""Questions 1 and 2, which the suite answers case by case, and the decision that follows."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from gptclf.backends import return_free_memory
from gptclf.choices import OnForgetting
from gptclf.classifiers.base import Classifier
from gptclf.gate.baseline import Reply, Step, finish
from gptclf.gate.checks import Refuses
from gptclf.gate.corpus import ScoredPassage, judge_slices
from gptclf.gate.noise import margins, with_noise, worth_running
from gptclf.gate.suite import Case, Suite, load_suite
from gptclf.gate.tuned import Tuned, runner_for, tuned_base
from gptclf.gate.verdicts import excuse_noise, judge, summarize, with_unrun
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import reproduces
from gptclf.model.checkpoint import Base
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import Probe
from gptclf.records.gate import (
    Baseline,
    Decision,
    Fitness,
    SuiteResult,
    Verdict,
)
from gptclf.records.training import Forgetting

_MAX_DECODED = 8  # cases that go through the KV cache for question 2
LIKELIEST = 256  # tokens kept for each position. All others count as one, which bounds memory


class Examiner:
    """Runs the suite. The engine must hold the base that the baseline was recorded from."""

    def __init__(
        self, engine: Engine, suite: Suite, baseline: Baseline, reporter: Reporter = SILENT
    ) -> None:
        self.engine = engine
        self.suite = suite
        self.baseline = baseline
        self.replayed = [case for case in suite.cases if case.replayed]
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
        if baseline.suite != suite.hash or baseline.outputs.keys() != {c.id for c in suite.cases}:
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
            notes=[*self._notes(serving), *_unapplied(tuned)],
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
        base, suite = self.engine.base, self.suite
        baseline = self.baseline = with_noise(base, suite, self.baseline, self.reporter)
        if not self._drifts:
            replies = self._replies(base, self.replayed)
            self._run_base(replies, runner_for(base).step, "Suite: base", for_drift=True)
        drifts: dict[str, Tensor] = {}

        def measure(key: str, logits: Tensor) -> None:
            if key in self._drifts and self._drifts[key].probs:
                drifts[key] = self._drifts[key].measure(logits)

        replies = self._replies(tuned, worth_running(suite, baseline))
        for reply in replies:
            reply.on_logits = partial(measure, reply.case.id)
        scored = [ScoredPassage(tuned, passage) for passage in suite.passages]
        progress = partial(self.reporter.progress, "Suite: tuned weights")
        finish([*replies, *scored], runner_for(tuned).step, progress)
        judged = judge(suite, baseline, replies)
        lost = [r for r, case in zip(replies, judged, strict=True) if case.verdict == "regressed"]
        judged = excuse_noise(judged, baseline, margins(base, lost, baseline))
        result = with_unrun(
            summarize(judged, baseline, ["regressed"], drifts, _near_ties(replies)), suite
        )
        result = result.model_copy(
            update={"slices": judge_slices(suite, baseline.passages, scored)}
        )
        if result.failed_slices:
            return result.model_copy(update={"status": "failed"})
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
        lengths = {case.id: len(self.baseline.outputs[case.id].tokens) for case in self.replayed}
        longest_first = sorted(lengths, key=lambda key: -lengths[key])
        decoded = longest_first[len(lengths) // 2 :][:_MAX_DECODED]
        return self._replies(self.engine.base, self.replayed, decoded)

    def judge_as_served(self, replies: Sequence[Reply]) -> SuiteResult:
        judged = judge(self.suite, self.baseline, replies)
        failing: list[Verdict] = ["changed", "regressed", "improved"]
        return summarize(judged, self.baseline, failing, {}, _near_ties(replies))

    def _replies(
        self, model: Base, cases: Sequence[Case], decoded: Collection[str] = ()
    ) -> list[Reply]:
        outputs = [self.baseline.outputs[case.id] for case in cases]
        return [
            Reply(model, case, output.hinted, output.tokens, decode_all=case.id in decoded)
            for case, output in zip(cases, outputs, strict=True)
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
        if set(self.suite.case_hashes.values()) <= set(
            load_suite().widened(chat=True).case_hashes.values()
        ):
            yield "only the generic cases ran: `gptclf scaffold` writes some for your own task"


def _unapplied(tuned: Base) -> Iterator[str]:
    if isinstance(tuned, Tuned) and tuned.rules and (names := tuned.rules.not_applied):
        yield f"its generation config also sets {', '.join(names)}, which the gate does not apply"


def _near_ties(replies: Sequence[Reply]) -> int:
    return sum(reply.near_ties for reply in replies)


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
        if together := sum(case.within_noise for case in forgetting.broken):
            yield f"{together} of those could each be noise, but too many fall the same way"
    if on_forgetting == "block" and forgetting.failed_slices:
        rises = [f"{name} by {own.rise:.0%}" for name, own in forgetting.failed_slices.items()]
        yield f"the tuned weights' loss rises on {', '.join(rises)}"
    if on_forgetting == "block" and forgetting.status == "not covered":
        yield "the base passes no case, so the suite cannot vouch for tuned weights"
    if serving.status == "failed":
        differing = len(serving.differences)
        yield f"the base as served departs from its baseline in {differing} of the cases"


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
