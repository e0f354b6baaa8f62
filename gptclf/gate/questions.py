"""The gate's questions about a candidate, and the decision that follows."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle

import torch

from gptclf.config import OnForgetting
from gptclf.gate.baseline import Baseline
from gptclf.gate.replies import get_replies
from gptclf.gate.report import Answer, Decision
from gptclf.gate.suite import Suite
from gptclf.gate.verdicts import compare
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import hash_weights
from gptclf.model.classifier import Classifier
from gptclf.model.freeze import freeze, with_weights
from gptclf.model.generation import Generation, step
from gptclf.progress import SILENT, Reporter

_DECODED_ONE_IN = 10  # this share of the cases goes through the KV cache for question 2


def decide(
    engine: Engine,
    candidate: Classifier,
    suite: Suite,
    baseline: Baseline,
    on_forgetting: OnForgetting = "block",
    reporter: Reporter = SILENT,
) -> Decision:
    """Ask both questions. The engine must hold the base that the baseline was recorded from."""
    if baseline.base.hash != engine.base.hash:
        return Decision(passed=False, reasons=["the baseline is stale: it is of another base"])
    if baseline.suite != suite.hash or baseline.outputs.keys() != suite.categories.keys():
        return Decision(passed=False, reasons=["the baseline is stale: it is of other cases"])
    forgetting = did_it_forget(engine, candidate, suite, baseline, reporter)
    serving = is_it_still_the_base(engine, candidate, suite, baseline, reporter)
    reasons = []
    if on_forgetting == "block" and forgetting.status == "failed":
        lost = forgetting.count("regressed")
        reasons.append(f"the tuned weights fail {lost} of the cases that the base passes")
    if on_forgetting == "block" and forgetting.status == "not covered":
        reasons.append("the base passes no case, so the suite cannot vouch for tuned weights")
    if serving.status == "failed":
        differing = len(serving.differences)
        reasons.append(f"the base as served departs from its baseline in {differing} of the cases")
    return Decision(
        passed=not reasons,
        regressions=forgetting.count("regressed") + serving.count("regressed"),
        reasons=reasons,
        forgetting=forgetting,
        serving=serving,
    )


def did_it_forget(
    engine: Engine, candidate: Classifier, suite: Suite, baseline: Baseline, reporter: Reporter
) -> Answer:
    """Question 1: the suite on the tuned body, with the base's own vocabulary head."""
    tuned = with_weights(engine.base.model, candidate.tuned_body(engine.base.model))
    if hash_weights(tuned) == engine.base.weights_hash:
        return Answer(status="weights untouched", verdicts={}, differences=[], near_ties=0)
    replies = get_replies(
        engine.base,
        suite.cases,
        partial(step, freeze(tuned, engine.device, torch.float32, generates=True)),
        {key: output.tokens for key, output in baseline.outputs.items()},
        on_progress=partial(reporter.progress, "Gate: tuned weights"),
    )
    answer = compare(suite, baseline, replies, failing=["regressed"])
    if all(case.faults(baseline.outputs[case.id].text) for case in suite.cases):
        return answer.model_copy(update={"status": "not covered"})
    return answer


def is_it_still_the_base(
    engine: Engine, candidate: Classifier, suite: Suite, baseline: Baseline, reporter: Reporter
) -> Answer:
    """Question 2: the suite through the serving engine, classifying before every step."""
    probes = cycle(case.prompt for case in suite.cases)

    def interleaved(running: Sequence[Generation]) -> None:
        engine.classify(candidate, [engine.encode(candidate, next(probes)).tokens])
        engine.step(running)

    replies = get_replies(
        engine.base,
        suite.cases,
        interleaved,
        {key: output.tokens for key, output in baseline.outputs.items()},
        decoded={case.id for case in suite.cases[::_DECODED_ONE_IN]},
        on_progress=partial(reporter.progress, "Gate: base as served"),
    )
    return compare(suite, baseline, replies, failing=["changed", "regressed", "improved"])
