import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptclf.backends import CPU, backend_for
from gptclf.classifiers.early_exit import MARGIN_RAMP, Exit
from gptclf.inference.load import record_probes, reproduces
from tests.slow_twin import slow_logits
from tests.support import random_classifier, varied_texts, with_exits

TEXT = st.lists(st.integers(1, 9), min_size=1, max_size=40).map(lambda tokens: [0, *tokens])
ASKED = st.lists(st.tuples(st.integers(0, 3), TEXT), min_size=1, max_size=12)
TEXTS = [[0, *range(n, 3 * n)] for n in range(1, 41)]


@pytest.fixture(scope="module")
def heads(family):
    kinds = ("readout", [0, 1, 2]), ("readout", [2]), ("linear", [0, 1]), ("readout", [])
    return [with_exits(family, random_classifier(family.base, m), depths) for m, depths in kinds]


def plainly(engine, head, texts):
    return torch.stack([slow_logits(engine.base, head, text) for text in texts])


@settings(max_examples=25)
@given(ASKED)
def test_texts_that_leave_early_and_those_that_stay_answer_as_each_does_alone(family, heads, asked):
    asks = [(heads[at], text) for at, text in asked]
    for (head, text), found in zip(asks, family.logits(asks), strict=True):
        # The order of sums, which the ramp multiplies.
        assert torch.allclose(found, plainly(family, head, [text])[0], atol=5e-3)


def test_bulk_work_takes_the_same_exits(family, heads):
    expected = plainly(family, heads[0], TEXTS).softmax(1)
    torch.testing.assert_close(family.classify(heads[0], TEXTS), expected, atol=1e-3, rtol=0)
    assert family.classify(heads[0], []).shape == (0, 3)


def test_each_exit_spares_the_later_blocks_some_rows(family, heads, monkeypatch):
    rows = []
    for block in family.backbone.blocks:
        begin = block.before_attention
        monkeypatch.setattr(
            block, "before_attention", lambda x, *a, f=begin: rows.append(len(x)) or f(x, *a)
        )
    asks = [(heads[0], text) for text in varied_texts(100, seed=1)]
    whole = torch.stack([q.logits for q in family.trace(heads[0], [text for _, text in asks])])
    assert not torch.allclose(torch.stack(family.logits(asks)), whole, atol=0.1)
    assert rows[0] == rows[2] > rows[3] > rows[4] > rows[5]


@pytest.mark.skipif(not backend_for(CPU).has_int8, reason="this is no x86 CPU")
def test_in_int8_no_neighbours_leaving_changes_an_answer(family, heads):
    int8, asks = family.at("int8"), [(heads[0], text) for text in TEXTS]
    alone = [int8.logits([ask])[0] for ask in asks]
    torch.testing.assert_close(int8.logits(asks), alone, atol=1e-3, rtol=0)  # the heads' own sums


def test_an_answer_passes_to_the_exit_gradually_and_a_rare_rival_holds_it_back():
    own = Exit(2, 2, needed_margin=3)
    own.head.weight.copy_(torch.eye(2))
    own.head.bias.zero_()
    margins = torch.tensor([3 - MARGIN_RAMP / 2, 3, 3 + MARGIN_RAMP / 2])
    features = torch.stack([margins, torch.zeros(3)], 1)
    assert own(features)[1].tolist() == [0, 0.5, 1]
    own.lift[1] = 1
    assert (own(features)[1].tolist(), own(features.flip(1))[1].tolist()) == ([0] * 3, [0, 0.5, 1])


def test_a_text_beyond_an_exits_reach_stays_however_sure_the_exit_is():
    own = Exit(2, 2, needed_margin=-1)
    own.centre += 3
    own.scale += 0.1
    features = torch.tensor([[3.0, 3], [3, 12], [3, 12.75], [3, 13], [-1000, 3]])
    assert own(features)[1].tolist() == pytest.approx([1, 1, 0.5, 0, 0], abs=1e-4)


def test_probes_pass_every_block_however_sure_an_exit_is(engine):
    head = with_exits(engine, random_classifier(engine.base, "readout"), [0])
    head.exits["0"].needed_margin = -100
    probes = record_probes(engine, head)
    head.token.data += torch.arange(32)
    assert not reproduces(engine, head, probes)


@pytest.mark.parametrize("depth", ["0", "1", "2"])
@pytest.mark.parametrize("fault", ["always class 0", "lets all leave", "no limit on distance"])
def test_probes_run_every_exit_though_no_probe_leaves_there(engine, depth, fault):
    head = with_exits(engine, random_classifier(engine.base, "readout"))
    own = head.exits[depth]
    own.scale *= 2
    probes = record_probes(engine, head)
    assert reproduces(engine, head, probes)
    if fault == "always class 0":
        own.head.bias[0] += 50
    elif fault == "lets all leave":
        own.needed_margin -= 50
    else:
        own.scale.zero_()
    assert not reproduces(engine, head, probes)


def test_exits_with_no_stored_outputs_must_still_be_finite(engine):
    head = with_exits(engine, random_classifier(engine.base, "readout"))
    older = [probe.model_copy(update={"exits": []}) for probe in record_probes(engine, head)]
    assert reproduces(engine, head, older)
    head.exits["1"].head.bias[0] = torch.nan
    assert not reproduces(engine, head, older)
