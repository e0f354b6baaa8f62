"""What one version made of one text. The protocols, the metrics and the review log read it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gptclf.inference.engine import Output
from gptclf.records.classifier import Tokenized
from gptclf.serving.catalog import Served

NO_TOKENS = Tokenized([], truncated=False)  # of a blank text
_BLANK = Output(torch.empty(0), None)


@dataclass(frozen=True, slots=True)
class Answer:
    """A blank text gets no answer: its logits, probabilities and labels are empty."""

    served: Served
    logits: Tensor
    probs: list[float]
    chosen: list[str]
    novelty: float | None
    truncated: bool
    tokens: int

    @classmethod
    def of(cls, served: Served, output: Output | None, text: Tokenized = NO_TOKENS) -> Self:
        """A blank text has no output."""
        task, (logits, novelty, _) = served.classifier.task, output or _BLANK
        # One row is too little for torch to start threads: see `in_temporary_thread`.
        probs = task.activate(logits).tolist()
        chosen = task.choose(probs) if probs else []
        return cls(served, logits, probs, chosen, novelty, text.truncated, len(text.tokens))

    @property
    def classes(self) -> list[str]:
        """The labels, in the order of `probs`."""
        return self.served.classifier.spec.labels

    @property
    def likeliest(self) -> str | None:
        return self.classes[self.probs.index(max(self.probs))] if self.probs else None

    @property
    def abstained(self) -> bool:
        return bool(self.probs) and not self.chosen and self.served.classifier.task.exclusive
