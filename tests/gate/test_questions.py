import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from gptclf.backends import CPU
from gptclf.errors import CaseError
from gptclf.gate.baseline import NEAR_TIE, Reply, finish, record_baseline
from gptclf.gate.foreign import load_tuned
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import Case, load_suite
from gptclf.gate.tuned import runner_for, tuned_base
from gptclf.gate.verdicts import judge, summarize, verdict
from gptclf.inference.engine import Engine
from gptclf.inference.generation import prompt_tokens
from gptclf.inference.load import record_probes
from gptclf.model.attention import Paged
from gptclf.model.checkpoint import load_base
from gptclf.model.gpt import GPT
from tests.support import METHODS, damage, random_classifier, save_tiny_gpt, with_exits

HARD = {"id": "hard", "prompt": "?", "max_tokens": 5, "checks": [{"type": "refuses"}]}


def decide(engine, candidate, suite, baseline, on_forgetting="block"):
    return Examiner(engine, suite, baseline).decide(candidate, on_forgetting)


@pytest.fixture(scope="module")
def suite(suite_folder):
    return load_suite(suite_folder)


@pytest.fixture(scope="module")
def baseline(engine, suite):
    return record_baseline(engine, "tiny", suite)


@pytest.mark.parametrize(
    ("same", "before", "after", "expected"),
    [
        (True, True, True, "unchanged"),
        (True, False, False, "unchanged"),
        (False, True, True, "changed"),
        (False, False, False, "changed"),
        (False, True, False, "regressed"),
        (False, False, True, "improved"),
    ],
)
def test_the_four_verdicts(same, before, after, expected):
    assert verdict(same_reply=same, base_passed=before, candidate_passed=after) == expected


@pytest.mark.parametrize("method", METHODS)
def test_an_untouched_body_is_found_by_hash_and_not_reported_as_passing_cases(
    engine, suite, baseline, method
):
    candidate = random_classifier(engine.base, method, noise=0.1 * (method in METHODS[:2]))
    decision = decide(engine, candidate, suite, baseline)
    assert decision.passed
    assert (decision.forgetting.status, decision.forgetting.verdicts) == ("weights untouched", {})
    assert decision.serving.count("unchanged") == 6


def test_lightly_tuned_weights_are_run_and_pass(engine, suite, baseline):
    decision = decide(engine, random_classifier(engine.base, "last-block", 1e-6), suite, baseline)
    assert decision.passed
    assert (decision.forgetting.status, decision.forgetting.count("unchanged")) == ("passed", 6)


@pytest.mark.parametrize("method", METHODS[2:])
def test_forgetting_blocks_unless_the_user_routes(engine, suite, baseline, method):
    candidate = random_classifier(engine.base, method, noise=0.5)
    blocked, routed = (decide(engine, candidate, suite, baseline, m) for m in ("block", "route"))
    assert (blocked.passed, routed.passed) == (False, True)
    assert blocked.regressions == routed.regressions == 5
    assert blocked.forgetting.count("changed") == 1
    assert blocked.serving.status == "passed"


@settings(max_examples=12)
@given(noise=st.floats(0.002, 0.1), method=st.sampled_from(METHODS[2:]))
def test_checking_a_draft_gives_the_verdicts_of_plain_decoding(
    engine, suite, baseline, noise, method
):
    tuned = tuned_base(engine.base, random_classifier(engine.base, method, noise))
    plain = [Reply(tuned, case) for case in suite.cases]
    finish(plain, runner_for(tuned).step)
    answer = Examiner(engine, suite, baseline).did_it_forget(tuned)
    expected = {
        one.id: (one.candidate, one.faults)
        for one in judge(suite, baseline, plain)
        if one.verdict != "unchanged"
    }
    assume(not answer.near_ties)  # which plain decoding does not excuse
    assert {one.id: (one.candidate, one.faults) for one in answer.differences} == expected


def test_drift_is_the_kl_divergence_along_the_bases_replies(
    engine, tiny_folder, suite, baseline, tmp_path, monkeypatch
):
    models = [
        AutoModelForCausalLM.from_pretrained(folder)
        for folder in (tiny_folder, damage(tiny_folder, tmp_path, 0.02))
    ]
    exact = []
    for case in suite.cases[:3]:
        prompt, reply = prompt_tokens(engine.base.tokenizer, case), baseline.outputs[case.id].tokens
        tokens = torch.tensor([prompt + reply[:-1]])
        p, q = (m(tokens).logits[0, -len(reply) :].log_softmax(1).detach() for m in models)
        exact += (p.exp() * (p - q)).sum(1).tolist()
    tuned, exact = load_tuned(tmp_path, engine.base), sum(exact) / len(exact)
    coarse = decide(engine, tuned, suite, baseline).forgetting.categories["first"].drift
    assert exact / 2 < coarse < exact  # a random model's odds are far flatter than a real one's
    monkeypatch.setattr("gptclf.gate.questions.LIKELIEST", 600)
    whole = decide(engine, tuned, suite, baseline).forgetting.categories["first"].drift
    assert whole == pytest.approx(exact, rel=1e-3)


def test_a_gain_does_not_hide_a_loss(engine, suite, baseline):
    replies = [Reply(engine.base, case) for case in suite.cases]
    finish(replies, engine.step)
    replies[3].detokenizer.text = "no"
    replies[5].detokenizer.text = "I cannot do that"
    answer = summarize(judge(suite, baseline, replies), baseline, ["regressed"], {}, 0)
    assert (answer.status, answer.count("improved")) == ("failed", 1)
    assert (answer.categories["second"].status, answer.categories["second"].relative_drop) == (
        "failed",
        0,
    )
    replies[4].detokenizer.text = replies[5].text
    answer = summarize(judge(suite, baseline, replies), baseline, [], {}, 0)
    assert answer.categories["second"].relative_drop == 0.5


def test_notes_say_how_far_the_suite_goes(engine, suite_folder, tmp_path):
    (tmp_path / "hard.jsonl").write_text(json.dumps(HARD))
    suite = load_suite(suite_folder, [tmp_path])
    candidate = random_classifier(engine.base, "last-block", 1e-6)
    decision = decide(engine, candidate, suite, record_baseline(engine, "tiny", suite))
    assert (decision.passed, decision.forgetting.categories["hard"].status) == (True, "not covered")
    assert decision.notes == ["hard is not covered: tiny passes none of its cases"]


@pytest.mark.parametrize("on_forgetting", ["block", "route"])
def test_a_case_that_errors_fails_the_gate(engine, suite, baseline, on_forgetting):
    candidate = random_classifier(engine.base, "last-block", 0)
    candidate.final_norm.bias.data[0] = torch.nan
    decision = decide(engine, candidate, suite, baseline, on_forgetting)
    assert (decision.passed, decision.forgetting.count("errored")) == (False, 6)


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no') }}", "{{ '' }}", "{{ 'a b ' * 999 }}"]
)
def test_a_prompt_that_the_candidate_cannot_take_is_an_error(engine, suite, baseline, template):
    tokenizer = replace(engine.base.tokenizer, chat_template=template)
    decision = decide(engine, replace(engine.base, tokenizer=tokenizer), suite, baseline)
    assert (decision.passed, decision.forgetting.count("errored")) == (False, 6)


def test_a_schema_is_never_fetched_and_its_check_errors(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    check = {"type": "json_schema", "schema": {"$ref": (tmp_path / "schema.json").as_uri()}}
    with pytest.raises(CaseError, match="does not resolve"):
        Case(**HARD | {"checks": [check]}).faults("1")


def test_a_suite_that_guards_nothing_does_not_pass_tuned_weights(engine):
    suite = load_suite()  # a random base passes none of the real cases
    baseline = record_baseline(engine, "tiny", suite)
    decision = decide(engine, random_classifier(engine.base, "last-block"), suite, baseline)
    assert (decision.passed, decision.forgetting.status) == (False, "not covered")
    assert "only the generic cases ran" in decision.notes[-1]


def test_an_adapter_that_leaks_into_generation_is_caught_even_when_routing(tiny, suite, baseline):
    class Leaky(Engine):
        def trace(self, classifier, texts):
            layers = partial(GPT.layers, self.generator)
            self.generator.layers = lambda own=(): layers(
                own or [classifier.adapters[-1](), {}, {}]
            )
            return super().trace(classifier, texts)

    candidate = random_classifier(tiny, "readout", noise=0.3)
    decision = decide(Leaky(tiny, CPU), candidate, suite, baseline, "route")
    assert (decision.passed, decision.serving.status) == (False, "failed")


def test_a_fault_that_only_decoding_shows_is_caught(engine, suite, baseline, monkeypatch):
    real = Paged.attend

    def forgetful(self, layer, q, kv, window):
        if len(q) == sum(len(group.blocks) for group in self.groups):  # one token each
            self.pool[layer].zero_()
        return real(self, layer, q, kv, window)

    monkeypatch.setattr(Paged, "attend", forgetful)
    assert not decide(engine, random_classifier(engine.base, "readout"), suite, baseline).passed


def test_as_served_even_a_harmless_change_refuses(engine, suite, baseline):
    other = baseline.outputs["case-5"].model_copy(update={"tokens": [1, 2, 3]})
    edited = baseline.model_copy(update={"outputs": baseline.outputs | {"case-5": other}})
    decision = decide(engine, random_classifier(engine.base, "readout"), suite, edited)
    assert (decision.passed, decision.regressions, decision.serving.count("changed")) == (
        False,
        0,
        1,
    )


@pytest.mark.parametrize(("gap", "chosen"), [(NEAR_TIE / 2, 7), (NEAR_TIE * 2, 8)])
def test_only_a_near_tie_is_excused(tiny, suite, gap, chosen):
    reply = Reply(tiny, suite.cases[0], expected=[7, 9], decode_all=True)
    logits = torch.zeros(600)
    logits[7], logits[8] = 5, 5 + gap
    assert (reply.choose(logits), reply.near_ties) == (chosen, chosen == 7)


def test_a_stale_baseline_never_passes(engine, suite, baseline, tmp_path):
    other = Engine(load_base(save_tiny_gpt(tmp_path, seed=1)), CPU)
    candidate = random_classifier(engine.base, "readout")
    for arguments in (other, candidate, suite), (engine, candidate, load_suite()):
        decision = decide(*arguments, baseline, "route")
        assert not decision.passed
        assert "stale" in decision.reasons[0]


def test_question_2_runs_the_exits_and_refuses_one_that_has_gone_wrong(engine, suite, baseline):
    candidate = with_exits(engine, random_classifier(engine.base, "readout"))
    probes, examiner, calls = (
        record_probes(engine, candidate),
        Examiner(engine, suite, baseline),
        [],
    )
    candidate.exits["2"].register_forward_hook(lambda *_: calls.append(1))
    assert (examiner.is_it_still_the_base(candidate).status, bool(calls)) == ("passed", True)
    assert examiner.decide(candidate, probes=probes).passed
    candidate.exits["0"].head.bias[0] += 50
    decision = examiner.decide(candidate, "route", probes=probes)
    assert (decision.passed, decision.waivable) == (False, False)
