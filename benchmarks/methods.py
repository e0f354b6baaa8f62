"""Examples a second for the methods that tune the body, beside the same in Trainer and PEFT.

python benchmarks/methods.py TRAIN [ROWS]

Each side trains on one sample in batches of 32. The first epoch in bf16 is not timed, because it
compiles kernels for each new shape, which a long run hardly notices. Trainer gets its batches
sorted by length. gptclf's `last-block` is timed whole, over 3 epochs with its frozen pass.
"""

import random
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import trainer_peer
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, TrainerCallback

from gptclf.backends import CPU
from gptclf.choices import MethodName
from gptclf.classifiers import swap_head
from gptclf.data.dataset import Dataset, labels_in
from gptclf.data.reader import read_labelled
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.progress import SILENT
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.finetune import RANK, make_settings, make_spec
from gptclf.training.loop import Loop

METHODS: list[MethodName] = ["last-block", "lora", "full"]


class Clock(TrainerCallback):
    def on_epoch_begin(self, *arguments: object, **named: object) -> None:
        self.started = time.monotonic()


def new_loop(
    engine: Engine, method: MethodName, rows: list[Row], labels: list[str], cleanup: ExitStack
) -> Loop:
    config = RunConfig(method=method, epochs=3 if method == "last-block" else 2)
    spec = make_spec(config, engine.base, Dataset(labels, False, {}, []))
    settings = make_settings(config, len(rows))
    texts = [spec.encoding.encode(engine.base.tokenizer, row.text).tokens for row in rows]
    classifier = swap_head(engine.base.model, spec)
    classifier.prepare_to_learn(texts)
    classifier.with_autocast(engine.device, engine.dtype)
    cache = ActivationCache(engine.backbone, texts, classifier.needs, torch.arange(0))
    if classifier.needs.depth:
        cache.fill(cleanup, SILENT)
    targets = classifier.task.targets([row.labels for row in rows]).to(engine.device)
    return Loop(classifier, cache, targets, settings, SILENT)


def ours(engine: Engine, method: MethodName, rows: list[Row], labels: list[str]) -> float:
    started = time.monotonic()
    with ExitStack() as cleanup:
        steps = new_loop(engine, method, rows, labels, cleanup).steps()
        ends = [time.monotonic() for loss in steps if loss is not None]
    return len(rows) / ((ends[2] - started) / 3 if method == "last-block" else ends[1] - ends[0])


def theirs(
    method: MethodName,
    rows: list[Row],
    labels: list[str],
    bf16: bool,
    base: str = trainer_peer.BASE,
    **how: bool,
) -> float:
    model = trainer_peer.load_model(len(labels), base=base)
    if method == "last-block":
        body = model.transformer.requires_grad_(False)
        torch.nn.ModuleList([body.h[-1], body.ln_f]).requires_grad_(True)
    elif method == "lora":
        adapters = LoraConfig(task_type="SEQ_CLS", r=RANK, target_modules="all-linear")
        model = get_peft_model(model, adapters)
    pairs = [(row.text, list(row.labels)) for row in rows]
    examples = trainer_peer.examples(pairs, labels, multi=False, base=base)
    examples.sort(key=lambda example: len(example["input_ids"]))
    trainer = trainer_peer.make_trainer(model, examples, 1e-4, 2 if bf16 else 1, bf16, base, **how)
    trainer.args.train_sampling_strategy = "sequential"
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := Clock())
    trainer.train()
    return len(rows) / (time.monotonic() - clock.started)


def main(train: str, count: str = "640") -> None:
    rows = read_labelled(Path(train)).rows
    labels, sample = sorted(labels_in(rows)), random.Random(0).sample(rows, int(count))
    engine = Engine(load_base(locate_base("gpt2")), CPU)
    ours(engine, "lora", rows[:64], labels)
    for method in METHODS:
        rate = ours(engine, method, sample, labels)
        line = f"{method}: gptclf {rate:.1f}/s"
        for precision in sorted({engine.precision, "fp32"}):
            peer = theirs(method, sample, labels, precision == "bf16")
            line += f"; Trainer in {precision} {peer:.1f}/s ({rate / peer:.1f}x)"
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
