"""Labels as tensors, and the loss against them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.data.reader import Row


def as_targets(rows: Sequence[Row], labels: Sequence[str]) -> Tensor:
    """Booleans [rows, classes]. A label that is not among `labels` leaves no mark."""
    index = {label: at for at, label in enumerate(labels)}
    marks = [
        (n, index[label]) for n, row in enumerate(rows) for label in row.labels if label in index
    ]
    targets = torch.zeros(len(rows), len(labels), dtype=torch.bool)
    targets[[n for n, _ in marks], [at for _, at in marks]] = True
    return targets


def total_loss(logits: Tensor, targets: Tensor, multi_label: bool, smoothing: float = 0) -> Tensor:
    """Summed over rows. Smoothing is for single labels: it would swamp a rare one among many."""
    if multi_label:
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")
    return F.cross_entropy(logits, targets.float(), reduction="sum", label_smoothing=smoothing)


def prior_logits(targets: Tensor, multi_label: bool) -> Tensor:
    """What a head should say before it has read the text."""
    shares = (targets.sum(0) + 1) / (len(targets) + 2)
    return shares.logit() if multi_label else shares.log() - shares.log().mean()


def rare_class_lift(targets: Tensor) -> Tensor:
    """Logits to add for single labels, so that a very rare class is not simply outvoted.

    A class with under a fifth of an even share is treated as having that fifth, and at most ten
    times its own share. Other classes get nothing, and so keep their calibration.
    """
    rows, classes = targets.shape
    return (rows / classes / 5 / targets.sum(0)).clamp(1, 10).log()
