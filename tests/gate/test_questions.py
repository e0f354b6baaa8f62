from functools import partial

import pytest
import torch

from gptclf.gate.baseline import record_baseline
from gptclf.gate.questions import decide
from gptclf.gate.replies import NEAR_TIE, Reply, get_replies
from gptclf.gate.suite import load_suite
from gptclf.gate.verdicts import verdict
from gptclf.inference.engine import Engine
from gptclf.model import attention
from gptclf.model.checkpoint import load_base
from gptclf.model.device import CPU
from gptclf.model.freeze import with_weights
from gptclf.model.generation import step
from tests.support import METHODS, random_classifier, save_tiny_gpt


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
    assert verdict(same_tokens=same, base_passed=before, candidate_passed=after) == expected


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


def test_checking_a_draft_gives_the_replies_of_plain_decoding(engine, suite, baseline):
    body = random_classifier(engine.base, "last-block", noise=0.05).tuned_body(engine.base.model)
    tuned = partial(step, with_weights(engine.base.model, body))
    expected = {key: output.tokens for key, output in baseline.outputs.items()}
    plain, drafted = (
        [reply.tokens for reply in get_replies(engine.base, suite.cases, tuned, known)]
        for known in ({}, expected)
    )
    assert plain == drafted != list(expected.values())


def test_a_suite_that_guards_nothing_does_not_pass_tuned_weights(engine):
    suite = load_suite()  # a random base passes none of the real cases
    baseline = record_baseline(engine, "tiny", suite)
    decision = decide(engine, random_classifier(engine.base, "last-block"), suite, baseline)
    assert (decision.passed, decision.forgetting.status) == (False, "not covered")


def test_an_adapter_that_leaks_into_generation_is_caught_even_when_routing(tiny, suite, baseline):
    class Leaky(Engine):
        def classify(self, classifier, texts):
            block = self.generator.block(0)
            block.forward = partial(type(block).forward, block, adapter=classifier.adapters[0])
            return super().classify(classifier, texts)

    candidate = random_classifier(tiny, "readout", noise=0.3)
    decision = decide(Leaky(tiny, CPU), candidate, suite, baseline, "route")
    assert (decision.passed, decision.serving.status) == (False, "failed")


def test_a_fault_that_only_decoding_shows_is_caught(engine, suite, baseline, monkeypatch):
    real = attention.cached

    def forgetful(caches, offsets, *rest):
        for cache, offset in zip(caches, offsets, strict=True):
            cache[:, :, :offset] = 0
        return real(caches, offsets, *rest)

    monkeypatch.setattr(attention, "cached", forgetful)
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
    reply = Reply(tiny.tokenizer, suite.cases[0], [7, 9], decode_all=True)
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
