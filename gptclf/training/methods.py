"""Each method's defaults. They were chosen on validation rows: see docs/training.md."""

import math

from gptclf.choices import MODULES, USUAL_MIX, Method
from gptclf.config import RunConfig
from gptclf.data.dataset import Dataset
from gptclf.errors import InputError
from gptclf.model.checkpoint import Base
from gptclf.model.encoding import Encoding
from gptclf.model.gpt import Shape
from gptclf.model.spec import Spec
from gptclf.model.tokenizer import Tokenizer
from gptclf.training.records import Settings

MAX_TOKENS = 256
RANK = 16
BATCH_SIZE = 32
# The peak learning rates of what the method tunes, and of `out_head`. `--lr` scales both.
RATES: dict[Method, tuple[float, float]] = {
    "readout": (2e-3, 2e-3),
    "linear": (1e-2, 1e-2),
    "last-block": (1e-3, 1e-3),
    "lora": (1e-3, 1e-3),
    "full": (1e-4, 1e-3),
}

# Few rows get more epochs, to reach a useful number of steps. Very many get one.
FEWEST_STEPS, MOST_EPOCHS, ROWS_FOR_ONE_EPOCH = 150, 10, 48_000
# A step of readout has one token for each row, so reading the weights is much of its cost.
ROWS_FOR_LARGE_BATCHES, LARGE_BATCH_SIZE, LARGE_BATCH_RATE = 4800, 64, 3e-3


def make_encoding(config: RunConfig, shape: Shape, tokenizer: Tokenizer) -> Encoding:
    room = shape.context - 2  # the start token, and readout's own
    if (config.max_tokens or 0) > room:
        raise InputError(f"max_tokens is {config.max_tokens}, and the base has room for {room}")
    most = config.max_tokens or min(MAX_TOKENS, room)
    return Encoding(start_token=tokenizer.start, max_tokens=most, keep_empty_fields=True)


def make_spec(config: RunConfig, base: Base, dataset: Dataset) -> Spec:
    shape = base.model.shape
    if config.target_precision and (dataset.multi_label or not dataset.sides["validation"]):
        raise InputError("--target-precision needs validation rows, and one label for each row")
    # The best depth depends on the task: words decide some, and meaning decides others.
    # The last block is left out, because readout needs only its keys and values.
    mean_at = sorted({0, shape.layers // 6, shape.layers // 2, shape.layers - 1})
    last_at = shape.layers if config.method == "linear" else shape.layers * 2 // 3
    pools = config.method in ("readout", "linear")
    return Spec(
        method=config.method,
        labels=dataset.labels,
        multi_label=dataset.multi_label,
        encoding=make_encoding(config, shape, base.tokenizer),
        depth=shape.layers,
        rank=(config.rank or RANK) if config.method in ("readout", "lora") else 0,
        modules=tuple(name for name in MODULES if name in (config.modules or MODULES)),
        readout_from=base.tokenizer.encode("\n")[0],
        mean_at=tuple(mean_at) if pools else (),
        last_at=(last_at,) if pools else (),
    )


def make_settings(config: RunConfig, rows: int) -> Settings:
    batch_size, (lr, head_lr) = BATCH_SIZE, RATES[config.method]
    if config.method == "readout" and rows >= ROWS_FOR_LARGE_BATCHES:
        batch_size, lr, head_lr = LARGE_BATCH_SIZE, LARGE_BATCH_RATE, LARGE_BATCH_RATE
    batch_size = config.batch_size or batch_size
    steps = math.ceil(rows / batch_size)
    usual = 1 if rows >= ROWS_FOR_ONE_EPOCH else 2 if config.method == "readout" else 3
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
    )
