"""The memory that a run needs, worked out from the base's config before anything is loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from gptclf.backends import DTYPES, backend_for, gigabytes, require_memory
from gptclf.backends.base import ACTIVATION_BUDGET
from gptclf.choices import MethodName
from gptclf.data.dataset import Dataset
from gptclf.inference.engine import may_copy
from gptclf.model.checkpoint import Base, read_config, saved_itemsize
from gptclf.model.config import ModelConfig
from gptclf.progress import Reporter
from gptclf.records.classifier import METHODS
from gptclf.records.config import RunConfig
from gptclf.training.finetune import MAX_POOLED, MAX_TOKENS, RANK, make_settings, method_of
from gptclf.training.loop import step_bytes

# A weight, its gradient, Adam's two moments, the best epoch's copy, and one in a quicker form.
_BYTES_PER_TRAINED_WEIGHT = 24
_CHARACTERS_PER_TOKEN = 4
_POOLED_FEATURES = 5  # each as wide as the base
_SUITE_TOKENS = 3000  # that the gate has in its KV pool at once


class Need(NamedTuple):
    weights: int  # the base's, in bytes
    rest: int


def memory_needed(
    model: ModelConfig, itemsize: int, config: RunConfig, dataset: Dataset, device: torch.device
) -> Need:
    """`itemsize` is that of the saved weights. A GPU with more to spare caches more."""
    backend, name = backend_for(device), method_of(config, dataset)
    dtype, method = DTYPES[backend.training_precision], METHODS[name]
    texts = [row.text for row in dataset.splits["train"] + dataset.splits["validation"]]
    texts += dataset.unlabelled
    limit = config.max_tokens or MAX_TOKENS
    lengths = [min(len(text) // _CHARACTERS_PER_TOKEN, limit) + 2 for text in texts]

    # A small base is also held as it is quickest to multiply, forwards and backwards.
    copies = (
        2 * model.size * dtype.itemsize if may_copy(model) and dtype.itemsize <= itemsize else 0
    )
    trained = trained_weights(model, name, config.rank or RANK)
    mix = model.vocab_size * model.width * 8 if config.mix or config.mix_data else 0
    pooled = (
        0 if method.tunes_body else min(len(texts), MAX_POOLED) * _POOLED_FEATURES * model.width
    )

    kept = model.kv_size * dtype.itemsize // 2 if name == "readout" else model.width * 4
    cache = sum(lengths) * kept if sum(lengths) * kept <= ACTIVATION_BUDGET else 0  # or on disk
    batch_size = make_settings(config, len(dataset.splits["train"])).batch_size
    step = _step(lengths, batch_size, step_bytes(model, name, dtype))
    frozen_pass = min(sum(lengths), backend.tokens_per_batch) * (3 * kept + 16 * model.mlp_width)
    training = cache + max(step, frozen_pass) + 6 * pooled + mix
    # Three copies of seven features, and matrices that compare each text with every other.
    few_shot = len(texts) * (84 * model.width + 36 * len(texts)) if dataset.few_shot else 0
    gate = _SUITE_TOKENS * model.kv_size * 4
    rest = copies + trained * _BYTES_PER_TRAINED_WEIGHT + max(training, gate, few_shot)
    return Need(model.size * itemsize, rest)


def require_room(
    base: Base | Path, config: RunConfig, dataset: Dataset, device: torch.device, reporter: Reporter
) -> None:
    """Say what the run needs, or refuse it. The base is loaded, or is a folder with its config."""
    if isinstance(base, Path):
        need = memory_needed(read_config(base), saved_itemsize(base), config, dataset, device)
    else:
        need = memory_needed(base.model.config, base.model.itemsize, config, dataset, device)
    held = 0 if isinstance(base, Path) else need.weights
    advice = f"The base's weights are {gigabytes(need.weights)} of that"
    if need.rest > need.weights:
        advice += ". --method readout and a lower --max-tokens need less"
    require_memory("this run", sum(need), device, advice, held)
    reporter.say(
        f"This run needs about {gigabytes(sum(need))} of memory, of which the base's weights are "
        f"{gigabytes(need.weights)}"
    )


def trained_weights(model: ModelConfig, method: MethodName, rank: int) -> int:
    if METHODS[method].has_adapters:
        attention = (2 * model.heads + 2 * model.kv_heads) * model.head_size
        mlp = (3 if model.gated_mlp else 2) * model.mlp_width
        layers = model.layers - (model.layers // 2 if method == "readout" else 0)
        return layers * rank * (4 * model.width + attention + mlp)
    return {"last-block": 1, "full": model.layers}.get(method, 0) * model.block_size


def _step(lengths: Sequence[int], batch_size: int, per_token: int) -> int:
    """A step that would take more than the budget is split, down to one text at a time."""
    longest = max(lengths, default=0) * per_token
    return max(min(batch_size * longest, ACTIVATION_BUDGET), longest)
