import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptclf.inference.engine import Engine
from gptclf.model.device import CPU
from gptclf.model.frozen import frozen_pass
from tests.support import METHODS, random_classifier

TEXT = st.lists(st.integers(1, 4), min_size=1, max_size=60).map(lambda tokens: [0, *tokens])
KINDS = [("readout", {}), ("readout", {"rank": 3, "modules": "mlp_in"}), ("readout", {"rank": 20})]
KINDS += [("linear", {}), ("lora", {})]


@pytest.fixture(scope="module")
def heads(family):
    return [random_classifier(family.base, method, **more) for method, more in KINDS]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, len(KINDS) - 1), TEXT), min_size=1, max_size=9))
def test_any_heads_on_any_texts_answer_as_each_does_alone(family, heads, asked):
    asks = [(heads[at], text) for at, text in asked]
    for (head, text), found in zip(asks, family.logits(asks), strict=True):
        frozen = frozen_pass(family.trunk, [text], head.needs)
        alone = head.logits(head.state(family.trunk, frozen), frozen.pooled)[0]
        assert torch.allclose(found, alone, atol=1e-3)  # the order of sums


def test_a_large_batch_answers_as_its_texts_do_alone(family, heads):
    asks = [(heads[n % 4], [0, *range(n % 3 + 1, 9 + n * 5)]) for n in range(11)]
    for ask, found in zip(asks, family.logits(asks), strict=True):
        assert torch.allclose(found, family.logits([ask])[0], atol=1e-3)


def test_untouched_heads_share_one_pass_over_a_text(family, heads, monkeypatch):
    block, rows = family.trunk.block(0), []
    real = block.begin
    monkeypatch.setattr(block, "begin", lambda x, *rest: rows.append(len(x)) or real(x, *rest))
    family.logits([(head, [0, 5, 6, 7, 8]) for head in heads[:4]])
    assert rows == [5 + 3]


@pytest.mark.parametrize("method", METHODS)
def test_a_settled_classifier_answers_as_before(tiny, method):
    engine, classifier = Engine(tiny, CPU), random_classifier(tiny, method)
    settled = copy.deepcopy(classifier).settle(CPU, engine.precision)
    before, after = (engine.classify(one, [[0, 5, 6], [0, 9]]) for one in (classifier, settled))
    assert torch.allclose(before, after, atol=0.01)
