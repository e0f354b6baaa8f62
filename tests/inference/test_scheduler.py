import threading

import pytest
import torch

from gptclf.inference.engine import Engine
from gptclf.inference.scheduler import Scheduler
from gptclf.model.device import CPU
from gptclf.model.generation import Generation
from tests.support import random_classifier


class Watched(Engine):
    """Notes each call, and holds the first until the test has queued its work."""

    def __init__(self, base):
        super().__init__(base, CPU, torch.float32)
        self.calls = []
        self.busy, self.go = threading.Event(), threading.Event()

    def step(self, running):
        self.busy.set()
        self.go.wait(30)
        self.calls.append("step")
        super().step(running)

    def classify(self, classifier, texts):
        self.calls.append(texts)
        return super().classify(classifier, texts)


@pytest.fixture
def held(tiny):
    engine, scheduler = Watched(tiny), Scheduler()
    generation = scheduler.generate(engine, Generation(tiny.tokenizer, [1, 2], 200))
    engine.busy.wait(30)
    return engine, scheduler, generation, random_classifier(tiny, "readout")


def test_waiting_requests_share_a_pass_between_two_tokens_of_a_generation(held):
    engine, scheduler, generation, classifier = held
    for token in range(5):
        scheduler.classify(engine, classifier, [[0, token]])
    engine.go.set()
    generation.result(30)
    assert engine.calls[:3] == ["step", [[0, token] for token in range(5)], "step"]


def test_a_small_request_does_not_wait_for_a_large_one(held):
    engine, scheduler, _, classifier = held
    large = scheduler.classify(engine, classifier, [[1] * 100] * 50)
    scheduler.classify(engine, classifier, [[0, 7]])
    engine.go.set()
    large[-1].result(30)
    assert [0, 7] in engine.calls[1]
    assert len(engine.calls[1]) < 25


def test_cancelled_work_is_dropped(held):
    engine, scheduler, generation, classifier = held
    dropped, kept = scheduler.classify(engine, classifier, [[0, 1], [0, 2]])
    assert generation.cancel()
    assert dropped.cancel()
    engine.go.set()
    kept.result(30)
    assert engine.calls == ["step", [[0, 2]]]


def test_a_failure_reaches_its_caller_and_spares_other_work(held):
    engine, scheduler, generation, classifier = held
    (broken,) = scheduler.classify(engine, classifier, [[0, 10**6]])
    engine.go.set()
    assert isinstance(broken.exception(30), IndexError)
    assert generation.result(30).finish_reason
