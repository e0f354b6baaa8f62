import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptclf.backends import CPU, backend_for
from gptclf.backends.base import Backend
from gptclf.inference.engine import Engine
from tests.slow_twin import slow_logits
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
        alone = slow_logits(family.base, head, text)
        assert torch.allclose(found, alone, atol=1e-3)  # the order of sums


def test_a_large_batch_answers_as_its_texts_do_alone(family, heads):
    asks = [(heads[n % 4], [0, *range(n % 3 + 1, 9 + n * 5)]) for n in range(11)]
    for ask, found in zip(asks, family.logits(asks), strict=True):
        assert torch.allclose(found, family.logits([ask])[0], atol=1e-3)


def test_frozen_body_heads_share_one_pass_over_a_text(family, heads, monkeypatch):
    block, rows = family.backbone.blocks[0], []
    real = block.before_attention
    monkeypatch.setattr(
        block, "before_attention", lambda x, *rest: rows.append(len(x)) or real(x, *rest)
    )
    family.logits([(head, [0, 5, 6, 7, 8]) for head in heads[:4]])
    assert rows == [5 + 3]


@pytest.mark.parametrize("method", METHODS)
def test_in_its_fastest_form_a_classifier_answers_as_before(tiny, method):
    engine, classifier = Engine(tiny, CPU), random_classifier(tiny, method)
    settled = copy.deepcopy(classifier).for_inference(CPU, engine.dtype)
    before, after = (engine.classify(one, [[0, 5, 6], [0, 9]]) for one in (classifier, settled))
    assert torch.allclose(before, after, atol=0.01)


def test_the_plain_way_with_several_adapters_equals_the_cpus():
    owners, x = torch.tensor([1, 1, 0]), torch.randn(3, 32)
    down, up = torch.randn(2, 32, 8), torch.randn(2, 8, 96)
    plain, cpu = (
        b.batched_lora(owners, None, torch.float32) for b in (Backend(CPU), backend_for(CPU))
    )
    torch.testing.assert_close(plain(x, down, up), cpu(x, down, up))
