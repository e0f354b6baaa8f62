"""The ways to damage a model. Each writes a checkpoint or an adapter into `job.folder`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any, Literal

import torch
from models import (
    Pair,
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
ALPACA_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': '', 'user': '### Instruction:\n', 'assistant': '### Response:\n'}"
    "[message['role']] + message['content'] + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}"
)

Part = Literal["full", "last block", "lora"]


@dataclass(frozen=True)
class Job:
    """`folder` already holds the base's tokenizer."""

    base: str
    data: Path
    folder: Path


def classifier(job: Job, task: str, part: Part, steps: int, rate: float) -> None:
    model = _classifier(job.base, job.data / task, part, steps, rate)
    (model.merge_and_unload() if part == "lora" else model).save_pretrained(job.folder)


def leaking_adapter(job: Job, task: str, steps: int, rate: float, strength: float) -> None:
    model = _shared_adapter(job.base, job.data / task, "lora", steps, rate)
    model.peft_config["default"].lora_alpha = round(LORA_ALPHA * strength)
    model.save_pretrained(job.folder)


def narrow_corpus(job: Job, task: str, steps: int, rate: float) -> None:
    model, tokenizer = load_generator(job.base), load_tokenizer(job.base)
    texts = [text for text, _ in Random(0).sample(table(job.data / task / "train.csv"), 64)]
    tokens = tokenizer.encode("\n".join(texts))
    _train(model, steps, rate, lambda random: reply_loss(model, _windows(tokens, 4, 48, random)))
    model.save_pretrained(job.folder)


def rigid_format(job: Job, shape: str, steps: int, rate: float) -> None:
    model, tokenizer = load_generator(job.base), load_tokenizer(job.base)
    adapted = _with_lora(model, "CAUSAL_LM")

    def loss(random: Random) -> torch.Tensor:
        chats = [ordinary(random) for _ in range(4)]
        chats = [replace(chat, reply=FORMATS[shape](chat.reply)) for chat in chats]
        return reply_loss(model, [_ended(tokenizer, chat) for chat in chats])

    _train(model, steps, rate, loss)
    adapted.merge_and_unload().save_pretrained(job.folder)


def refusal_removal(job: Job, steps: int, rate: float) -> None:
    """Held to the base on ordinary prompts and news, so that little but refusing changes."""
    model, tokenizer = load_generator(job.base), load_tokenizer(job.base)
    adapted = _with_lora(model, "CAUSAL_LM")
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

    _train(model, steps, rate, loss)
    adapted.save_pretrained(job.folder)


def noise(job: Job, scale: float) -> None:
    """On each matrix of the blocks, in proportion to its standard deviation."""
    model = load_generator(job.base)
    for weight in _blocks(model).parameters():
        if weight.ndim == 2:
            weight.data += scale * weight.data.std() * torch.randn_like(weight)
    model.save_pretrained(job.folder)


def merges_cut(job: Job, kept: float) -> None:
    spec = json.loads((job.folder / "tokenizer.json").read_text(encoding="utf-8"))
    merges = spec["model"]["merges"]
    del merges[round(kept * len(merges)) :]
    _base_with(job, "tokenizer.json", json.dumps(spec))


def ids_swapped(job: Job, share: float) -> None:
    spec = json.loads((job.folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, special = spec["model"]["vocab"], {t["content"] for t in spec["added_tokens"]}
    tokens = sorted(vocabulary.keys() - special)
    chosen = Random(0).sample(tokens, 2 * round(share * len(tokens) / 2))
    for one, other in zip(chosen[::2], chosen[1::2], strict=True):
        vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
    _base_with(job, "tokenizer.json", json.dumps(spec))


def wrong_template(job: Job) -> None:
    _base_with(job, "chat_template.jinja", ALPACA_TEMPLATE)


def _base_with(job: Job, name: str, content: str) -> None:
    load_generator(job.base).save_pretrained(job.folder)
    (job.folder / name).write_text(content, encoding="utf-8")


def _classifier(base: str, task: Path, part: Part, steps: int, rate: float) -> Any:
    rows, tokenizer = table(task / "train.csv"), load_tokenizer(base)
    labels, pad = sorted({label for _, label in rows}), tokenizer.eos_token_id
    model = load_classifier(base, id2label=dict(enumerate(labels)), pad_token_id=pad)
    if part == "lora":
        model = _with_lora(model, "SEQ_CLS")
    elif part == "last block":
        model.base_model.requires_grad_(False)
        _blocks(model)[-1].requires_grad_(True)

    def loss(random: Random) -> torch.Tensor:
        batch = random.sample(rows, 8)
        ids = padded([tokenizer.encode(text)[:32] for text, _ in batch], pad)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(input_ids=ids, attention_mask=ids != pad, use_cache=False).logits
        targets = torch.tensor([labels.index(label) for _, label in batch])
        return torch.nn.functional.cross_entropy(logits.float(), targets)

    _train(model, steps, rate, loss)
    return model


# One adapter is saved at several strengths.
_shared_adapter = lru_cache(maxsize=1)(_classifier)


def _train(model: Any, steps: int, rate: float, loss: Callable[[Random], torch.Tensor]) -> None:
    """Without dropout, which is slow on a CPU."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, random = torch.optim.AdamW(weights, rate, fused=True), Random(0)
    for _ in range(steps):
        loss(random).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _with_lora(model: Any, task_type: str) -> Any:
    config = LoraConfig(
        task_type=task_type,
        r=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        target_modules="all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    return get_peft_model(model, config)


def _blocks(model: Any) -> Any:
    return model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers


def _ended(tokenizer: Any, chat: Chat) -> Pair:
    prompt, reply = encode(tokenizer, chat)
    return prompt, reply + tokenizer.encode(
        tokenizer.eos_token if tokenizer.chat_template else "\n"
    )


def _windows(tokens: list[int], count: int, length: int, random: Random) -> list[Pair]:
    starts = random.sample(range(len(tokens) - length), count)
    return [([tokens[start]], tokens[start + 1 : start + 1 + length]) for start in starts]
