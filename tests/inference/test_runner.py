"""The KV pool, and how generations share it."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from gptclf import backends
from gptclf.backends import CPU, backend_for
from gptclf.backends.base import Backend
from gptclf.errors import OverloadedError
from gptclf.inference import kv_pool, runner
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.kv_pool import BLOCK_TOKENS
from gptclf.inference.scheduler import Scheduler
from gptclf.model.checkpoint import load_base
from tests.support import eventually, finish, reference_model, save_tiny_gpt


def with_blocks(base, blocks):
    return Engine(base, CPU, torch.float32, blocks * BLOCK_TOKENS * base.model.config.kv_size * 4)


def endless(base, prompt, count, **attributes):
    generation = Generation(replace(base.tokenizer, ends=[]), list(prompt), count)
    vars(generation).update(attributes)
    return generation


def alone(engine, generation):
    twin = endless(engine.base, generation.prompt, generation.max_tokens, cache_scope=None)
    return finish(engine, twin).tokens


@settings(max_examples=15)
@given(seed=st.integers(0, 999), blocks=st.integers(7, 20), room=st.sampled_from([5, 16, 999]))
def test_no_reply_depends_on_the_pools_size_or_on_its_neighbours(engine, seed, blocks, room):
    pick, small = random.Random(seed), with_blocks(engine.base, blocks)
    shared = pick.choices(range(600), k=70)
    prompts = [shared[: pick.randint(0, 70)] + [n] * pick.randint(1, 9) for n in range(6)]
    generations = [endless(engine.base, prompt, pick.randint(1, 30)) for prompt in prompts]
    pool = small.runner.pool
    while running := [one for one in generations if not one.done]:
        assert small.step(running, room)
        assert pool.used_bytes + pool.cached_bytes <= pool.size * pool.block_bytes <= pool.budget
    assert pool.used_bytes == 0
    assert [one.tokens for one in generations] == [alone(engine, one) for one in generations]


def test_memory_is_taken_as_tokens_arrive_and_not_for_the_longest_reply(tiny, monkeypatch):
    monkeypatch.setattr(kv_pool, "FIRST_BYTES", 0)
    engine, generation = with_blocks(tiny, 1000), endless(tiny, [1, 2, 3], 300)
    pool, held = engine.runner.pool, []
    for _ in range(40):
        engine.step([generation])
        held.append(pool.used_bytes // pool.block_bytes)
    assert (held[0], held[-1], pool.size) == (1, 3, 3)
    assert generation.tokens == alone(Engine(tiny, CPU), endless(tiny, [1, 2, 3], 40))


def test_a_later_turn_reuses_the_earlier_ones_but_only_in_its_own_scope(family):
    engine, base = Engine(family.base, CPU), family.base
    first = finish(engine, endless(base, range(40), 30))
    for scope, reused in [("another key", 0), (None, 0), ("", 64)]:
        turn = endless(base, [*first.prompt, *first.tokens, 5, 6], 9, cache_scope=scope)
        assert (finish(engine, turn).reused, turn.tokens) == (reused, alone(family, turn))


def test_a_prompt_that_is_all_cached_still_gives_its_first_token(tiny):
    engine = Engine(tiny, CPU)
    first, again = (finish(engine, endless(tiny, range(32), 4)) for _ in range(2))
    assert (again.reused, again.tokens) == (16, first.tokens)


def test_unused_prefixes_make_the_pool_grow_only_so_far(tiny, monkeypatch):
    monkeypatch.setattr(kv_pool, "FIRST_BYTES", 0)
    engine = with_blocks(tiny, 80)
    for n in range(40):
        finish(engine, endless(tiny, [n] * 33, 1))
    assert 10 <= engine.runner.pool.size <= 20


def test_a_long_prompt_that_waits_for_room_is_not_passed_by_short_ones(tiny):
    engine = with_blocks(tiny, 10)
    holder, long, short = (endless(tiny, [n] * size, 5) for n, size in enumerate((70, 150, 3)))
    engine.step([holder, long])
    engine.step([short, holder, long])
    assert (long.tokens, short.tokens) == ([], [])
    assert finish(engine, long, short, holder).tokens == alone(Engine(tiny, CPU), long)


def test_the_context_is_what_the_base_and_the_pool_allow(tiny):
    assert [with_blocks(tiny, blocks).context for blocks in (3, 1000)] == [48, 320]


def test_a_device_with_no_memory_left_refuses_a_prompt_and_then_serves_again(tiny, monkeypatch):
    engine = with_blocks(tiny, 10)
    with monkeypatch.context() as patch:
        patch.setattr(Backend, "free_memory", lambda self: 0)
        with pytest.raises(OverloadedError, match="no memory"):
            engine.step([endless(tiny, [1], 2)])
    assert finish(engine, endless(tiny, [1], 2)).done


@pytest.mark.parametrize("fault", ["in the pass", "in choosing"])
def test_one_generations_failure_spares_the_others(engine, fault):
    good, bad = endless(engine.base, [1, 2], 9), endless(engine.base, [10**6], 9)
    if fault == "in choosing":
        bad = endless(engine.base, [3], 9, choose=lambda logits: [][0])
    own = Engine(engine.base, CPU)
    spared, failed = Scheduler().generate(own, [good, bad])
    assert isinstance(failed.exception(30), IndexError)
    assert spared.result(30).tokens == alone(engine, good)
    assert own.runner.pool.used_bytes == 0


def test_a_cancelled_generation_gives_its_blocks_back(tiny):
    engine, generation = Engine(tiny, CPU), endless(tiny, [1], 300)
    futures = []
    futures += Scheduler().generate(
        engine, [generation], on_step=lambda: futures and futures[0].cancel()
    )
    eventually(
        lambda: generation.tokens and futures[0].done() and not engine.runner.pool.used_bytes
    )
    assert not generation.done


def test_nan_that_one_sequence_left_behind_reaches_no_other(tiny, monkeypatch):
    monkeypatch.setattr(type(backend_for(CPU)), "paged_attention", Backend.paged_attention)
    engine = with_blocks(tiny, 4)
    expected = finish(engine, endless(tiny, [1, 2], 9, cache_scope=None)).tokens
    with torch.inference_mode():
        for layer in engine.runner.pool.layers:
            layer.fill_(torch.nan)
    assert finish(engine, endless(tiny, [1, 2], 9)).tokens == expected


def test_a_scored_prompt_gets_every_positions_logits(family, family_folder, monkeypatch):
    monkeypatch.setattr(runner, "MAX_SCORED_TOKENS", 12)
    prompt, seen = list(range(3, 40)), {}
    finish(family, endless(family.base, prompt, 1))  # which would be reused, but for the scores
    finish(
        family, endless(family.base, prompt, 2, scores_prompt=True, score_prompt=seen.__setitem__)
    )
    expected = reference_model(family_folder)(torch.tensor([prompt])).logits[0, :-1]
    assert list(seen) == [0, 12, 24]
    torch.testing.assert_close(torch.cat(list(seen.values())), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("drafted", [False, True])
def test_longrope_changes_its_frequencies_when_a_reply_outgrows_the_short_context(
    tmp_path, drafted
):
    save_tiny_gpt(tmp_path, family="phi3", original_max_position_embeddings=40)
    engine, reference = Engine(load_base(tmp_path), CPU), reference_model(tmp_path)
    tokens = list(range(3, 38))
    for _ in range(12):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    generation = endless(engine.base, tokens[:35], 12, draft=tokens[35:-1] if drafted else ())
    short = endless(engine.base, tokens[:20], 12)  # in the same steps, with the same first block
    assert finish(engine, generation, short).tokens == tokens[35:]
    assert short.tokens == alone(engine, short)


class Traced(Backend):
    """Records a step's operations once for each shape, and replays them as a CUDA graph would."""

    max_graphed_rows = 256

    def graphed(self, function):
        self.graphs, self.replays = {}, 0

        def replay(inputs):
            tensors, layout = tree_flatten(inputs)
            shapes = tuple(tensor.shape for tensor in tensors)
            if shapes not in self.graphs:
                self.graphs[shapes] = make_fx(lambda *own: function(tree_unflatten(own, layout)))(
                    *tensors
                )
            self.replays += 1
            return self.graphs[shapes](*tensors)

        return replay


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "phi3", "gemma3"])
def test_decoding_is_replayed_from_a_few_traces_of_static_shapes(
    tmp_path, monkeypatch, request, name
):
    def replies():
        base = load_base(save_tiny_gpt(tmp_path, family=name))
        generations = [endless(base, range(n, 30 * n + 9), 15 + 9 * n) for n in range(3)]
        finish(Engine(base, CPU, torch.float32), *generations)
        return [one.tokens for one in generations]

    expected = replies()
    monkeypatch.setitem(backends.BACKENDS, "cpu", Traced)
    backend_for.cache_clear()
    request.addfinalizer(backend_for.cache_clear)
    assert replies() == expected
    assert (len(backend_for(CPU).graphs), backend_for(CPU).replays) == (3, 32)
