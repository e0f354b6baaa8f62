"""Carries a worker's messages and progress to the driver. Its process never imports torch."""

import time
from typing import Any

import ray

from gptclf.progress import Reporter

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
