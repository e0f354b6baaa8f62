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
from prometheus_client.parser import text_string_to_metric_families

from gptclf.data.reader import read_labelled
from gptclf.records.config import Reading, RunConfig
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_version
from gptclf.stages.prepare import prepare
from gptclf.store.live import live, promote, roll_back
from gptclf.store.store import Store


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


def add_rollout(store: str, name: str) -> None:
    """Add a live version 1, a version 2 that can share its pass, and a version 3 that cannot."""
    opened = Store.open(store, create=True)
    versions: list[dict[str, Any]] = [{}, {"seed": 1, "lr": 3e-4}, {"method": "last-block"}]
    for options in versions[len(list(opened.versions(name))) :]:
        add_version(store, name, **{"method": "readout", "inherit": False} | options)
    roll_back(opened, name, 1)


def try_out(store: Store, name: str, number: int, **how: Any) -> None:
    promote(store, store.version(name, number), "for a benchmark", **how)


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process

    def health(self) -> Any:
        with suppress(httpx.TransportError):
            response = httpx.get(f"{self.url}/health", trust_env=False, timeout=60)
            return response.is_success and response.json()

    async def until_serving(self, store: Store, name: str) -> None:
        """Wait until the server has followed the classifier's last move."""
        pointer = live(store, name)
        assert pointer
        candidate = pointer.candidate
        wanted = pointer.version, candidate and (candidate.version, candidate.percent, None)
        while True:
            health = await asyncio.to_thread(self.health)
            trial = health["candidates"].get(name)
            found = trial and (trial["version"], trial["percent"], trial["refused"])
            if (health["classifiers"].get(name), found) == wanted:
                return
            await asyncio.sleep(0.1)

    def candidate_texts(self) -> dict[str, int]:
        """Return the counts by NAME@VERSION and outcome."""
        text = httpx.get(f"{self.url}/metrics", trust_env=False, timeout=60).text
        return {
            "{classifier}@{version} {outcome}".format_map(sample.labels): int(sample.value)
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == "gptclf_candidate_texts_total"
        }

    def memory(self, title: str = "") -> int:
        """Of the processes with that in their title, with shared pages counted once."""
        return sum(process.memory_full_info().pss for process in self._processes(title))

    def cpu_seconds(self, title: str = "") -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes(title))

    def _processes(self, title: str) -> list[psutil.Process]:
        every = [self.process, *self.process.children(recursive=True)]
        return [process for process in every if title in " ".join(process.cmdline())]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(*arguments: object) -> Iterator[Running]:
    """The port is added as the last argument."""
    port = free_port()
    with subprocess.Popen([sys.executable, *map(str, arguments), str(port)]) as process:
        try:
            server = Running(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
            while not server.health():
                assert process.poll() is None
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


async def post(client: aiohttp.ClientSession, text: str, **more: object) -> None:
    async with client.post("/classify", json={"input": text, **more}) as response:
        response.raise_for_status()
        await response.read()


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
