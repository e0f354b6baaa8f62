"""All that is needed, besides its weights, to rebuild a classifier on its base."""

from collections.abc import Sequence

from pydantic import Field

from gptclf.choices import MODULES, Method, Module
from gptclf.model.encoding import Encoding
from gptclf.schema import Schema


class EarlyExit(Schema):
    depth: int = Field(ge=0)  # blocks passed
    lead: float  # the log odds at which it gives half of a text's answer
    leaving: float  # the share of the validation rows that ended there


class Spec(Schema):
    method: Method
    labels: list[str] = Field(min_length=2)  # in class order
    multi_label: bool = False
    # The probability at which each label is chosen. For a single label, only if it may abstain.
    thresholds: list[float] | None = None
    encoding: Encoding
    depth: int = Field(gt=0)  # blocks that the state under `out_head` has passed
    rank: int = 0  # of the adapters
    modules: tuple[Module, ...] = MODULES  # the projections that have one
    readout_from: int = 0  # the token whose embedding readout's own token starts as
    tuned_tokens: int = 0  # embeddings that `full` tuned: those of the training texts
    # Depths of the frozen features under `pool_head`. With none, there is no such head.
    mean_at: tuple[int, ...] = ()
    last_at: tuple[int, ...] = ()
    exits: tuple[EarlyExit, ...] = ()  # by depth

    def choose(self, probs: Sequence[float]) -> list[str]:
        """The labels that a text gets, likeliest first. A classifier that abstains gives none."""
        ranked = sorted(range(len(probs)), key=probs.__getitem__, reverse=True)
        return [
            self.labels[at]
            for at in (ranked if self.multi_label else ranked[:1])
            if self.thresholds is None or probs[at] >= self.thresholds[at]
        ]


class Probe(Schema):
    """A made-up text, and the logits that it got when the classifier was trained."""

    text: str
    logits: list[float]
