from collections import Counter

import pytest
import torch
import transformers

from gptclf.inference.detokenizer import Detokenizer
from gptclf.inference.sampling import SampledGeneration, Sampling


def generation(tiny, prompt=(0,), **sampling):
    return SampledGeneration(Detokenizer(tiny.tokenizer), prompt, 9, Sampling(**sampling))


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.2, 0.5, 0.3]),
        (1, 0.7, [0, 0.625, 0.375]),
        (0.5, 1, [4 / 38, 25 / 38, 9 / 38]),
        (1, 0, [0, 1, 0]),
        (1e-300, 1, [0, 1, 0]),
    ],
)
def test_sampling_follows_temperature_and_top_p(tiny, temperature, top_p, expected):
    sampled = generation(tiny, temperature=temperature, top_p=top_p)
    drawn = Counter(sampled.choose(torch.tensor([0.2, 0.5, 0.3]).log()) for _ in range(2000))
    # three standard errors
    assert [drawn[token] / 2000 for token in range(3)] == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize("spread", [0.1, 5])  # a flat distribution needs nearly every token
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(40, 1, 0), (0, 0.9, 0), (0, 1, 0.1), (300, 0.8, 0.01)]
)
def test_the_tokens_that_are_kept_are_those_of_transformers(spread, top_k, top_p, min_p):
    logits = torch.randn(9000, generator=torch.Generator().manual_seed(0)) * spread
    steps = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(top_k or 9000),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(steps)(None, logits[None].double()).softmax(1)[0]
    probs = Sampling(temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p).probs(logits)
    torch.testing.assert_close(probs / probs.sum(), expected)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),  # only this one counts the prompt
        ({"logit_bias": {2: 2.5}}, [2, 2, 2, 2]),
    ],
)
def test_penalties_and_biases_move_a_greedy_choice(tiny, sampling, expected):
    penalized, logits = generation(tiny, **sampling), torch.tensor([3.0, 2.0, 1.0])
    assert [penalized.choose(logits) for _ in expected] == expected
    assert logits.tolist() == [3, 2, 1]


def test_a_part_of_the_prompt_that_is_scored_again_counts_once(tiny):
    scored, logits = generation(tiny, prompt=[0, 1, 2, 0]), torch.eye(3)
    for start, end in (0, 2), (1, 2), (2, 3):
        scored.score_prompt(start, logits[start:end])
    assert [one.token for one in scored.prompt_logprobs] == [1, 2, 0]
