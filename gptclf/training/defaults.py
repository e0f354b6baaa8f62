"""A run's spec and settings. Validation rows chose the defaults: see docs/training.md."""

import math

from gptclf.choices import MODULES, USUAL_MIX
from gptclf.classifiers import CLASSIFIERS
from gptclf.data.dataset import Dataset
from gptclf.errors import InputError
from gptclf.model.checkpoint import Base
from gptclf.model.config import ModelConfig
from gptclf.model.tokenizer import Tokenizer
from gptclf.records.classifier import METHODS, ClassifierSpec, Tokenization
from gptclf.records.config import RunConfig
from gptclf.records.training import Settings

MAX_TOKENS = 256
RANK = 16
BATCH_SIZE = 32

# Few rows get more epochs, to reach a useful number of steps. Very many get one.
FEWEST_STEPS, MOST_EPOCHS, ROWS_FOR_ONE_EPOCH = 150, 10, 48_000
ROWS_FOR_LARGE_BATCHES, LARGE_BATCH_SIZE, LARGE_BATCH_RATE = 4800, 64, 3e-3


def make_encoding(config: RunConfig, model: ModelConfig, tokenizer: Tokenizer) -> Tokenization:
    room = model.context - 2  # the start token, and readout's own
    if (config.max_tokens or 0) > room:
        raise InputError(f"max_tokens is {config.max_tokens}, and the base has room for {room}")
    most = config.max_tokens or min(MAX_TOKENS, room)
    return Tokenization(start_token=tokenizer.start, max_tokens=most, keep_empty_fields=True)


def make_spec(config: RunConfig, base: Base, dataset: Dataset) -> ClassifierSpec:
    model = base.model.config
    if config.target_precision and (dataset.multi_label or not dataset.sides["validation"]):
        raise InputError("--target-precision needs validation rows, and one label for each row")
    mean_at, last_at = CLASSIFIERS[config.method].depths_to_pool(model.layers)
    return ClassifierSpec(
        method=config.method,
        labels=dataset.labels,
        multi_label=dataset.multi_label,
        encoding=make_encoding(config, model, base.tokenizer),
        depth=model.layers,
        rank=(config.rank or RANK) if METHODS[config.method].has_adapters else 0,
        modules=tuple(name for name in MODULES if name in (config.modules or MODULES)),
        readout_from=base.tokenizer.encode("\n")[0],
        mean_at=mean_at,
        last_at=last_at,
    )


def make_settings(config: RunConfig, rows: int) -> Settings:
    method = METHODS[config.method]
    batch_size, lr, head_lr = BATCH_SIZE, method.lr, method.head_lr
    if method.large_batches and rows >= ROWS_FOR_LARGE_BATCHES:
        batch_size, lr, head_lr = LARGE_BATCH_SIZE, LARGE_BATCH_RATE, LARGE_BATCH_RATE
    batch_size = config.batch_size or batch_size
    steps = math.ceil(rows / batch_size)
    usual = 1 if rows >= ROWS_FOR_ONE_EPOCH else method.epochs
    return Settings(
        lr=config.lr or lr,
        head_lr=head_lr * (config.lr or lr) / lr,
        epochs=config.epochs or max(usual, min(math.ceil(FEWEST_STEPS / steps), MOST_EPOCHS)),
        batch_size=batch_size,
        seed=config.seed,
        target_precision=config.target_precision,
        mix=config.mix or (USUAL_MIX if config.mix_data else 0),
        on_forgetting=config.on_forgetting,
        early_exit=config.early_exit,
        max_exit_cost=config.max_exit_cost,
    )
