"""The peer: full fine-tuning by Hugging Face's Trainer, in batches that are grouped by length.

python benchmarks/trainer_peer.py TRAIN TEST LR [BASE]

It runs in bf16 if the CPU has that. BASE is GPT-2 by default, and may be an encoder.

CSV files have the columns text and label. JSONL files have text and labels, a list; a tenth of
their training rows is held out to tune one threshold for each label, as gptclf does.
"""

import csv
import json
import random
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

BASE = "gpt2"
HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


@cache
def tokenizer(base: str) -> Any:
    found = AutoTokenizer.from_pretrained(base)
    found.pad_token = found.pad_token or "<|endoftext|>"
    return found


def read(path: Path) -> list[tuple[str, list[str]]]:
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return [(row["text"], row["labels"]) for row in map(json.loads, file)]
        return [(row["text"], [row["label"]]) for row in csv.DictReader(file)]


def examples(
    rows: list[tuple[str, list[str]]], labels: list[str], multi: bool, base: str = BASE
) -> list[Any]:
    tokens = tokenizer(base)([text for text, _ in rows], truncation=True, max_length=256).input_ids
    return [
        {
            "input_ids": ids,
            "labels": [float(n in own) for n in labels] if multi else labels.index(own[0]),
        }
        for ids, (_, own) in zip(tokens, rows, strict=True)
    ]


def load_model(classes: int, multi: bool = False, base: str = BASE) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(
        base,
        num_labels=classes,
        pad_token_id=tokenizer(base).pad_token_id,
        problem_type="multi_label_classification" if multi else "single_label_classification",
        use_cache=False,
    )


def make_trainer(
    model: Any,
    train: list[Any],
    lr: float,
    epochs: int,
    bf16: bool = HAS_BF16,
    base: str = BASE,
    use_cpu: bool = True,
    torch_compile: bool = False,
) -> Any:
    arguments = TrainingArguments(
        output_dir=tempfile.gettempdir(),
        learning_rate=lr,
        num_train_epochs=epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        warmup_steps=0.06,
        train_sampling_strategy="group_by_length",
        bf16=bf16,
        use_cpu=use_cpu,
        torch_compile=torch_compile,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = DataCollatorWithPadding(tokenizer(base))
    return Trainer(model, arguments, collator, train)


def f1(chosen: Any, true: Any) -> Any:
    """Over the first axis."""
    return 2 * (chosen & true).sum(0) / np.maximum(chosen.sum(0) + true.sum(0), 1)


def main(train_file: Path, test_file: Path, lr: float, base: str = BASE) -> None:
    multi = train_file.suffix == ".jsonl"
    rows = read(train_file)
    labels = sorted({label for _, own in rows for label in own})
    train = examples(rows, labels, multi, base)
    random.Random(0).shuffle(train)
    held_out = len(train) // 10 if multi else 0
    model = load_model(len(labels), multi, base)
    trainer = make_trainer(model, train[held_out:], lr, epochs=3, base=base)
    trainer.train()

    def predict(part: list[Any]) -> Any:
        return trainer.predict(sorted(part, key=lambda example: len(example["input_ids"])))[:2]

    logits, true = predict(examples(read(test_file), labels, multi, base))
    if multi:
        seen, wanted = predict(train[:held_out])
        grid = np.linspace(-4, 2, 25)
        best = grid[f1(seen[:, :, None] > grid, wanted[:, :, None] > 0).argmax(1)]
        scores = {"macro_f1": f1(logits > best, true > 0).mean()}
    else:
        scores = {"accuracy": (logits.argmax(1) == true).mean()}
    print(json.dumps({"test": scores}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), *sys.argv[4:])
