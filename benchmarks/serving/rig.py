"""What the serving benchmarks share: a store, a server on loopback, and a client for load."""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import httpx
import psutil

from gptclf.data.reader import read_labelled
from gptclf.records.config import Reading, RunConfig
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_version
from gptclf.stages.prepare import prepare
from gptclf.store.live import promote


def sms_texts(file: str) -> list[str]:
    return [
        row.text for row in read_labelled(file, Reading(text_column=["1"], label_column="0")).rows
    ]


def add_version(store: str, name: str, **options: Any) -> None:
    """By default on the built-in sample, and live whatever it scores: only its cost matters."""
    config = RunConfig(store=store, name=name, epochs=3, **options)
    opened, version, dataset, base = prepare(config)
    finetune_version(opened, version, dataset, base=base)
    gate_version(opened, version, "route", dataset, base=base)
    promote(opened, version, "for a benchmark")


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process

    def health(self) -> Any:
        with suppress(httpx.TransportError):
            response = httpx.get(f"{self.url}/health", trust_env=False)
            return response.is_success and response.json()

    def memory(self, title: str = "") -> int:
        """Of the processes with that in their title, with shared pages counted once."""
        every = [self.process, *self.process.children(recursive=True)]
        return sum(p.memory_full_info().pss for p in every if title in " ".join(p.cmdline()))


@contextmanager
def running(*arguments: object) -> Iterator[Running]:
    """The port is added as the last argument."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, arguments), str(port)]) as process:
        try:
            server = Running(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
            while not server.health():
                assert process.poll() is None
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def session(server: Running) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0))


@dataclass(frozen=True)
class Timed:
    seconds: list[float]  # in order
    elapsed: float

    @staticmethod
    def joined(parts: Sequence[Timed]) -> Timed:
        seconds = sorted(one for part in parts for one in part.seconds)
        return Timed(seconds, sum(part.elapsed for part in parts))

    def ms(self, share: float) -> float:
        return 1000 * self.seconds[int(share * (len(self.seconds) - 1))]

    @property
    def rate(self) -> float:
        return len(self.seconds) / self.elapsed

    def __str__(self) -> str:
        return f"{self.rate:.1f}/s, median {self.ms(0.5):.1f} ms, p99 {self.ms(0.99):.0f} ms"


async def load(
    ask: Callable[[str], Awaitable[object]], texts: Sequence[str], connections: int
) -> Timed:
    """Each connection sends its next text as soon as it has an answer."""
    waiting, seconds = iter(texts), []

    async def connection() -> None:
        for text in waiting:
            sent = time.perf_counter()
            await ask(text)
            seconds.append(time.perf_counter() - sent)

    started = time.perf_counter()
    await asyncio.gather(*(connection() for _ in range(connections)))
    return Timed(sorted(seconds), time.perf_counter() - started)
