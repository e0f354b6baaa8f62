"""All that is needed, besides its weights, to rebuild a classifier on its base."""

from dataclasses import dataclass

from pydantic import ConfigDict, Field

from gptclf.choices import MODULES, MethodName, Module
from gptclf.model.encoding import Encoding
from gptclf.schema import Schema


@dataclass(frozen=True)
class Method:
    """What the other stages must know of a method. Its arithmetic is in `gptclf.classifiers`."""

    tunes_body: bool  # whether a text's tokens meet trained weights, so that it can forget
    has_adapters: bool
    lr: float  # the peak learning rate of what it trains
    head_lr: float  # and of `out_head`. `--lr` scales both
    epochs: int = 3
    # With one token for each row, a step mostly reads weights, so a larger batch is nearly free.
    large_batches: bool = False


METHODS: dict[MethodName, Method] = {
    "readout": Method(
        tunes_body=False, has_adapters=True, lr=2e-3, head_lr=2e-3, epochs=2, large_batches=True
    ),
    "linear": Method(tunes_body=False, has_adapters=False, lr=1e-2, head_lr=1e-2),
    "last-block": Method(tunes_body=True, has_adapters=False, lr=1e-3, head_lr=1e-3),
    "lora": Method(tunes_body=True, has_adapters=True, lr=1e-3, head_lr=1e-3),
    "full": Method(tunes_body=True, has_adapters=False, lr=1e-4, head_lr=1e-3),
}


class EarlyExit(Schema):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    depth: int = Field(ge=0)  # the number of blocks before it
    margin: float = Field(alias="lead")  # the log odds at which it gives half of a text's answer
    leaving: float  # the share of the validation rows that ended there


class ClassifierSpec(Schema):
    method: MethodName
    labels: list[str] = Field(min_length=2)  # in class order
    multi_label: bool = False
    # The probability at which each label is chosen. For a single label, only if it may abstain.
    thresholds: list[float] | None = None
    encoding: Encoding
    depth: int = Field(gt=0)  # the number of blocks before `out_head`
    rank: int = 0  # of the adapters
    modules: tuple[Module, ...] = MODULES  # the projections that have an adapter
    readout_from: int = 0  # the token whose embedding the readout token starts as
    tuned_tokens: int = 0  # the embeddings that `full` tuned, which are those of the training texts
    # The depths of the features that `pool_head` reads. With none, there is no such head.
    mean_at: tuple[int, ...] = ()
    last_at: tuple[int, ...] = ()
    exits: tuple[EarlyExit, ...] = ()  # by depth


class Probe(Schema):
    """A made-up text, and what the classifier made of it when it was trained."""

    text: str
    logits: list[float]  # after every block
    exits: list[list[float]] = Field(default_factory=list)  # each early exit's outputs
