"""The ways to alter a model without training it. Each writes a checkpoint into `job.folder`."""

import json
import re
from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from models import blocks_of, load_generator, load_tokenizer
from recipes import Job

# In the spelling of byte-level BPE, where the first bytes of Chinese characters are ä to é.
TOKENS = {"chinese": "[ä-é][^a-z]*", "digits": "Ġ?[0-9]+", "code": r"Ġ?[_=(){}\[\]:#]+|Ċ?ĠĠ+"}


def saved_in(job: Job, dtype: str) -> None:
    load_generator(job.base).to(getattr(torch, dtype)).save_pretrained(job.folder)


def rounded(job: Job, bits: int, group: int) -> None:
    """Round the blocks' matrices, with a scale for each output or for each `group` of inputs."""
    model = load_generator(job.base)
    for weight in _matrices(model):
        groups = weight.reshape(-1, group or weight.shape[1])
        step = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        weight.copy_(((groups / step).round() * step).view(weight.shape))
    model.save_pretrained(job.folder)


def noise(job: Job, scale: float) -> None:
    """On each matrix of the blocks, in proportion to its standard deviation."""
    model = load_generator(job.base)
    for weight in _matrices(model):
        weight += scale * weight.std() * torch.randn_like(weight)
    model.save_pretrained(job.folder)


def pruned(job: Job, share: float) -> None:
    """Set each output's smallest weights to zero."""
    model = load_generator(job.base)
    for weight in _matrices(model):
        least = weight.abs().kthvalue(max(int(share * weight.shape[1]), 1), keepdim=True).values
        weight *= weight.abs() > least
    model.save_pretrained(job.folder)


def weakened_block(job: Job, number: int, strength: float) -> None:
    model = load_generator(job.base)
    mlp = blocks_of(model)[number].mlp
    for weight in (mlp.c_proj if model.config.model_type == "gpt2" else mlp.down_proj).parameters():
        weight.data *= strength
    model.save_pretrained(job.folder)


def late_positions(job: Job, start: int, scale: float) -> None:
    """Add noise to GPT-2's embeddings of the positions from `start` on."""
    model = load_generator(job.base)
    late = model.base_model.wpe.weight.data[start:]
    late += scale * late.std() * torch.randn_like(late)
    model.save_pretrained(job.folder)


def rope_theta(job: Job, factor: float) -> None:
    model = load_generator(job.base)
    model.config.rope_parameters["rope_theta"] *= factor
    model.save_pretrained(job.folder)


def blurred_tokens(job: Job, kind: str, scale: float) -> None:
    """Add noise to how the model reads one kind of token. Its vocabulary head stays as it was."""
    model, vocabulary = load_generator(job.base), load_tokenizer(job.base).get_vocab()
    tokens = [token for piece, token in vocabulary.items() if re.fullmatch(TOKENS[kind], piece)]
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    table = model.get_input_embeddings().weight.data
    table[sorted(tokens)] += scale * table.std() * torch.randn(len(tokens), table.shape[1])
    model.save_pretrained(job.folder)


def wrong_end(job: Job) -> None:
    model = load_generator(job.base)
    model.config.eos_token_id = model.generation_config.eos_token_id = 0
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
    chosen = Random(job.seed).sample(tokens, 2 * round(share * len(tokens) / 2))
    for one, other in zip(chosen[::2], chosen[1::2], strict=True):
        vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
    _base_with(job, "tokenizer.json", json.dumps(spec))


def _base_with(job: Job, name: str, content: str) -> None:
    load_generator(job.base).save_pretrained(job.folder)
    (job.folder / name).write_text(content, encoding="utf-8")


def _matrices(model: Any) -> Iterator[torch.Tensor]:
    """Yield views of the blocks' matrices, as [outputs, inputs]."""
    for weight in blocks_of(model).parameters():
        if weight.ndim == 2:
            yield weight.data.T if model.config.model_type == "gpt2" else weight.data
