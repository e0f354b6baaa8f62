import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptclf.backends import CPU
from gptclf.classifiers.activations import compute_activations
from gptclf.data.reader import SAMPLE, read_labelled
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import hash_tensor
from tests.slow_twin import slow_logits
from tests.support import METHODS, random_classifier

TEXTS = st.lists(st.lists(st.integers(0, 599), min_size=2, max_size=40), min_size=1, max_size=6)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=10)
@given(texts=TEXTS)
def test_any_batch_matches_the_slow_twin_text_by_text(family, method, texts):
    engine, texts = family, [*texts, texts[0], [*texts[0][:2], 5]]
    classifier = random_classifier(engine.base, method)
    expected = torch.stack([slow_logits(engine.base, classifier, text) for text in texts]).softmax(
        1
    )
    torch.testing.assert_close(engine.classify(classifier, texts), expected, atol=1e-4, rtol=0)
    activations = compute_activations(engine.backbone, texts, classifier.needs)
    as_trained = classifier(engine.backbone, activations)
    if classifier.pool_head:
        as_trained = classifier.add_ngrams(
            as_trained + classifier.pool_head(activations.pooled), texts
        )
    torch.testing.assert_close(as_trained.softmax(1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)]
)
def test_neighbours_do_not_change_gpt2s_answer(gpt2, method, precision, tolerance):
    """The tolerances are those in docs/serving.md: a batch's shape changes the order of sums."""
    if precision not in (torch.float32, gpt2.dtype):
        pytest.skip("this CPU has no bf16")
    engine = Engine(gpt2.base, CPU, precision)
    classifier = random_classifier(gpt2.base, method, noise=0.002).for_inference(CPU, precision)
    texts = [engine.encode(classifier, row.text).tokens for row in read_labelled(SAMPLE).rows[::10]]
    alone = torch.cat([engine.classify(classifier, [text]) for text in texts])
    torch.testing.assert_close(engine.classify(classifier, texts), alone, atol=tolerance, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_swap_adds_a_head_and_leaves_the_base_bit_identical(tiny, method):
    classifier = random_classifier(tiny, method)
    assert isinstance(classifier.out_head, torch.nn.Linear)
    assert classifier.out_head.weight.shape == (3, 32)
    assert tiny.model.out_head.weight.shape == (600, 32)
    assert {n: hash_tensor(t) for n, t in tiny.model.state_dict().items()} == tiny.tensor_hashes
