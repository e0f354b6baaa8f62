"""Loads models and data, and computes logits only where they are needed."""

import csv
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

# The tokens given, and the tokens to predict after them.
Pair = tuple[list[int], list[int]]


def table(path: Path) -> list[tuple[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = [{key.lower(): value for key, value in row.items()} for row in csv.DictReader(file)]
    return [(row["text"], row["label"]) for row in rows]


def load_tokenizer(source: str | Path) -> Any:
    return AutoTokenizer.from_pretrained(source)


def load_generator(source: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def load_classifier(source: str | Path, **settings: Any) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(
        source, dtype=torch.float32, **settings
    )


def load_saved(base: str, folder: Path) -> Any:
    """What was saved, as a generator. A classifier's body goes under the base's own head."""
    if (folder / "adapter_config.json").exists():
        if PeftConfig.from_pretrained(str(folder)).task_type == "CAUSAL_LM":
            return PeftModel.from_pretrained(load_generator(base), folder).merge_and_unload()
        # Only the size of its head says how many labels an adapter has.
        head = load_file(folder / "adapter_model.safetensors")["base_model.model.score.weight"]
        classifier = load_classifier(base, num_labels=len(head))
        tuned: Any = PeftModel.from_pretrained(classifier, folder).merge_and_unload()
    elif "ForSequenceClassification" in (folder / "config.json").read_text():
        tuned = load_classifier(folder)
    else:
        return load_generator(folder)
    model = load_generator(base)
    # The head shares its weights with the embeddings, which are about to be overwritten.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.base_model.load_state_dict(tuned.base_model.state_dict())
    return model


def blocks_of(model: Any) -> Any:
    return model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers


def padded(rows: list[list[int]], pad: int = 0) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [pad] * (width - len(row)) for row in rows])


def reply_logits(model: Any, pairs: list[Pair]) -> torch.Tensor:
    """One row for each token to predict. A causal model needs no mask for padding on the right."""
    ids = padded([given + reply[:-1] for given, reply in pairs])
    states = model.base_model(ids, use_cache=False).last_hidden_state
    wanted = [
        row[len(given) - 1 :][: len(reply)]
        for row, (given, reply) in zip(states, pairs, strict=True)
    ]
    logits: torch.Tensor = model.lm_head(torch.cat(wanted))
    return logits


def reply_loss(model: Any, pairs: list[Pair]) -> torch.Tensor:
    """In nats per token."""
    targets = torch.tensor([token for _, reply in pairs for token in reply])
    return torch.nn.functional.cross_entropy(reply_logits(model, pairs), targets)
