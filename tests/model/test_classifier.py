from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from gptclf.data.reader import SAMPLE, read_labelled
from gptclf.inference.engine import Engine
from gptclf.model import attention
from gptclf.model.checkpoint import hash_weights
from gptclf.model.device import CPU, fastest_precision
from gptclf.model.freeze import with_weights
from gptclf.model.packing import pack
from tests.support import METHODS, random_classifier

TEXTS = st.lists(st.lists(st.integers(0, 599), min_size=2, max_size=40), min_size=1, max_size=6)


@torch.no_grad()
def slow_probabilities(base, classifier, text):
    """One whole sequence through plain blocks, with nothing kept, skipped or packed."""
    spec, model = classifier.spec, with_weights(base.model, classifier.tuned_body(base.model))
    x = model.token_embedding(torch.tensor(text))
    adapters = [None] * spec.depth
    if spec.method == "readout":
        x = torch.cat([x, classifier.token[None]])

        def on_last_token(adapter, name, projection, x):
            return torch.cat([projection(x[:-1]), adapter(name, projection, x[-1:])])

        adapters = [partial(on_last_token, adapter) for adapter in classifier.adapters]
    _, layout = pack([range(len(x))], CPU)
    states, rotation = [model.place(x, layout.positions)], model.rotation(layout.positions)
    for block, adapter in zip(model.blocks, adapters, strict=True):
        states.append(block(states[-1], rotation, partial(attention.causal, layout), adapter))
    if not classifier.pool_head:  # so this is also the body that the gate tests
        return classifier.out_head(model.final_norm(states[-1][-1])).softmax(0)
    states = [F.layer_norm(state, [32]) for state in states]
    pooled = [states[depth][1 : len(text)].mean(0) for depth in spec.mean_at]
    pooled += [states[depth][len(text) - 1] for depth in spec.last_at]
    logits = classifier.out_head(states[-1][-1]) + classifier.pool_head(torch.cat(pooled))
    return logits.softmax(0)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=10)
@given(texts=TEXTS)
def test_any_batch_matches_the_slow_twin_text_by_text(family, method, texts):
    engine, texts = family, [*texts, texts[0], [*texts[0][:2], 5]]
    classifier = random_classifier(engine.base, method)
    expected = torch.stack([slow_probabilities(engine.base, classifier, text) for text in texts])
    torch.testing.assert_close(engine.classify(classifier, texts), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)]
)
def test_neighbours_do_not_change_gpt2s_answer(gpt2, method, precision, tolerance):
    """The tolerances are those in docs/serving.md: a batch's shape changes the order of sums."""
    if precision not in (torch.float32, fastest_precision(CPU)):
        pytest.skip("this CPU has no bf16")
    engine = Engine(gpt2.base, CPU, precision)
    classifier = random_classifier(gpt2.base, method, noise=0.002)
    texts = [engine.encode(classifier, row.text).tokens for row in read_labelled(SAMPLE).rows[::10]]
    alone = torch.cat([engine.classify(classifier, [text]) for text in texts])
    torch.testing.assert_close(engine.classify(classifier, texts), alone, atol=tolerance, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_swap_adds_a_head_and_leaves_the_base_bit_identical(tiny, method):
    classifier = random_classifier(tiny, method)
    assert isinstance(classifier.out_head, torch.nn.Linear)
    assert classifier.out_head.weight.shape == (3, 32)
    assert tiny.model.out_head.weight.shape == (600, 32)
    assert hash_weights(tiny.model) == tiny.weights_hash
