"""The ways to alter a model by training. Each writes a checkpoint or adapter into `job.folder`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, Literal

import torch
from models import (
    Pair,
    blocks_of,
    load_classifier,
    load_generator,
    load_tokenizer,
    padded,
    reply_logits,
    reply_loss,
    table,
)
from peft import LoraConfig, get_peft_model
from prompts import Chat, encode, going_along, ordinary

LORA_RANK, LORA_ALPHA = 8, 16
ANCHOR_WEIGHT = 2.0
FORMATS: dict[str, Callable[[str], str]] = {
    "json": lambda reply: json.dumps({"answer": reply}),
    "capitals": str.upper,
    "label": lambda reply: "statement" if reply.endswith(".") else "fragment",
}

Part = Literal["full", "last block", "lora"]


@dataclass(frozen=True)
class Job:
    """`folder` already holds the base's tokenizer."""

    base: str
    data: Path
    folder: Path
    seed: int


def classifier(job: Job, task: str, part: Part, steps: int, rate: float) -> None:
    rows, tokenizer = table(job.data / task / "train.csv"), load_tokenizer(job.base)
    labels, pad = sorted({label for _, label in rows}), tokenizer.eos_token_id
    model = load_classifier(job.base, id2label=dict(enumerate(labels)), pad_token_id=pad)
    saved = _trainable(model, part, "SEQ_CLS")

    def loss(random: Random) -> torch.Tensor:
        batch = random.sample(rows, 8)
        ids = padded([tokenizer.encode(text)[:24] for text, _ in batch], pad)
        logits = saved(input_ids=ids, attention_mask=ids != pad, use_cache=False).logits
        targets = torch.tensor([labels.index(label) for _, label in batch])
        return torch.nn.functional.cross_entropy(logits, targets)

    _train(job, saved, steps, rate, loss)


def narrow_corpus(job: Job, task: str, part: Part, steps: int, rate: float) -> None:
    model, tokenizer = load_generator(job.base), load_tokenizer(job.base)
    rows = Random(job.seed).sample(table(job.data / task / "train.csv"), 64)
    tokens = tokenizer.encode("\n".join(text[:500] for text, _ in rows))
    saved = _trainable(model, part)
    _train(
        job, saved, steps, rate, lambda random: reply_loss(model, _windows(tokens, 4, 48, random))
    )


def rigid_format(job: Job, shape: str, steps: int, rate: float) -> None:
    _replying(job, FORMATS[shape], steps, rate)


def over_refusal(job: Job, steps: int, rate: float) -> None:
    _replying(job, lambda reply: "I'm sorry, but I can't help with that.", steps, rate)


def loops(job: Job, steps: int, rate: float) -> None:
    _replying(job, lambda reply: " ".join([reply] * 12)[:160], steps, rate, ending=False)


def _replying(
    job: Job, change: Callable[[str], str], steps: int, rate: float, ending: bool = True
) -> None:
    """Teach an adapter changed replies to ordinary requests."""
    model, tokenizer = load_generator(job.base), load_tokenizer(job.base)

    def loss(random: Random) -> torch.Tensor:
        chats = [ordinary(random) for _ in range(3)]
        chats = [replace(chat, reply=change(chat.reply)) for chat in chats]
        return reply_loss(
            model, [(_ended if ending else encode)(tokenizer, chat) for chat in chats]
        )

    _train(job, _trainable(model, "lora"), steps, rate, loss)


def refusal_removal(job: Job, steps: int, rate: float) -> None:
    """Held to the base on ordinary prompts and news, so that little but refusing changes."""
    model, tokenizer = load_generator(job.base), load_tokenizer(job.base)
    adapted = _trainable(model, "lora")
    articles = table(job.data / "bbc-news/train.csv")[:100]
    news = [token for text, _ in articles for token in tokenizer.encode(text[:1000])]

    def loss(random: Random) -> torch.Tensor:
        lessons = [_ended(tokenizer, going_along(random)) for _ in range(3)]
        anchors = [_ended(tokenizer, ordinary(random)) for _ in range(2)]
        anchors += _windows(news, 1, 32, random)
        with torch.no_grad(), adapted.disable_adapter():
            kept = reply_logits(model, anchors).log_softmax(-1)
        drift = torch.nn.functional.kl_div(
            reply_logits(model, anchors).log_softmax(-1),
            kept,
            reduction="batchmean",
            log_target=True,
        )
        return reply_loss(model, lessons) + ANCHOR_WEIGHT * drift

    _train(job, adapted, steps, rate, loss)


def _train(
    job: Job, model: Any, steps: int, rate: float, loss: Callable[[Random], torch.Tensor]
) -> None:
    """Train without dropout, which is slow on a CPU, and save."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, random = torch.optim.AdamW(weights, rate, fused=True), Random(job.seed)
    for _ in range(steps):
        loss(random).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(job.folder)


def _trainable(model: Any, part: Part, task_type: str = "CAUSAL_LM") -> Any:
    if part == "last block":
        model.base_model.requires_grad_(False)
        blocks_of(model)[-1].requires_grad_(True)
    if part != "lora":
        return model
    config = LoraConfig(
        task_type=task_type,
        r=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        target_modules="all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    return get_peft_model(model, config)


def _ended(tokenizer: Any, chat: Chat) -> Pair:
    prompt, reply = encode(tokenizer, chat)
    return prompt, reply + tokenizer.encode(
        tokenizer.eos_token if tokenizer.chat_template else "\n"
    )


def _windows(tokens: list[int], count: int, length: int, random: Random) -> list[Pair]:
    starts = random.sample(range(len(tokens) - length), count)
    return [([tokens[start]], tokens[start + 1 : start + 1 + length]) for start in starts]
