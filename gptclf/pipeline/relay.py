"""Carries a worker's messages and progress to the driver. Its process never imports torch."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gptclf.errors import GptclfError
from gptclf.progress import Reporter

Result = TypeVar("Result")
Event = tuple[str, tuple[object, ...]]  # a Reporter method, and its arguments

_SECONDS_BETWEEN_UPDATES = 0.2


class Relay:
    """An actor that holds events until the driver takes them."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def put(self, event: Event) -> None:
        self.events.append(event)

    def take(self) -> list[Event]:
        events, self.events = self.events, []
        return events


class RelayReporter(Reporter):
    def __init__(self, relay: Any) -> None:
        self.relay = relay
        self.updated = 0.0

    def say(self, message: str) -> None:
        ray.get(self.relay.put.remote(("say", (message,))))

    def progress(self, task: str, done: int, total: int) -> None:
        if done == total or time.monotonic() - self.updated > _SECONDS_BETWEEN_UPDATES:
            self.updated = time.monotonic()
            ray.get(self.relay.put.remote(("progress", (task, done, total))))


class Relaying:
    """The driver's end. Workers get its `reporter`."""

    def __init__(self, shown: Reporter) -> None:
        self.shown = shown
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.relay: Any = ray.remote(Relay).options(num_cpus=0, scheduling_strategy=here).remote()
        self.reporter = RelayReporter(self.relay)

    def during(self, wait: Callable[[], Result]) -> Result:
        """Wait in another thread, where Ray Train cannot turn Ctrl-C into exit code 0."""
        outcome: Future[Result] = Future()

        def settle() -> None:
            try:
                with own_errors():
                    outcome.set_result(wait())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=settle, daemon=True).start()
        while True:
            with suppress(TimeoutError):
                outcome.exception(timeout=0.2)
            done = outcome.done()
            for method, arguments in ray.get(self.relay.take.remote()):
                getattr(self.shown, method)(*arguments)
            if done:
                return outcome.result()


@contextmanager
def own_errors() -> Iterator[None]:
    """Raises a task's expected failure as itself, without Ray's traceback in its message."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, GptclfError):
            raise error.cause from None
        raise
