"""Each method's defaults. They were chosen on validation rows: see docs/training.md."""

import math

from gptclf.config import Method, RunConfig
from gptclf.errors import InputError
from gptclf.model.checkpoint import Base
from gptclf.model.encoding import Encoding
from gptclf.model.spec import Spec
from gptclf.training.records import Settings

MAX_TOKENS = 256
RANK = 16
BATCH_SIZE = 32
LEARNING_RATE: dict[Method, float] = {"readout": 2e-3, "linear": 1e-2, "last-block": 1e-3}

# Small data sets get more epochs, to reach a useful number of steps.
FEWEST_EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 10, 150


def make_spec(config: RunConfig, base: Base, labels: list[str]) -> Spec:
    shape = base.model.shape
    room = shape.context - 2  # the start token, and readout's own
    if (config.max_tokens or 0) > room:
        raise InputError(f"max_tokens is {config.max_tokens}, and the base has room for {room}")
    # The best depth depends on the task: words decide some, and meaning decides others.
    # The last block is left out, because readout needs only its keys and values.
    mean_at = sorted({0, shape.layers // 6, shape.layers // 2, shape.layers - 1})
    last_at = shape.layers if config.method == "linear" else shape.layers * 2 // 3
    pools = config.method != "last-block"
    return Spec(
        method=config.method,
        labels=labels,
        encoding=Encoding(
            start_token=base.tokenizer.end_of_text,
            max_tokens=config.max_tokens or min(MAX_TOKENS, room),
        ),
        depth=shape.layers,
        rank=RANK if config.method == "readout" else 0,
        readout_from=base.tokenizer.encode("\n")[0],
        mean_at=tuple(mean_at) if pools else (),
        last_at=(last_at,) if pools else (),
    )


def make_settings(config: RunConfig, rows: int) -> Settings:
    batch_size = config.batch_size or BATCH_SIZE
    enough = math.ceil(FEWEST_STEPS / math.ceil(rows / batch_size))
    return Settings(
        lr=config.lr or LEARNING_RATE[config.method],
        epochs=config.epochs or min(max(enough, FEWEST_EPOCHS), MOST_EPOCHS),
        batch_size=batch_size,
        seed=config.seed,
    )
