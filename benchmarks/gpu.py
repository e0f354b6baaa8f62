"""Times CUDA beside transformers. It needs no Ray and no download.

python benchmarks/gpu.py [--shape gpt2|1.7b|8b] [--peers eager compiled] [--parts ...]

The base has a real model's shape and random weights, and the texts are random, so no accuracy means
anything. `pytest -m gpu` checks the answers. The peer runs in bf16 with SDPA, on sorted batches.
Nobody is charged for a first pass, which compiles. The peer's default training is three epochs of
`full` (of `lora`, for 8b) at its steady rate, and gptclf's is all of `Trainer.train`.

This file cannot be called cuda.py: torch imports a package of that name.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import methods
import torch
import transformers
from inference.body import Transformers
from inference.peers import Peer, load_tokenizer
from shapes import SHAPES, save_random_base

from gptclf.backends import choose_device, describe_device, return_free_memory
from gptclf.backends.cuda import CudaBackend
from gptclf.choices import MethodName
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.data.reader import SAMPLE, read_labelled
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.model.checkpoint import load_base
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.training.finetune import MAX_TOKENS, Trainer, make_settings, make_spec

LABELS = ["a", "b", "c"]
PEER_EPOCHS = 3
NEW_TOKENS = 32


def random_rows(count: int) -> list[Row]:
    """They are distinct, and about as long as short messages. Each class has its own words."""
    words = sorted({word for row in read_labelled(SAMPLE).rows for word in row.text.split()})
    pick, rows = random.Random(2), dict[str, Row]()
    while len(rows) < count:
        label = len(rows) % len(LABELS)
        length = min(2 + int(pick.lognormvariate(2.4, 0.6)), 100)
        text = " ".join(pick.choices(words[label :: len(LABELS)], k=length))
        rows[text] = Row(text, (LABELS[label],))
    return list(rows.values())


def seconds(work: Callable[[], object]) -> float:
    """All work here ends in a result on the CPU, so none is left queued on the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def without_graphs() -> Any:
    return mock.patch.object(CudaBackend, "graphed", return_value=None)


@dataclass
class Bench:
    engine: Engine
    folder: Path
    shape: str
    peers: Sequence[str]
    rows: list[Row]

    def train(self, rows: list[Row]) -> Classifier:
        held_out, config = len(rows) // 10, RunConfig()
        splits = {"train": rows[held_out:], "validation": rows[:held_out], "test": []}
        dataset = Dataset(LABELS, False, splits, [])  # type: ignore[arg-type]
        trainer = Trainer(self.engine, make_settings(config, len(rows) - held_out))
        return trainer.train(make_spec(config, self.engine.base, dataset), dataset).classifier

    def classifying(self) -> Iterator[str]:
        engine, texts = self.engine, [row.text for row in self.rows]
        trained = self.train(self.rows[:40]).requires_grad_(False)
        classifier = trained.for_inference(engine.device, engine.dtype)

        def ours(part: Sequence[str]) -> object:
            return engine.classify(classifier, [engine.encode(classifier, t).tokens for t in part])

        def ours_without_graphs(part: Sequence[str]) -> object:
            with mock.patch.object(engine.backend, "max_graphed_rows", 0):
                return ours(part)

        ways: dict[str, Callable[[Sequence[str]], object]] = {"gptclf": ours}
        for name in self.peers:
            runtime = Transformers(self.folder, torch.bfloat16, engine.device)
            if name == "compiled":
                runtime.body = torch.compile(runtime.body, dynamic=True, mode="reduce-overhead")
            budgets = [128] if self.shape == "tiny" else [4096, 8192, 16384]
            peer = Peer(runtime, load_tokenizer(self.folder, MAX_TOKENS), budgets)
            peer.tune(texts, bulk=True)
            ways[name] = peer.features
        yield _ratios("Bulk classification, texts a second", _rates(ways, [texts], 1, 2))
        ways["without graphs"] = ours_without_graphs
        alone = [[text] for text in texts[:40]]
        yield _ratios("One text at a time, texts a second", _rates(ways, alone, 3, 2))

    def generating(self) -> Iterator[str]:
        engine, tokenizer = self.engine, self.engine.base.tokenizer
        peer: Any = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
        peer.to(engine.device).generation_config.eos_token_id = None

        def ours(prompts: Sequence[list[int]]) -> None:
            replies = [Generation(tokenizer, prompt, NEW_TOKENS) for prompt in prompts]
            for reply in replies:
                reply.cache_scope = None  # or each later turn would find its prompt read already
            while running := [reply for reply in replies if not reply.done]:
                engine.step(running)

        def theirs(prompts: Sequence[list[int]]) -> None:
            tokens = torch.tensor(prompts, device=engine.device)
            peer.generate(tokens, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()

        for streams in (1, 8):
            prompts = [list(range(n + 1, n + 33)) for n in range(streams)]
            rates = _rates({"gptclf": ours, "eager": theirs}, [prompts], 1, 2)
            tokens = {name: rate * NEW_TOKENS for name, rate in rates.items()}
            yield _ratios(f"Generating {streams} at once, tokens a second", tokens)

    def training(self) -> Iterator[str]:
        engine, few = self.engine, self.rows[:1280]
        tuned: list[MethodName] = ["lora"] if self.shape == "8b" else ["lora", "full"]
        for method in tuned:
            rates = {"gptclf": methods.ours(engine, method, few, LABELS)}
            with without_graphs():
                rates["without graphs"] = methods.ours(engine, method, few, LABELS)
            return_free_memory()
            for name in self.peers:
                torch.compiler.reset()  # or earlier models would use up its limit on recompiling
                how = {"use_cpu": engine.device.type == "cpu", "torch_compile": name == "compiled"}
                rates[name] = methods.theirs(method, few, LABELS, True, str(self.folder), **how)
            yield _ratios(f"{method}, examples a second", rates)
        rates = {name: rates[name] / PEER_EPOCHS for name in self.peers}
        rates["gptclf"] = len(self.rows) / seconds(partial(self.train, self.rows))
        with without_graphs():
            rates["without graphs"] = len(self.rows) / seconds(partial(self.train, self.rows))
        yield _ratios(f"Default training of {len(self.rows):,} rows, rows a second", rates)


def _rates(
    ways: Mapping[str, Callable[[Any], object]], calls: Sequence[Any], warm: int, timed: int
) -> dict[str, float]:
    """They take turns, and the first turns only warm up."""
    turns = [
        {name: [seconds(partial(way, call)) for call in calls] for name, way in ways.items()}
        for _ in range(warm + timed)
    ]
    times = {name: [t for turn in turns[warm:] for t in turn[name]] for name in ways}
    return {name: len(calls[0]) / statistics.median(own) for name, own in times.items()}


def _ratios(title: str, rates: dict[str, float]) -> str:
    ours, others = rates["gptclf"], {name: r for name, r in rates.items() if name != "gptclf"}
    shown = "; ".join(f"{name} {rate:,.0f} ({ours / rate:.2f}x)" for name, rate in others.items())
    return f"{title}: gptclf {ours:,.0f}; {shown}"


def main(arguments: Sequence[str]) -> None:
    parts = ["classifying", "generating", "training"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="gpt2")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--peers", nargs="+", choices=["eager", "compiled"], default=["eager"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    given = parser.parse_args(arguments)
    os.environ["GPTCLF_TUNED_CUDA"] = "1"  # each part is also timed without graphs
    device = choose_device(given.device, strict=True)
    print(describe_device(device))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # or the peer would plan each new shape
    with TemporaryDirectory() as name:
        save_random_base(folder := Path(name), given.shape, device)
        base, rows = load_base(folder, device), random_rows(given.rows)
        for part in given.parts:
            bench = Bench(Engine(base, device), folder, given.shape, given.peers, rows)
            for line in getattr(bench, part)():
                print(line, flush=True)
            del bench
            return_free_memory()


if __name__ == "__main__":
    main(sys.argv[1:])
