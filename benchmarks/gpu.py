"""Checks CUDA against the CPU, then times it beside transformers. It needs no Ray and no download.

python benchmarks/gpu.py [--plain] [--peers eager compiled] [--only checks|speed]

The base has GPT-2's shape and random weights, and the texts are random, so no accuracy means
anything. The peer runs in bf16 with SDPA, on sorted batches. Nobody is charged for a first pass,
which compiles. The peer's default training is three epochs of `full` at its steady rate, and
gptclf's is all of `finetune`. There are no early exits, which such texts would all take.

It runs the tuned path, unless given `--plain`. It exits with 1 if a check fails.

This file cannot be called cuda.py: torch imports a package of that name.
"""

import argparse
import os
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import methods
import safetensors.torch
import torch
import transformers
from inference.body import Transformers
from inference.peers import Peer, load_tokenizer
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

from gptclf.choices import Method
from gptclf.config import RunConfig
from gptclf.data.dataset import Dataset
from gptclf.data.reader import SAMPLE, Row, read_labelled
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.classifier import Classifier
from gptclf.model.device import CPU, TUNED_CUDA, choose_device, describe_device
from gptclf.model.generation import Generation
from gptclf.model.swap import swap_head
from gptclf.training.finetune import Trained, finetune
from gptclf.training.methods import MAX_TOKENS, make_settings, make_spec

METHODS: list[Method] = ["readout", "linear", "last-block", "lora", "full"]
LABELS = ["a", "b", "c"]
PEER_EPOCHS = 3
# Shares of the largest logit. fp32 differs only in the order of sums; bf16 keeps 8 bits.
EXACT, ROUNDED = 1e-3, 5e-2
# Each device draws its own dropout, so a loss agrees only roughly.
SAME_LOSS = 0.1

Check = tuple[str, float, float]  # what, how far apart, and how far it may be


def save_random_base(folder: Path, tiny: bool) -> None:
    bpe = ByteLevelBPETokenizer()
    bpe.train([str(SAMPLE)], 2000, 1, show_progress=False, special_tokens=["<|endoftext|>"])
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 2000} if tiny else {}
    config = transformers.AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    bpe.save(str(folder / "tokenizer.json"))


def random_rows(count: int, seed: int) -> list[Row]:
    """Distinct, and about as long as short messages. Each class has its own words."""
    words = sorted({word for row in read_labelled(SAMPLE).rows for word in row.text.split()})
    pick, rows = random.Random(seed), dict[str, Row]()
    while len(rows) < count:
        label = len(rows) % len(LABELS)
        length = min(2 + int(pick.lognormvariate(2.4, 0.6)), 100)
        text = " ".join(pick.choices(words[label :: len(LABELS)], k=length))
        rows[text] = Row(text, (LABELS[label],))
    return list(rows.values())


def train(engine: Engine, rows: list[Row], config: RunConfig) -> Trained:
    held_out = len(rows) // 10
    sides = {"train": rows[held_out:], "validation": rows[:held_out], "test": []}
    dataset = Dataset(LABELS, False, sides, [])  # type: ignore[arg-type]
    settings = make_settings(config.model_copy(update={"early_exit": False}), len(rows) - held_out)
    return finetune(engine, make_spec(config, engine.base, dataset), dataset, settings)


def loaded(trained: Trained, engine: Engine) -> Classifier:
    """Through the bytes that a store would keep."""
    state = {name: t.cpu().contiguous() for name, t in trained.classifier.state_dict().items()}
    classifier = swap_head(engine.base.model, trained.classifier.spec)
    classifier.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    return classifier.requires_grad_(False).eval().settle(engine.device, engine.precision)


def checks(fast: Engine, rows: list[Row]) -> Iterator[Check]:
    cpu, exact = (Engine(fast.base, device, torch.float32) for device in (CPU, fast.device))
    texts = [row.text for row in random_rows(8, seed=1)]

    def logits(trained: Trained, engine: Engine) -> Tensor:
        classifier = loaded(trained, engine)
        asks = [(classifier, engine.encode(classifier, text).tokens) for text in texts]
        # Together, and then one at a time, which is often enough for graphs to be replayed.
        alone = [engine.logits([ask])[0] for ask in asks * 2]
        return torch.stack([*engine.logits(asks), *alone]).float()

    def apart(trained: Trained, engine: Engine) -> float:
        expected = logits(trained, cpu)
        return float((logits(trained, engine) - expected).abs().max() / expected.abs().max())

    for method in METHODS:
        config = RunConfig(method=method, epochs=1)
        if fast.device.type == "cuda":
            yield f"{method}: waits for the GPU in a step", waits(fast, method, rows), 0
        here, there = train(cpu, rows, config), train(fast, rows, config)
        ours, theirs = (one.training.epochs[-1].train_loss for one in (here, there))
        yield f"{method}: training loss", abs(theirs / ours - 1), SAME_LOSS
        yield f"{method}: trained on the CPU, logits in fp32", apart(here, exact), EXACT
        yield f"{method}: trained on the CPU, logits as served", apart(here, fast), ROUNDED
        yield f"{method}: trained on the device, logits on the CPU", apart(there, fast), ROUNDED
    differ = sum(a != b for a, b in zip(greedy(cpu, texts), greedy(fast, texts), strict=True))
    yield "greedy replies that differ", differ, 0


def waits(engine: Engine, method: Method, rows: list[Row]) -> int:
    """The fewest in any step, because recording a graph and ending an epoch do wait."""
    counts = []
    with ExitStack() as cleanup, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = methods.new_loop(engine, method, rows, LABELS, cleanup)
        torch.cuda.set_sync_debug_mode("warn")
        cleanup.callback(torch.cuda.set_sync_debug_mode, "default")
        for _ in loop.steps():
            counts.append(sum("synchroniz" in str(one.message) for one in caught))
            caught.clear()
    return min(counts)


def greedy(engine: Engine, prompts: Sequence[str]) -> list[list[int]]:
    tokenizer = engine.base.tokenizer
    replies = [Generation(tokenizer, tokenizer.encode(prompt), 16) for prompt in prompts]
    while running := [reply for reply in replies if not reply.finish_reason]:
        engine.step(running)
    return [reply.tokens for reply in replies]


def seconds(work: Callable[[], object]) -> float:
    """All work here ends in a result on the CPU, so none is left queued on the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def speeds(engine: Engine, folder: Path, peers: Sequence[str], tiny: bool) -> Iterator[str]:
    rows = random_rows(40 if tiny else 10_000, seed=2)
    texts, few = [row.text for row in rows], rows[: 32 if tiny else 3200]
    on_cuda = engine.device.type == "cuda"

    classifier = loaded(train(engine, rows, RunConfig(epochs=1)), engine)
    ways: dict[str, Callable[[Sequence[str]], object]] = {
        "gptclf": lambda part: engine.classify(
            classifier, [engine.encode(classifier, text).tokens for text in part]
        )
    }
    tuners, budgets = [], [128] if tiny else [4096, 8192, 16384, 32768]
    for name in peers:
        runtime = Transformers(folder, torch.bfloat16, engine.device)
        if name == "compiled":
            mode = "reduce-overhead" if on_cuda else None
            runtime.body = torch.compile(runtime.body, dynamic=True, mode=mode)
        tuners.append(peer := Peer(runtime, load_tokenizer(folder, MAX_TOKENS), budgets))
        ways[name] = peer.features

    def rates(calls: Sequence[Sequence[str]]) -> dict[str, float]:
        """They take turns. A CUDA graph is warmed on its first call and recorded on its second."""
        turns = [
            {name: [seconds(partial(way, call)) for call in calls] for name, way in ways.items()}
            for _ in range(3 if tiny else 5)
        ]
        times = {name: [t for turn in turns[2:] for t in turn[name]] for name in ways}
        return {name: len(calls[0]) / statistics.median(own) for name, own in times.items()}

    for peer in tuners:
        peer.tune(texts, bulk=True)
    yield _ratios("Bulk classification, texts a second", rates([texts]), 3)
    alone = [[text] for text in texts[: 3 if tiny else 200]]
    yield _ratios("One text at a time, texts a second", rates(alone), 3)

    found: dict[Method, dict[str, float]] = {"lora": {}, "full": {}}
    for method, own in found.items():
        own["gptclf"] = methods.ours(engine, method, few, LABELS)
        for name in peers:
            torch.compiler.reset()  # or earlier models would use up its limit on recompiling
            how = {"use_cpu": not on_cuda, "torch_compile": name == "compiled"}
            own[name] = methods.theirs(method, few, LABELS, True, str(folder), **how)
        yield _ratios(f"{method}, examples a second", own, 2)
    whole = {name: rate / PEER_EPOCHS for name, rate in found["full"].items()}
    whole["gptclf"] = len(rows) / seconds(partial(train, engine, rows, RunConfig()))
    yield _ratios(f"Default training of {len(rows):,} rows, rows a second", whole, 3)


def _ratios(title: str, rates: dict[str, float], target: float) -> str:
    ours, peers = rates["gptclf"], {name: r for name, r in rates.items() if name != "gptclf"}
    shown = "; ".join(f"{name} {rate:,.0f} ({ours / rate:.2f}x)" for name, rate in peers.items())
    verdict = "met" if ours >= target * max(peers.values()) else "MISSED"
    return f"{title}: gptclf {ours:,.0f}; {shown}; {target}x {verdict}"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--tiny", action="store_true", help="A toy base and few rows, to try the script itself.")
    add("--plain", action="store_true", help="What a GPU gets by default.")
    add("--peers", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add("--only", choices=["checks", "speed"])
    given = parser.parse_args(arguments)
    try:
        device = choose_device(given.device, strict=True)
    except InputError as error:
        parser.error(str(error))
    if device.type == "cuda":
        os.environ[TUNED_CUDA] = "0" if given.plain else "1"
    print(describe_device(device))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = False
    with TemporaryDirectory() as name:
        save_random_base(folder := Path(name), given.tiny)
        engine = Engine(load_base(folder), device)
        if given.only != "speed":
            for what, apart, most in checks(engine, random_rows(72 if given.tiny else 640, seed=0)):
                failed |= not (passed := apart <= most)
                print(f"{'ok' if passed else 'FAILED':6} {what}: {apart:.2g} (at most {most:g})")
        if given.only != "checks":
            for line in speeds(engine, folder, given.peers, given.tiny):
                print(line, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
