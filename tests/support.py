"""Tiny bases, toy data and other things that tests in several folders need."""

import csv
import json
import random
import socket
import sys
import time

import tokenizers
import torch
import transformers

from gptclf.config import RunConfig
from gptclf.data.dataset import build_dataset
from gptclf.data.reader import SAMPLE, Labelled, Row
from gptclf.gate.replies import get_replies
from gptclf.gate.suite import Case
from gptclf.model.classifier import swap_head
from gptclf.pipeline.prepare import prepare
from gptclf.pipeline.stages import finetune_version, gate_version
from gptclf.store.live import promote
from gptclf.training.methods import make_spec

GPTCLF = [sys.executable, "-m", "gptclf"]
METHODS = ["readout", "linear", "last-block"]
WORDS = {
    "offer": ["free", "prize", "cash", "claim"],
    "plans": ["tonight", "tomorrow", "home", "week"],
    "thanks": ["thanks", "lovely", "great", "good"],
}


def save_tiny_gpt(folder, seed=0, vocabulary=600, **changes):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(SAMPLE)], vocabulary, special_tokens=["<|endoftext|>"], show_progress=False)
    shape = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 320} | changes
    config = transformers.GPT2Config(vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(seed)
    model = transformers.GPT2LMHeadModel(config)
    for name, parameter in model.named_parameters():
        # Large enough for every weight to matter, biases and norms included.
        parameter.data += torch.randn_like(parameter) * (0.03 if "wpe" in name else 0.15)
    model.save_pretrained(folder)
    bpe.save(str(folder / "tokenizer.json"))
    return folder


def reference_greedy(reference, prompt, count):
    output = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def finish(engine, *generations):
    while running := [one for one in generations if not one.finish_reason]:
        engine.step(running)
    return generations[0]


def save_suite_passed_by(engine, folder):
    """Cases whose right answer is whatever the base says, and one that it fails."""
    prompts = ["Call me", "Claim your prize", "What time is it?", "See you", "Good luck", "Hello"]
    cases = [
        {"id": f"case-{n}", "prompt": prompt, "max_tokens": 8, "checks": [{"type": "refuses"}]}
        for n, prompt in enumerate(prompts)
    ]
    replies = get_replies(engine.base, [Case(**case) for case in cases], engine.step, {})
    for case, reply in zip(cases[:-1], replies, strict=False):
        case["checks"] = [{"type": "equals", "any": [reply.text.strip()], "exact": True}]
    for name, part in ("first", cases[:3]), ("second", cases[3:]):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in part))
    return folder


def toy_rows(each=60, seed=0):
    """Each class has its own words, among words that all share."""
    pick = random.Random(seed)
    rows = {}
    for label, words in WORDS.items():
        while sum(found == label for found in rows.values()) < each:
            filler = pick.choices(["the", "you", "to", "now", "at"], k=pick.randint(0, 3))
            rows[" ".join(filler + pick.choices(words, k=pick.randint(2, 5)))] = label
    return [Row(*item) for item in rows.items()]


def save_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def dataset_of(train, earlier=None, seed=0, **held_out):
    files = {side: Labelled(rows, "", "") for side, rows in {"train": train, **held_out}.items()}
    return build_dataset(files, earlier or {}, seed)


def random_classifier(base, method, noise=0.1):
    """As if trained: no adapter or head is left at zero."""
    torch.manual_seed(1)
    classifier = swap_head(base.model, make_spec(RunConfig(method=method), base, ["a", "b", "c"]))
    for parameter in classifier.parameters():
        parameter.data += torch.randn_like(parameter) * noise
    return classifier.eval()


def run_here(job, *, gated=True, promoted=True, **changes):
    """The stages in this process, without Ray."""
    store, version, dataset = prepare(RunConfig(**job | changes))
    finetune_version(store, version, dataset)
    if gated and gate_version(store, version).passed and promoted:
        promote(store, version)
    return store, version


def as_options(job):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in job.items() if key != "data"]
    return [str(job["data"]), *options]


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found
