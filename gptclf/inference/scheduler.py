"""Shares the hardware between callers: one thread runs whatever has arrived, in batches."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from gptclf.classifiers.base import Classifier
from gptclf.errors import OverloadedError
from gptclf.inference.engine import Engine, Output, grouped
from gptclf.inference.generation import Generation
from gptclf.inference.limits import EXTRA_RUNNING, MAX_RUNNING, Limits
from gptclf.model.batch import Tokens

# Texts interrupt a step between two layers, once generation has had this long since their last
# pass, or half as long as that pass took.
SECONDS_OF_GENERATION = 0.008
# Background work waits for a lull. Whatever the load, it takes a step after this long, or after
# ten times as long as its last step took. Its steps are short, as a request may wait for one.
SECONDS_OF_LULL, SECONDS_BETWEEN_BACKGROUND_STEPS = 0.05, 1.0
BACKGROUND_PROMPT_TOKENS = 32

Tag = tuple[str, str]  # a route and a model, for metrics


class Ask(NamedTuple):
    engine: Engine
    classifier: Classifier
    tokens: Tokens
    tag: Tag = ("", "")


@dataclass
class _Request:
    waiting: deque[tuple[int, Ask]]
    size: int
    weight: float  # how much each ask counts towards the limit on texts
    outputs: dict[int, Output] = field(default_factory=dict)
    future: Future[list[Output]] = field(default_factory=Future)


@dataclass(eq=False)
class _Prompt:
    engine: Engine
    generation: Generation
    tag: Tag
    on_step: Callable[[], object]
    request: int  # its number
    admitted: bool = False
    future: Future[Generation] = field(default_factory=Future)


class Scheduler:
    """Passes of texts take turns with the layers of a generation step.

    So neither kind of work waits long for the other. Cancelling a future drops its work.
    """

    def __init__(
        self,
        limits: Limits | None = None,
        on_batch: Callable[[Sequence[Tag]], None] = lambda tags: None,
    ) -> None:
        self.limits = limits or Limits()
        self._on_batch = on_batch
        self._arrival = threading.Condition()
        self._requests: deque[_Request] = deque()
        self._prompts: list[_Prompt] = []
        self._background: list[_Prompt] = []
        self._ended: list[_Prompt] = []  # whose places in the KV pool are still to be given up
        self._request_numbers = itertools.count()
        self._next_pass = self._worked = self._stepped_background = time.monotonic()
        self._background_seconds = 0.0  # that its last step took
        threading.Thread(target=self._work, name="scheduler", daemon=True).start()

    def require_capacity(self, texts: int = 0, generations: int = 0) -> None:
        with self._arrival:
            self._forget_finished()
            waiting = sum(len(request.waiting) * request.weight for request in self._requests)
            if texts and (
                len(self._requests) >= self.limits.requests or waiting + texts > self.limits.texts
            ):
                raise OverloadedError("too many texts are waiting")
            if generations and len(self._prompts) + generations > self.limits.generations:
                raise OverloadedError("too many generations are running or waiting")

    def classify(self, asks: Sequence[Ask], uncounted: int = 0) -> Future[list[Output]]:
        """The output for each ask. Put those about one text together, and they share its pass.

        So many of the asks as are `uncounted` take no room in the queue from other requests.
        """
        texts = len(asks) - uncounted
        request = _Request(deque(enumerate(asks)), len(asks), texts / max(len(asks), 1))
        if not asks:
            request.future.set_result([])
        with self._arrival:
            self.require_capacity(texts=texts)
            self._requests.append(request)
            self._arrival.notify()
        return request.future

    def generate(
        self,
        engine: Engine,
        generations: Sequence[Generation],
        tag: Tag = ("", ""),
        on_step: Callable[[], object] = lambda: None,
        *,
        background: bool = False,
    ) -> list[Future[Generation]]:
        """`on_step` is called in the scheduler's thread."""
        request = next(self._request_numbers)
        jobs = [_Prompt(engine, generation, tag, on_step, request) for generation in generations]
        with self._arrival:
            self.require_capacity(generations=0 if background else len(jobs))
            (self._background if background else self._prompts).extend(jobs)
            self._arrival.notify()
        return [job.future for job in jobs]

    def depths(self) -> Counter[Tag]:
        """Texts that wait, and generations that wait or run."""
        with self._arrival:
            self._forget_finished()
            tags = [ask.tag for request in self._requests for _, ask in request.waiting]
            return Counter(tags + [job.tag for job in self._prompts])

    def _work(self) -> None:
        while True:
            self._round()  # a call of its own, so that an idle thread keeps no old version alive

    def _round(self) -> None:
        with self._arrival:
            self._forget_finished()
            self._release_ended()
            if not (self._requests or self._prompts or self._background_is_due()):
                self._arrival.wait(SECONDS_OF_LULL if self._background else None)
                return
            prompts = self._next_generations()
        if prompts:
            self._on_batch([job.tag for job in prompts])
        by_engine = grouped(prompts, lambda job: job.engine).values()
        if sum(_step(jobs, self._give_way) for jobs in by_engine):
            self._worked = time.monotonic()
        else:  # there is none, or all wait for the memory that background work holds
            self._pass()
        if self._background_is_due():
            started = time.monotonic()
            _step(self._background[:1], self._give_way, BACKGROUND_PROMPT_TOKENS)
            self._stepped_background = time.monotonic()
            self._background_seconds = self._stepped_background - started

    def _give_way(self) -> None:
        if self._requests and time.monotonic() >= self._next_pass:
            self._pass()

    def _pass(self) -> None:
        with self._arrival:
            self._forget_finished()
            texts = self._next_texts()
        if texts:
            started = time.monotonic()
            self._on_batch([ask.tag for _, _, ask in texts])
            for group in grouped(texts, lambda text: text[2].engine).values():
                _classify(group)
            self._worked = now = time.monotonic()
            self._next_pass = now + max(SECONDS_OF_GENERATION, (now - started) / 2)

    def _background_is_due(self) -> bool:
        now, pause = time.monotonic(), SECONDS_BETWEEN_BACKGROUND_STEPS
        overdue = now - self._stepped_background > max(pause, 10 * self._background_seconds)
        return bool(self._background) and (now - self._worked > SECONDS_OF_LULL or overdue)

    def _forget_finished(self) -> None:
        self._requests = deque(one for one in self._requests if not one.future.done())
        for jobs in (self._prompts, self._background):
            if ended := [job for job in jobs if job.future.done()]:
                self._ended += ended
                jobs[:] = [job for job in jobs if job not in ended]

    def _release_ended(self) -> None:
        while self._ended:
            job = self._ended.pop()
            job.engine.runner.release(job.generation)

    def _next_generations(self) -> list[_Prompt]:
        """Requests take turns at the free places, and at reading their prompts."""
        running = Counter(job.request for job in self._prompts if job.admitted)
        while waiting := [job for job in self._prompts if not job.admitted]:
            job = min(waiting, key=lambda job: running[job.request])
            if running.total() >= MAX_RUNNING + (0 if running[job.request] else EXTRA_RUNNING):
                break
            job.admitted = True
            running[job.request] += 1
        admitted = [job for job in self._prompts if job.admitted]
        # A step reads prompts in this order, so the request that reads first now goes to the back.
        if reader := next((job for job in admitted if not job.generation.tokens), None):
            self._prompts.sort(key=lambda job: job.request == reader.request)
        return admitted

    def _next_texts(self) -> list[tuple[_Request, int, Ask]]:
        """Requests take turns, so that a large one does not hold up the small ones behind it."""
        texts: list[tuple[_Request, int, Ask]] = []
        rows = 0
        while self._requests:
            request = self._requests[0]
            first = request.waiting[0][1]
            rows += len(first.tokens)
            if texts and rows > first.engine.backend.tokens_per_served_batch:
                break
            while request.waiting and request.waiting[0][1].tokens is first.tokens:
                texts.append((request, *request.waiting.popleft()))
                rows += 1
            self._requests.popleft()
            if request.waiting:
                self._requests.append(request)
        return texts


def _classify(texts: Sequence[tuple[_Request, int, Ask]]) -> None:
    try:
        found = texts[0][2].engine.outputs([(ask.classifier, ask.tokens) for _, _, ask in texts])
    except Exception as error:  # only the caller at fault hears of it, and the thread lives on
        if len(texts) == 1:
            with suppress(InvalidStateError):
                texts[0][0].future.set_exception(error)
        for text in texts if len(texts) > 1 else ():
            _classify([text])
        return
    for (request, at, _), output in zip(texts, found, strict=True):
        request.outputs[at] = output
        if len(request.outputs) == request.size:
            with suppress(InvalidStateError):  # cancelled in the meantime
                request.future.set_result([request.outputs[n] for n in range(request.size)])


def _step(jobs: Sequence[_Prompt], pause: Callable[[], None], room: int | None = None) -> bool:
    """Return whether any of them advanced."""
    engine, running = jobs[0].engine, [job.generation for job in jobs]
    failures: dict[Generation, Exception] = {}
    try:
        room = room or engine.backend.prompt_tokens_per_step
        advanced = engine.step(running, room, pause, failures.__setitem__)
    except Exception as error:  # the thread must outlive even a fault of the runner's own
        advanced, failures = True, dict.fromkeys(running, error)
    for job in jobs:
        _report(job, failures.get(job.generation))
    return advanced


def _report(job: _Prompt, failure: Exception | None) -> None:
    with suppress(InvalidStateError):
        if failure:
            job.future.set_exception(failure)
        elif job.generation.done:
            job.future.set_result(job.generation)
    with suppress(RuntimeError):  # the caller's event loop has closed
        job.on_step()
