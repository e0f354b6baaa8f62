"""Times generation on the CPU beside llama.cpp and transformers, on the same weights.

python benchmarks/generation.py [BASE] [--peers [PEER ...]] [--turns N] [--cache FOLDER]

`--peers` with no names times gptclf alone. llama.cpp needs a Llama that was saved in bf16. A build
that is not made for this CPU can be several times slower, so compile it, and put FOLDER on
PYTHONPATH:

  CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --target FOLDER --no-deps \\
      --no-cache-dir --no-binary llama-cpp-python llama-cpp-python diskcache gguf

All must first give the same greedy tokens after a real prompt. Then they take turns on random
prompts, which are new in each turn, and the best turn counts. Decoding is timed from the first new
token on, and no token ends a reply. llama.cpp tries each task with and without flash attention, and
keeps the quicker. transformers decodes fewer tokens, and where it is very slow it gets shorter
prompts.

Each engine has its own process, and all have the same number of threads (set OMP_NUM_THREADS).
They stay loaded, which with every peer takes about seven times the checkpoint's size in memory.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from generators import ONE_STREAM, TASKS, Gptclf, LlamaCpp, Runner, Streams, Task, Transformers
from to_gguf import as_gguf
from tokenizers import Tokenizer

# torch is imported later: after `configure_command`, and never in llama.cpp's processes.
from gptclf.process import configure_command

Rates = dict[str, dict[str, float]]  # by task, then by setting

BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
PEERS = ["llama.cpp-bf16", "llama.cpp-f16", "transformers-bf16", "transformers-fp32"]
# To copy needs the positions right, and leaves no close calls for rounding to decide.
REAL_PROMPT = (
    "The ferry to the old lighthouse leaves at seven, unless the wind turns north.\n"
    "The ferry to the old lighthouse leaves at seven, unless the wind turns north.\n"
    "The ferry to the old lighthouse"
)
CHECKED_TOKENS = 8
SLOW_RATE = 50  # prompt tokens a second, below which transformers gets shorter prompts
PAUSE = 0.1  # seconds, in which the last process's threads stop spinning


def memory_speed() -> float:
    """Return the bytes a second of the quickest way to read a gibibyte."""
    import torch

    matrix = torch.ones(2**16, 2**12)
    halves = matrix.view(2, -1)
    ways: list[Callable[[], object]] = [
        matrix.sum,
        matrix.max,
        lambda: matrix.sum(1),
        lambda: matrix @ matrix[0],
        lambda: halves[0, : len(matrix)] @ matrix,
        lambda: halves[0] @ halves[1],
    ]
    times = []
    for way in ways * 2:
        started = time.perf_counter()
        way()
        times.append(time.perf_counter() - started)
    return matrix.nbytes / min(times)


_runner: Runner  # of a worker's process


def _load(kind: Callable[..., Runner], *arguments: object) -> tuple[str, Sequence[str]]:
    global _runner
    configure_command()
    _runner = kind(*arguments)
    return _runner.description, _runner.settings


def _generate(prompts: Streams, decoded: int, setting: str) -> tuple[Streams, float]:
    """Return the replies, and the tokens a second of decoding or, with none, of the prompts."""
    started, marks = time.perf_counter(), []
    for replies in _runner.steps(prompts, 1 + decoded, setting):
        marks.append((time.perf_counter(), sum(map(len, replies))))
    assert all(len(reply) == 1 + decoded for reply in replies), "a reply ended early"
    (read, before), (ended, after) = marks[0], marks[-1]
    if decoded:
        return replies, (after - before) / (ended - read)
    return replies, sum(map(len, prompts)) / (read - started)


class Contestant:
    """An engine in its own process, and the best that it has done so far."""

    def __init__(
        self, name: str, folder: Path, cache: Path, threads: int, stack: ExitStack
    ) -> None:
        self.name, self.tasks = name, dict(TASKS)
        self.rates: Rates = defaultdict(dict)
        self.pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        self.engine, _, dtype = name.partition("-")
        environment = {"OMP_NUM_THREADS": str(threads), "NUMBA_NUM_THREADS": str(threads)}
        how: tuple[Any, ...] = (Gptclf, folder)
        if self.engine == "transformers":
            how = (Transformers, folder, dtype)
        elif self.engine == "llama.cpp":
            how = (LlamaCpp, as_gguf(folder, dtype, cache), threads)
            environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # torch has huge pages too
        with mock.patch.dict(os.environ, environment):
            self.description, self.settings = self.pool.submit(_load, *how).result()

    def generate(self, prompts: Streams, decoded: int, setting: str) -> tuple[Streams, float]:
        time.sleep(PAUSE)
        return self.pool.submit(_generate, prompts, decoded, setting).result()

    def first_tokens(self, prompt: list[int]) -> Iterator[list[int]]:
        for setting in self.settings:
            yield self.generate([prompt], CHECKED_TOKENS - 1, setting)[0][0]

    def warm_up(self, vocabulary: int) -> None:
        """Also cut transformers' tasks down to what it does in a few seconds."""
        small = Task(8, 4, 1)
        for setting in self.settings:
            self.generate(small.prompts(vocabulary, "warm"), small.decoded, setting)
        if self.engine == "transformers":
            _, rate = self.generate(Task(1, 32, 0).prompts(vocabulary, "probe"), 0, "")
            for title, task in TASKS.items():
                prompt = task.prompt // 8 if rate < SLOW_RATE else task.prompt
                self.tasks[title] = Task(task.streams, prompt, task.decoded // 8)

    def take_turn(self, title: str, vocabulary: int, turn: int) -> None:
        task, rates = self.tasks[title], self.rates[title]
        prompts = task.prompts(vocabulary, f"{title} {turn}")
        for setting in [self.best(title)[1]] if rates else self.settings:
            _, rate = self.generate(prompts, task.decoded, setting)
            rates[setting] = max(rate, rates.get(setting, 0))

    def best(self, title: str) -> tuple[float, str]:
        return max((rate, setting) for setting, rate in self.rates[title].items())


def check_agreement(contestants: Sequence[Contestant], tokenizer: Tokenizer) -> str:
    prompt = tokenizer.encode(REAL_PROMPT).ids
    replies = [(one.name, tokens) for one in contestants for tokens in one.first_tokens(prompt)]
    if any(tokens != replies[0][1] for _, tokens in replies):
        shown = "".join(f"\n  {name}: {tokenizer.decode(tokens)!r}" for name, tokens in replies)
        sys.exit(f"The first greedy tokens differ:{shown}")
    return f"The first {CHECKED_TOKENS} greedy tokens of all: {tokenizer.decode(replies[0][1])!r}"


def table(contestants: Sequence[Contestant], limit: float) -> Iterator[str]:
    ours = contestants[0]
    yield (
        f"{'Tokens a second':18}" + "".join(f"{title:>9}{'':9}" for title in TASKS) + "of the limit"
    )
    for one in contestants:
        line = f"{one.name:18}"
        for title in TASKS:
            rate = one.best(title)[0]
            ratio = "" if one is ours else f" ({ours.best(title)[0] / rate:.2f}x)"
            line += f"{rate:9.1f}{ratio:9}"
        yield f"{line}{one.best(ONE_STREAM)[0] / limit:12.0%}"
    if len(contestants) > 1:
        yield "\nIn brackets is gptclf's rate over the peer's."
    for one in contestants:
        if len(one.settings) > 1:
            yield f"{one.name}: " + "; ".join(f"{t}: {one.best(t)[1]}" for t in TASKS)
        elif one.tasks != TASKS:
            yield f"{one.name}: {describe(one.tasks)}"


def describe(tasks: Mapping[str, Task]) -> str:
    return "; ".join(
        f"{title}: {t.decoded} tokens after {t.prompt}" if t.decoded else f"{title}: {t.prompt}"
        for title, t in tasks.items()
    )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("base", nargs="?", default=BASE)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="A folder in which the GGUF files are kept.")
    given = parser.parse_args(arguments)
    if given.turns < 1:
        parser.error("--turns must be at least 1")
    wants_llama = any(name.startswith("llama.cpp") for name in given.peers)
    if wants_llama and not (find_spec("llama_cpp") and find_spec("gguf")):
        parser.error("llama.cpp needs llama-cpp-python and gguf: see --help, or choose --peers")
    configure_command()
    import torch

    from gptclf.model.hub import locate_base

    folder, threads = locate_base(given.base), torch.get_num_threads()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary, speeds = tokenizer.get_vocab_size(), []
    print(f"{given.base}, {threads} threads. {describe(TASKS)}", flush=True)
    with ExitStack() as stack:
        cache = given.cache or Path(stack.enter_context(TemporaryDirectory()))
        names = dict.fromkeys(["gptclf", *given.peers])
        contestants = [Contestant(name, folder, cache, threads, stack) for name in names]
        print(*dict.fromkeys(one.description for one in contestants), sep="\n")
        print(check_agreement(contestants, tokenizer), flush=True)
        for one in contestants:
            one.warm_up(vocabulary)
        for turn in range(given.turns):
            time.sleep(PAUSE)
            speeds.append(memory_speed())
            for title in TASKS:
                for one in contestants:
                    one.take_turn(title, vocabulary, turn)
    size = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    limit = max(speeds) / size
    print(
        f"Memory is read at {max(speeds) / 1e9:.1f} GB/s and the weights are {size / 1e9:.2f} GB, "
        f"so the limit for one stream is {limit:.1f} tokens a second.\n"
    )
    print(*table(contestants, limit), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
