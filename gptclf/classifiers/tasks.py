"""A task says how labels, logits and probabilities relate: one label for each text, or several."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.errors import InputError
from gptclf.records.classifier import ClassifierSpec

_LEAST_KEPT = 0.1  # of the confidence of an answer that is fully damped
_TINY = 1e-30


@dataclass(frozen=True)
class Task(ABC):
    """Targets are booleans [rows, classes], and logits and probabilities have the same shape."""

    labels: Sequence[str]  # in class order
    thresholds: Sequence[float] | None = None

    exclusive: ClassVar[bool]  # whether a text has exactly one label
    problem_type: ClassVar[str]  # transformers' name for it

    def targets(self, labels_of_rows: Sequence[Collection[str]]) -> Tensor:
        """A label that the task does not have leaves no mark."""
        index = {label: at for at, label in enumerate(self.labels)}
        marks = [(n, index[x]) for n, own in enumerate(labels_of_rows) for x in own if x in index]
        targets = torch.zeros(len(labels_of_rows), len(self.labels), dtype=torch.bool)
        targets[[row for row, _ in marks], [column for _, column in marks]] = True
        return targets

    @abstractmethod
    def activate(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def as_logits(self, probs: Tensor) -> Tensor:
        """Return finite logits that `activate` turns into these probabilities."""

    @abstractmethod
    def damp(self, logits: Tensor, share: float) -> Tensor:
        """Take up to nine tenths of the confidence out of one text's logits, as `share` nears 1."""

    @abstractmethod
    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        """Return each row's log odds of this label. Unlike a probability, they do not saturate."""

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        """Return the sum over the rows."""

    @abstractmethod
    def prior(self, targets: Tensor) -> Tensor:
        """Return the logits that a head should give before it has read the text."""

    @abstractmethod
    def rare_class_offsets(self, targets: Tensor) -> Tensor:
        """Return logits to add, so that a very rare class is not simply outvoted."""

    @abstractmethod
    def is_known(self, targets: Tensor) -> Tensor:
        """Return whether each row can be got right. A row of an unknown class cannot."""

    @abstractmethod
    def is_right(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return whether each row is right, before any thresholds have been fitted."""

    @abstractmethod
    def fit_thresholds(
        self, probs: Tensor, targets: Tensor, precision: float | None
    ) -> list[float] | None: ...

    @abstractmethod
    def choose(self, probs: Sequence[float]) -> list[str]:
        """Return the labels that a text gets, the likeliest first. Abstaining gives none."""

    @abstractmethod
    def answer(self, probs: Sequence[float]) -> tuple[str | list[str] | None, float | None]:
        """Return the label and the confidence, as `predict` writes them."""

    @abstractmethod
    def scored_labels(self, probs: Tensor) -> list[tuple[str, ...]]:
        """Return each row's labels. A classifier that may abstain is held to its likeliest."""

    @abstractmethod
    def confidence(self, probs: Tensor, targets: Tensor) -> Tensor:
        """Return the confidence by which each row is ranked among the mistakes."""

    @abstractmethod
    def outcomes(self, probs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities whose calibration is judged, and whether each came true."""

    @abstractmethod
    def guessing_f1(self, share: float) -> float:
        """Return the best F1 without reading the text, for a label on this share of the rows."""


class SingleLabel(Task):
    exclusive = True
    problem_type = "single_label_classification"

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def as_logits(self, probs: Tensor) -> Tensor:
        return probs.clamp(min=_TINY).log()

    def damp(self, logits: Tensor, share: float) -> Tensor:
        """The classes keep their order. A classifier that may abstain falls below its threshold."""
        even, least = 1 / len(self.labels), _LEAST_KEPT
        if self.thresholds:
            least = min(least, max(min(self.thresholds) - even, 1e-4) / 2)
        kept = 1 - share * (1 - least)
        return (logits.softmax(0) * kept + even * (1 - kept)).log() + logits.logsumexp(0)

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        others = logits.index_fill(1, torch.tensor(label), -torch.inf)
        return logits[:, label] - others.logsumexp(1)

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        return F.cross_entropy(logits, targets.float(), reduction="sum", label_smoothing=smoothing)

    def prior(self, targets: Tensor) -> Tensor:
        logs = _shares(targets).log()
        return logs - logs.mean()

    def rare_class_offsets(self, targets: Tensor) -> Tensor:
        """A class counts as having a fifth of an even share, but at most ten times its own."""
        rows, classes = targets.shape
        return (rows / classes / 5 / targets.sum(0)).clamp(1, 10).log()

    def is_known(self, targets: Tensor) -> Tensor:
        return targets.any(1)

    def is_right(self, logits: Tensor, targets: Tensor) -> Tensor:
        return targets.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def fit_thresholds(
        self, probs: Tensor, targets: Tensor, precision: float | None
    ) -> list[float] | None:
        """Find the lowest confidence at which the answers given reach the precision.

        One more answer is taken to be wrong, since the best cut on these rows flatters itself.
        """
        if not precision:
            return None
        confidence, order = probs.amax(1).sort(descending=True)
        right = self.is_right(probs, targets)[order].cumsum(0)
        reached = right.double() / torch.arange(2, len(probs) + 2)
        reached[:-1][confidence[:-1] == confidence[1:]] = 0  # no threshold parts equal confidences
        enough = (reached >= precision).nonzero()
        if not len(enough):
            raise InputError(
                f"no threshold gives a precision of {precision:g}: on {len(probs):,} validation "
                f"rows the most that can be shown is {int(reached.max() * 1000) / 1000:g}. Lower "
                "--target-precision, and the run will go on from its checkpoint"
            )
        lowest = int(enough[-1])
        return [float(confidence[lowest : lowest + 2].mean())] * len(self.labels)

    def choose(self, probs: Sequence[float]) -> list[str]:
        best = max(range(len(probs)), key=probs.__getitem__)
        abstains = self.thresholds is not None and probs[best] < self.thresholds[best]
        return [] if abstains else [self.labels[best]]

    def answer(self, probs: Sequence[float]) -> tuple[str | None, float]:
        """The confidence is that of the likeliest label, even on abstaining."""
        return next(iter(self.choose(probs)), None), round(max(probs), 4)

    def scored_labels(self, probs: Tensor) -> list[tuple[str, ...]]:
        return [(self.labels[at],) for at in probs.argmax(1).tolist()]

    def confidence(self, probs: Tensor, targets: Tensor) -> Tensor:
        return probs.amax(1)

    def outcomes(self, probs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return probs.amax(1), self.is_right(probs, targets)

    def guessing_f1(self, share: float) -> float:
        return share  # by drawing each label at its own frequency


class MultiLabel(Task):
    exclusive = False
    problem_type = "multi_label_classification"

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def as_logits(self, probs: Tensor) -> Tensor:
        return probs.clamp(min=_TINY, max=1 - 1e-7).logit()

    def damp(self, logits: Tensor, share: float) -> Tensor:
        """A chosen label stays chosen, but sinks towards its threshold."""
        thresholds = torch.tensor(self.thresholds or 0.5)
        sunk = logits.sigmoid().lerp(thresholds, share * (1 - _LEAST_KEPT))
        return logits.minimum(sunk.logit())

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        return logits[:, label]

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        """There is no smoothing, which would swamp a rare label among many."""
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")

    def prior(self, targets: Tensor) -> Tensor:
        return _shares(targets).logit()

    def rare_class_offsets(self, targets: Tensor) -> Tensor:
        return torch.zeros((), device=targets.device)  # each label has its own threshold instead

    def is_known(self, targets: Tensor) -> Tensor:
        return targets.new_ones(len(targets))

    def is_right(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ((logits > 0) == targets).all(1)

    def fit_thresholds(
        self, probs: Tensor, targets: Tensor, precision: float | None
    ) -> list[float]:
        """Find the threshold with the best F1 for each label.

        A rare label has too few rows to go by alone. So each row counts half as its truth and half
        as its calibrated probability, which is what its truth is on average.
        """
        if not len(probs):
            return [0.5] * probs.shape[1]
        ranked, order = probs.sort(0, descending=True)
        hits = ((targets.gather(0, order) + ranked) / 2).cumsum(0)
        f1 = 2 * hits / (torch.arange(1, len(probs) + 1)[:, None] + hits[-1])
        following = torch.cat([ranked[1:], torch.zeros_like(ranked[:1])])
        return ((ranked + following) / 2).gather(0, f1.argmax(0, keepdim=True))[0].tolist()

    def choose(self, probs: Sequence[float]) -> list[str]:
        ranked = sorted(range(len(probs)), key=probs.__getitem__, reverse=True)
        thresholds = self.thresholds or [0.0] * len(probs)
        return [self.labels[at] for at in ranked if probs[at] >= thresholds[at]]

    def answer(self, probs: Sequence[float]) -> tuple[list[str], float | None]:
        """The confidence is that of the least likely label that was chosen."""
        chosen = self.choose(probs)
        return chosen, round(probs[self.labels.index(chosen[-1])], 4) if chosen else None

    def scored_labels(self, probs: Tensor) -> list[tuple[str, ...]]:
        return [tuple(self.choose(row)) for row in probs.tolist()]

    def confidence(self, probs: Tensor, targets: Tensor) -> Tensor:
        return (probs - targets.float()).abs().amax(1)  # where it is furthest from the truth

    def outcomes(self, probs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return probs.flatten(), targets.flatten()

    def guessing_f1(self, share: float) -> float:
        return 2 * share / (1 + share)  # by always choosing the label


def task_of(spec: ClassifierSpec) -> Task:
    return (MultiLabel if spec.multi_label else SingleLabel)(spec.labels, spec.thresholds)


def _shares(targets: Tensor) -> Tensor:
    return (targets.sum(0) + 1) / (len(targets) + 2)
