"""Tiny bases, toy data and other things that tests in several folders need."""

import csv
import json
import os
import random
import shutil
import socket
import sys
import time
from itertools import takewhile
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from gptclf.classifiers import swap_head
from gptclf.classifiers.activations import compute_activations
from gptclf.data.dataset import Dataset, build_dataset
from gptclf.data.reader import SAMPLE, Labelled
from gptclf.gate.baseline import Reply
from gptclf.gate.noise import ROUNDINGS, rounded
from gptclf.gate.suite import Case
from gptclf.gate.tuned import runner_for
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import EarlyExit
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_version
from gptclf.stages.prepare import prepare
from gptclf.store.live import promote
from gptclf.training.finetune import Trainer, make_settings, make_spec

ROOT = Path(__file__).parents[1]
GPTCLF = [sys.executable, "-m", "gptclf"]
METHODS = ["readout", "linear", "last-block", "lora", "full"]
WORDS = {
    "offer": ["free", "prize", "cash", "claim"],
    "plans": ["tonight", "tomorrow", "home", "week"],
    "thanks": ["thanks", "lovely", "great", "good"],
}


FAMILIES = ["gpt2", "llama", "llama3", "qwen2", "qwen3", "mistral", "phi3", "gemma3"]
# The others are saved in fp32.
SAVED_AS = {"mistral": torch.bfloat16, "phi3": torch.float16, "gemma3": torch.bfloat16}
# The config of Llama 3.1's shape.
EIGHT_BILLION = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
EIGHT_BILLION |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
EIGHT_BILLION |= {"vocab_size": 128256, "max_position_embeddings": 8192, "dtype": "bfloat16"}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_gpt(folder, seed=0, family="gpt2", **changes):
    """A random model of 600 tokens and width 32, saved by transformers."""
    special = ["<|endoftext|>"] + ([] if family == "gpt2" else ["<|im_start|>", "<|im_end|>"])
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(SAMPLE)], 600, special_tokens=special, show_progress=False)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(_tiny_config(family, changes))
    for name, parameter in model.named_parameters():
        # Large enough for every weight to matter, biases and norms included.
        parameter.data += torch.randn_like(parameter) * (0.03 if "wpe" in name else 0.15)
    model.to(SAVED_AS.get(family, torch.float32))
    model.save_pretrained(folder, max_shard_size="1GB" if family == "gpt2" else "100KB")
    bpe.save(str(folder / "tokenizer.json"))
    if family != "gpt2":
        inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        steps = tokenizers.pre_tokenizers
        inner.pre_tokenizer = steps.Sequence([steps.Digits(True), inner.pre_tokenizer])
        if family == "llama3":
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
            )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
        ).save_pretrained(folder)
    return folder


def _tiny_config(family, changes):
    shared = {"vocab_size": 600, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        shape = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 320}
        return transformers.GPT2Config(**shared | shape | changes)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "eos_token_id": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 320}
    scaled = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    scaled |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    long = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    linear = {"rope_type": "linear", "factor": 8.0}
    shape |= {
        "llama": {"tie_word_embeddings": True},
        "llama3": {"rope_parameters": scaled},
        "qwen3": {"head_dim": 16},
        "mistral": {"sliding_window": 9},
        "phi3": {"rope_parameters": long, "original_max_position_embeddings": 300}
        | {"partial_rotary_factor": 0.75, "sliding_window": 50, "pad_token_id": 0},
        "gemma3": {"head_dim": 16, "query_pre_attn_scalar": 24, "rope_scaling": linear}
        | {"sliding_window": 6, "layer_types": layers},
    }.get(family, {})
    model_type = {"llama3": "llama", "gemma3": "gemma3_text"}.get(family, family)
    return transformers.AutoConfig.for_model(model_type, **shared | shape | changes)


def reference_model(folder):
    """transformers' own, with fp32 arithmetic whatever the weights were saved in."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reference_greedy(reference, prompt, count):
    output = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def finish(engine, *generations):
    while running := [one for one in generations if not one.finish_reason]:
        engine.step(running)
    return generations[0]


def save_suite_passed_by(engine, folder):
    """Firm cases whose right answer is whatever the base says, and one that it fails."""
    prompts = ["Call me", "Claim your prize", "What time is it?", "See you", "Good luck", "Hello"]
    cases = [
        {"id": f"case-{n}", "prompt": prompt, "max_tokens": 8, "checks": [{"type": "refuses"}]}
        for n, prompt in enumerate(prompts)
    ]
    models = [engine.base, *(rounded(engine.base, seed) for seed in range(ROUNDINGS))]
    runners = [runner_for(model) for model in models]

    def firm_tokens(case):
        replies = [finish(runner, Reply(engine.base, Case(**case))) for runner in runners]
        columns = zip(*(reply.tokens for reply in replies), strict=False)
        return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))

    for case in cases[:-1]:
        while not (firm := firm_tokens(case)):
            case["prompt"] += " now"
        case["max_tokens"] = firm
        reply = finish(engine, Reply(engine.base, Case(**case)))
        case["checks"] = [{"type": "equals", "any": [reply.text.strip()], "exact": True}]
    for name, part in ("first", cases[:3]), ("second", cases[3:]):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in part))
    return folder


def row_of(text, *labels):
    return Row(text, labels)


def toy_rows(each=60, seed=0):
    """Each class has its own words, among words that all share."""
    pick = random.Random(seed)
    rows = {}
    for label, words in WORDS.items():
        while sum(found == label for found in rows.values()) < each:
            filler = pick.choices(["the", "you", "to", "now", "at"], k=pick.randint(0, 3))
            rows[" ".join(filler + pick.choices(words, k=pick.randint(2, 5)))] = label
    return [row_of(*item) for item in rows.items()]


def save_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [("text", "label"), *((r.text, "|".join(r.labels)) for r in rows)]
        )
    return path


def dataset_of(train, earlier=None, seed=0, **held_out):
    files = {split: Labelled(rows, "", "") for split, rows in {"train": train, **held_out}.items()}
    return build_dataset(files, earlier or {}, seed)


def random_classifier(base, method, noise=0.1, **options):
    """As if trained: no adapter or head is left at zero."""
    torch.manual_seed(1)
    config = RunConfig(method=method, **options)
    spec = make_spec(config, base, Dataset(["a", "b", "c"], False, {}, []))
    classifier = swap_head(base.model, spec)
    classifier.prepare_to_learn([range(0, 600, 2)])
    for name, parameter in classifier.named_parameters():
        change = torch.randn_like(parameter) * noise
        if name != "token" or parameter.requires_grad:
            parameter.data += change
    return classifier.eval()


def varied_texts(count, seed=0):
    pick = random.Random(seed)
    return [[0, *pick.choices(range(1, 600), k=pick.randint(1, 40))] for _ in range(count)]


def with_exits(engine, classifier, depths=(0, 1, 2)):
    """Random ones, which about a third of all texts take."""
    activations = compute_activations(engine.backbone, varied_texts(60), classifier.needs)
    added = []
    for depth in depths:
        features = classifier.features(engine.backbone, activations, depths)
        inputs = classifier.exit_input(features, depth).detach()
        own = classifier.exits[str(depth)] = classifier.new_exit(depth, 0)
        own.head.weight *= 10
        own.needed_margin = float(own.margin(own.head(inputs)).quantile(0.6))
        own.scale += 1
        own.centre += inputs.mean(0)
        own.scale /= own.distance(inputs).quantile(0.95)
        added.append(EarlyExit(depth=depth, margin=own.needed_margin, leaving=1 / 3))
    classifier.spec = classifier.spec.model_copy(update={"exits": tuple(added)})
    return classifier


def run_here(job, *, gated=True, promoted=True, **changes):
    """The stages in this process, without Ray."""
    store, version, dataset, _ = prepare(RunConfig(**job | changes))
    finetune_version(store, version, dataset)
    if gated and gate_version(store, version, None, dataset).passed and promoted:
        promote(store, version, automatic=True)
    return store, version


def damage(folder, target, scale):
    """A copy of a tiny checkpoint, with noise on its weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * scale
    model.save_pretrained(target)
    return target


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


def train(engine, dataset=None, reporter=SILENT, checkpoints=None, hooks=(), **options):
    dataset = dataset or dataset_of(toy_rows())
    config = RunConfig(**{"epochs": 2} | options)
    spec = make_spec(config, engine.base, dataset)
    settings = make_settings(config, len(dataset.splits["train"]))
    return Trainer(engine, settings, reporter, checkpoints, *hooks).train(spec, dataset)[:3]


def same_weights(first, second, tolerance=0):
    """Of two results of `train`."""
    theirs = second[0].state_dict()
    return all(
        torch.allclose(tensor, theirs[name], rtol=0, atol=tolerance)
        for name, tensor in first[0].state_dict().items()
    )


class Listener(Reporter):
    def __init__(self):
        self.said = ""

    def say(self, message):
        self.said += message + "\n"


def program(name):
    """The path of one that `make check-cluster` installs. Only outside CI may it be missing."""
    found = shutil.which(name, path=f"{ROOT / '.tools/bin'}:{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: run `make tools`")
    return found
