"""Which flips are clear, and which are within what rounding does."""

from dataclasses import replace

import pytest
import torch

from gptclf.backends import CPU
from gptclf.gate.baseline import Reply, baseline_for, finish, record_baseline, shipped_baselines
from gptclf.gate.noise import margins, rounded, with_noise
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import load_suite
from gptclf.gate.tuned import Tuned, runner_for, tuned_base
from gptclf.gate.verdicts import excuse_noise, summarize
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.records.gate import BaselineReply, Difference
from tests.support import Listener, random_classifier, reference_model


@pytest.fixture(scope="module")
def suite(suite_folder):
    return load_suite(suite_folder)


@pytest.fixture(scope="module")
def baseline(engine, suite):
    return with_noise(engine.base, suite, record_baseline(engine, "tiny", suite))


def judged(baseline, flips, lost, won=(), margin=9.0, category=lambda n: "one"):
    """Judge 40 made-up cases, of which the base fails those that are `won`."""
    outputs, cases = {}, []
    for n in range(40):
        noise = {"flips": flips.get(n, 0), "wobble": 0.2}
        outputs[str(n)] = BaselineReply(tokens=[1], text="a", passed=n not in won, **noise)
        verdict = "regressed" if n in lost else "improved" if n in won else "unchanged"
        texts = {"prompt": "?", "baseline": "a", "candidate": "b", "faults": ["no"] * (n in lost)}
        cases.append(Difference(id=str(n), category=category(n), verdict=verdict, **texts))
    baseline = baseline.model_copy(update={"outputs": outputs})
    cases = excuse_noise(cases, baseline, {str(n): margin for n in lost})
    return summarize(cases, baseline, ["regressed"], {}, 0)


@pytest.mark.parametrize(
    ("flips", "margin", "status"), [(0, 9.0, "failed"), (0, 0.1, "passed"), (1 / 3, 9.0, "passed")]
)
def test_one_regression_refuses_only_if_the_case_is_firm_and_the_reply_far_off(
    baseline, flips, margin, status
):
    result = judged(baseline, {0: flips}, [0], margin=margin)
    assert (result.status, result.categories["one"].firm) == (status, 39 if flips else 40)
    (shown,) = result.broken or result.excused
    assert (shown.baseline, shown.candidate, shown.within_noise) == ("a", "b", status == "passed")


def test_many_fragile_cases_refuse_if_they_fall_the_same_way(baseline):
    lost = range(12)
    assert judged(baseline, {}, lost, margin=0.1).count("regressed") == 12
    assert judged(baseline, {}, lost, range(20, 30), margin=0.1).status == "passed"
    assert judged(baseline, dict.fromkeys(lost, 1), lost).status == "passed"  # as rounding does


def test_gains_in_one_category_do_not_hide_the_fall_of_another(baseline):
    result = judged(baseline, {}, range(12), range(20, 32), 0.1, lambda n: str(n // 20))
    assert [own.status for own in result.categories.values()] == ["failed", "passed"]


def test_the_stand_in_for_rounding_is_as_large_as_rounding_to_int8(tiny):
    weight = tiny.model.blocks[0].mlp_out.weight
    step = weight.abs().amax(1, keepdim=True) / 127
    adapter = rounded(tiny, 0).adapters[0]["mlp_out"]
    expected = ((weight / step).round() * step - weight).norm().item()
    assert (adapter.down @ adapter.up).norm().item() == pytest.approx(expected, rel=0.1)


def test_a_case_on_a_knifes_edge_is_found_fragile(tiny, suite):
    engine, case = Engine(tiny, CPU), suite.cases[0]
    first = record_baseline(engine, "tiny", suite).outputs[case.id].tokens[0]
    head = tiny.model.out_head.weight.clone()
    head[590:] = head[first] + 1e-3 * torch.randn(
        10, 32, generator=torch.Generator().manual_seed(0)
    )
    edgy = Tuned.of(tiny, {"out_head.weight": head})
    outputs = record_baseline(engine, "tiny", suite).model_copy(update={"passages": {}})
    assert with_noise(edgy, suite, outputs).outputs[case.id].firm is False


def test_a_case_for_question_1_alone_is_not_run_if_the_base_fails_it(engine, suite, baseline):
    cases = [case.model_copy(update={"replayed": False}) for case in suite.cases]
    tuned = tuned_base(engine.base, random_classifier(engine.base, "lora", 1e-6))
    result = Examiner(engine, replace(suite, cases=cases), baseline).did_it_forget(tuned)
    assert (result.count("unchanged"), result.categories["second"].unguarded) == (5, ["case-5"])


def test_noise_is_measured_once_and_kept_in_the_baseline(tiny, suite, baseline):
    assert all(0 < one.wobble < 1 for one in baseline.outputs.values())
    assert with_noise(tiny, suite, baseline, listener := Listener()) is baseline
    assert listener.said == ""


def test_a_margin_is_how_far_transformers_base_is_from_the_reply(
    tiny, tiny_folder, suite, baseline
):
    torch.manual_seed(0)
    weight = tiny.model.final_norm.weight
    tuned = Tuned.of(tiny, {"final_norm.weight": weight + torch.randn(32)})
    reply = Reply(tuned, suite.cases[0])
    finish([reply], runner_for(tuned).step)
    logits = reference_model(tiny_folder)(torch.tensor([reply.prompt + reply.tokens[:-1]])).logits
    logits = logits[0, len(reply.prompt) - 1 :].detach()
    expected = (logits.amax(1) - logits[range(len(logits)), reply.tokens]).max().item()
    assert margins(tiny, [reply], baseline)[reply.case.id] == pytest.approx(expected, abs=1e-3)
    assert expected > 0
    reply.prompt = reply.prompt[1:]  # as another tokenizer would give
    assert margins(tiny, [reply], baseline) == {}


def test_an_earlier_releases_baseline_is_not_stale_beside_the_wider_suite(smollm_folder):
    plain, engine = load_suite(), Engine(load_base(smollm_folder), CPU)
    (shipped,) = (one for one in shipped_baselines() if one.base.hash == engine.base.hash)
    unmeasured = {"flips": None, "wobble": None}
    outputs = {key: shipped.outputs[key].model_copy(update=unmeasured) for key in plain.categories}
    stored = shipped.model_copy(update={"suite": plain.hash, "outputs": outputs, "passages": {}})
    assert baseline_for(engine, shipped.base.id, plain, [stored]) is stored
    assert baseline_for(engine, shipped.base.id, plain.widened(chat=True), [stored]) == shipped
