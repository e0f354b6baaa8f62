from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gptclf.inference.generation import Generation
from tests.support import finish, reference_greedy, reference_model

PROMPT = [5, 300, 41, 77]


def greedy(engine, prompt=PROMPT, count=12, **more):
    return finish(engine, Generation(engine.base.tokenizer, prompt, count, **more))


def test_generations_that_join_a_batch_late_match_transformers(family, family_folder):
    engine, reference = family, reference_model(family_folder)
    reference.generation_config.eos_token_id = engine.base.tokenizer.ends
    prompts = [PROMPT, [9], list(range(1, 291))]  # the last ends on the final position
    generations = []
    for prompt in prompts:
        generations.append(Generation(engine.base.tokenizer, prompt, 30))
        engine.step([one for one in generations if not one.finish_reason])
    finish(engine, *generations)
    assert [g.tokens for g in generations] == [reference_greedy(reference, p, 30) for p in prompts]


@given(right=st.integers(0, 12), rest=st.lists(st.integers(0, 599), max_size=15))
def test_a_draft_never_changes_the_reply(engine, right, rest):
    plain = greedy(engine).tokens
    assert greedy(engine, draft=plain[:right] + rest).tokens == plain


def test_a_right_draft_takes_one_step(engine):
    generation = Generation(engine.base.tokenizer, PROMPT, 12, draft=greedy(engine).tokens)
    engine.step([generation])
    assert generation.finish_reason == "length"


def test_a_stop_string_is_found_across_tokens_and_left_out(tiny):
    tokens = tiny.tokenizer.encode("good luck with it")
    generation = Generation(tiny.tokenizer, PROMPT, 50, ["never", "k w"], draft=tokens[:-1])
    generation.accept(torch.eye(600)[tokens])
    assert (generation.text, generation.finish_reason) == ("good luc", "stop")


def test_end_of_text_stops_the_reply_and_has_no_text(tiny):
    generation = Generation(tiny.tokenizer, PROMPT, 50)
    generation.accept(torch.eye(600)[tiny.tokenizer.ends])
    assert (generation.text, generation.finish_reason) == ("", "stop")


@pytest.mark.parametrize("most", [1, 7, 30])
def test_prompts_read_in_parts_give_the_same_tokens(family, most):
    def pair():
        tokenizer = family.base.tokenizer
        return [
            Generation(tokenizer, range(5, 25), 9, draft=[7, 8]),
            Generation(tokenizer, [9] * 15, 9),
        ]

    whole, parts = pair(), pair()
    finish(family, *whole)
    while running := [one for one in parts if not one.done]:
        family.step(running, most)
    assert [one.tokens for one in parts] == [one.tokens for one in whole]


@given(
    st.text("ab\u00e9\U0001f600", max_size=12),
    st.lists(st.text("ab\u00e9", min_size=1, max_size=3), max_size=2),
)
def test_what_is_certain_is_never_taken_back(tiny, text, stop):
    tokens = tiny.tokenizer.encode(text + ".")
    generation, seen = Generation(tiny.tokenizer, [0], len(tokens), stop), []
    for token in tokens:
        if not generation.done:
            generation.take(token)
            seen.append(generation.stable_text)
    assert all(later.startswith(earlier) for earlier, later in pairwise(seen))
    assert seen[-1] == generation.text
