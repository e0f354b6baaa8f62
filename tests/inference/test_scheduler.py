import threading
import time

import pytest
import torch

from gptclf.backends import CPU
from gptclf.inference import scheduler as module
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.scheduler import Ask, Scheduler
from tests.support import random_classifier


class Watched(Engine):
    """Notes each call, and holds the first until the test has queued its work."""

    def __init__(self, base):
        super().__init__(base, CPU, torch.float32)
        self.calls = []
        self.busy, self.go = threading.Event(), threading.Event()

    def step(self, running, *rest):
        self.busy.set()
        self.go.wait(30)
        self.calls.append(len(running))
        return super().step(running, *rest)

    def outputs(self, asks):
        self.calls.append([tokens for _, tokens in asks])
        return super().outputs(asks)


@pytest.fixture
def held(tiny):
    engine, scheduler, head = Watched(tiny), Scheduler(), random_classifier(tiny, "readout")
    (generation,) = scheduler.generate(engine, [Generation(tiny.tokenizer, [1, 2], 200)])
    engine.busy.wait(30)

    def classify(*texts):
        return scheduler.classify([Ask(engine, head, tokens) for tokens in texts])

    return engine, scheduler, generation, classify


def test_waiting_requests_share_a_pass_and_generations_share_a_step(held, tiny):
    engine, scheduler, generation, classify = held
    for token in range(5):
        classify([0, token])
    scheduler.generate(engine, [Generation(tiny.tokenizer, [3], 9)])
    engine.go.set()
    generation.result(30)
    assert engine.calls[:3] == [1, [[0, token] for token in range(5)], 2]


def test_a_small_request_does_not_wait_for_a_large_one(held):
    engine, _, _, classify = held
    large = classify(*([n] * 100 for n in range(50)))
    classify([0, 7])
    engine.go.set()
    assert len(large.result(30)) == 50
    assert [0, 7] in engine.calls[1]
    assert len(engine.calls[1]) < 25


def test_a_long_prompt_is_read_in_parts(held, tiny):
    engine, scheduler, generation, _ = held
    generation.cancel()
    (long,) = scheduler.generate(engine, [Generation(tiny.tokenizer, [5] * 300, 1)])
    engine.go.set()
    long.result(30)
    assert engine.calls[1:] == [1] * 3


def test_texts_interrupt_a_step_and_do_not_starve_it(held, monkeypatch):
    engine, _, generation, classify = held
    monkeypatch.setattr(module, "SECONDS_OF_GENERATION", 1e9)
    first, second = classify([1] * 300), classify([2] * 300)
    engine.go.set()
    second.result(30)
    assert (first.done(), generation.done()) == (True, True)
    assert engine.calls[:2] + engine.calls[-1:] == [1, [[1] * 300], [[2] * 300]]


def test_cancelled_work_is_dropped(held):
    engine, _, generation, classify = held
    dropped, kept = classify([0, 1]), classify([0, 2])
    assert generation.cancel()
    assert dropped.cancel()
    engine.go.set()
    kept.result(30)
    assert engine.calls == [1, [[0, 2]]]


def test_a_failure_reaches_its_caller_and_spares_its_neighbours(held):
    engine, _, generation, classify = held
    broken, neighbour = classify([0, 10**6]), classify([0, 1])
    engine.go.set()
    assert isinstance(broken.exception(30), IndexError)
    assert len(neighbour.result(30)) == 1
    assert generation.result(30).finish_reason


@pytest.mark.parametrize(("between", "first"), [(1e9, False), (0, True)])
def test_background_work_gives_way_but_is_not_starved(held, tiny, monkeypatch, between, first):
    engine, scheduler, generation, _ = held
    monkeypatch.setattr(module, "SECONDS_BETWEEN_BACKGROUND_STEPS", between)
    work = [Generation(tiny.tokenizer, [3], 5)]
    (background,) = scheduler.generate(engine, work, background=True)
    engine.go.set()
    background.result(30)
    assert generation.done() != first


@pytest.mark.parametrize("requests", [1, 3])
def test_requests_with_many_long_prompts_do_not_starve_a_short_one(held, tiny, requests):
    engine, scheduler, first, _ = held
    first.cancel()
    long = [
        future
        for _ in range(requests)
        for future in scheduler.generate(
            engine, [Generation(tiny.tokenizer, [5] * 300, 20) for _ in range(16)]
        )
    ]
    short, steps = [], []

    def arrive():  # once the long ones have taken every place
        if len(engine.calls) == 3:
            short.extend(scheduler.generate(engine, [Generation(tiny.tokenizer, [3], 1)]))
            short[0].add_done_callback(lambda _: steps.append(len(engine.calls) - 3))

    real = engine.step
    engine.step = lambda *arguments: (real(*arguments), arrive())[0]
    engine.go.set()
    assert all(future.result(120).done for future in long)
    assert steps[0] <= requests + 1
    assert max(engine.calls) == module.MAX_RUNNING + 1


def test_a_generation_that_cannot_fit_fails_alone(engine):
    generations = [Generation(engine.base.tokenizer, [1] * length, 3) for length in (2, 400)]
    modest, vast = Scheduler().generate(engine, generations)
    assert modest.result(30).done
    assert "exceed 320 tokens" in str(vast.exception(30))


def test_a_slow_background_step_is_not_repeated_at_once_under_load(held, tiny, monkeypatch):
    engine, scheduler, generation, _ = held
    monkeypatch.setattr(module, "SECONDS_BETWEEN_BACKGROUND_STEPS", 0)
    monkeypatch.setattr(module, "SECONDS_OF_LULL", 1e9)
    slow = Generation(tiny.tokenizer, [3], 5)
    slow.choose = lambda logits: time.sleep(1) or 7
    (background,) = scheduler.generate(engine, [slow], background=True)
    engine.go.set()
    generation.result(30)
    assert background.cancel()
    assert slow.tokens == [7]
