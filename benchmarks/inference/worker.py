"""An engine in a process of its own, so that its threads and its memory are its own."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from inference.engines import Contender

SETTLE = 0.2  # seconds, for the threads of the engine that ran before to stop spinning

_engine: Contender  # in the worker's process


class Turn(NamedTuple):
    labels: list[object]
    seconds: list[float]  # of each call


class Worker:
    def __init__(self, engine: Contender, text: str) -> None:
        started = time.perf_counter()
        self.pool = ProcessPoolExecutor(1, get_context("spawn"))
        self.precision = self._ask(_start, engine, text)
        self.cold_start = time.perf_counter() - started

    def tune(self, texts: Sequence[str], bulk: bool) -> str:
        return self._ask(_tune, texts, bulk)

    def turn(self, texts: Sequence[str], bulk: bool) -> Turn:
        time.sleep(SETTLE)
        return self._ask(_turn, [texts] if bulk else [[text] for text in texts])

    def finish(self) -> int:
        """Gives its peak memory in bytes."""
        with self.pool:
            return self._ask(_peak_memory)

    def _ask[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        return self.pool.submit(function, *arguments).result()


def _start(engine: Contender, text: str) -> str:
    global _engine
    _engine = engine
    engine.load()
    engine.predict([text])
    return engine.precision()


def _tune(texts: Sequence[str], bulk: bool) -> str:
    return _engine.tune(texts, bulk)


def _turn(calls: Sequence[Sequence[str]]) -> Turn:
    turn = Turn([], [])
    for texts in calls:
        started = time.perf_counter()
        turn.labels.extend(_engine.predict(texts))
        turn.seconds.append(time.perf_counter() - started)
    return turn


def _peak_memory() -> int:
    """Not from `getrusage`, whose figure starts at the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
