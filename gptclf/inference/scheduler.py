"""Shares the hardware between callers: one thread runs whatever has arrived, in batches."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gptclf.inference.engine import Engine
from gptclf.model.classifier import Classifier
from gptclf.model.generation import Generation
from gptclf.model.packing import TOKENS_PER_PASS, Tokens

MOST_GENERATIONS = 16  # at once, which bounds the memory in KV caches; the others wait


@dataclass
class _Text:
    engine: Engine
    classifier: Classifier
    tokens: Tokens
    future: Future[list[float]] = field(default_factory=Future)


@dataclass
class _Prompt:
    engine: Engine
    generation: Generation
    future: Future[Generation] = field(default_factory=Future)


class Scheduler:
    """Each round is one pass of texts, then one token for each generation.

    So neither kind of work waits for the other to finish. Cancelling a future drops its work.
    """

    def __init__(self) -> None:
        self._arrival = threading.Condition()
        self._requests: deque[deque[_Text]] = deque()
        self._prompts: list[_Prompt] = []
        threading.Thread(target=self._work, name="scheduler", daemon=True).start()

    def classify(
        self, engine: Engine, classifier: Classifier, texts: Sequence[Tokens]
    ) -> list[Future[list[float]]]:
        """The probabilities of each text."""
        jobs = [_Text(engine, classifier, tokens) for tokens in texts]
        if jobs:
            with self._arrival:
                self._requests.append(deque(sorted(jobs, key=lambda job: len(job.tokens))))
                self._arrival.notify()
        return [job.future for job in jobs]

    def generate(self, engine: Engine, generation: Generation) -> Future[Generation]:
        job = _Prompt(engine, generation)
        with self._arrival:
            self._prompts.append(job)
            self._arrival.notify()
        return job.future

    def _work(self) -> None:
        while True:
            with self._arrival:
                self._prompts = [job for job in self._prompts if not job.future.done()]
                self._arrival.wait_for(lambda: self._requests or self._prompts)
                texts, prompts = self._next_texts(), self._prompts[:MOST_GENERATIONS]
            _in_groups(texts, lambda job: job.classifier, _classify)
            _in_groups(prompts, lambda job: job.engine, _step)

    def _next_texts(self) -> list[_Text]:
        """Requests take turns, so that a large one does not hold up the small ones behind it."""
        texts: list[_Text] = []
        tokens = 0
        while self._requests and tokens < TOKENS_PER_PASS[self._requests[0][0].engine.device.type]:
            request = self._requests.popleft()
            job = request.popleft()
            if not job.future.cancelled():
                texts.append(job)
                tokens += len(job.tokens)
            if request:
                self._requests.append(request)
        return texts


def _in_groups(
    jobs: Sequence[Any], key: Callable[[Any], object], run: Callable[[list[Any]], None]
) -> None:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    for group in groups.values():
        try:
            run(group)
        except Exception as error:  # the callers hear of it, and the thread lives on
            for job in group:
                with suppress(InvalidStateError):
                    job.future.set_exception(error)


def _classify(jobs: list[_Text]) -> None:
    probs = jobs[0].engine.classify(jobs[0].classifier, [job.tokens for job in jobs])
    for job, row in zip(jobs, probs.tolist(), strict=True):
        with suppress(InvalidStateError):  # cancelled in the meantime
            job.future.set_result(row)


def _step(jobs: list[_Prompt]) -> None:
    jobs[0].engine.step([job.generation for job in jobs])
    for job in jobs:
        if job.generation.finish_reason:
            with suppress(InvalidStateError):
                job.future.set_result(job.generation)
