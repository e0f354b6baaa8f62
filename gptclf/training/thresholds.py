"""The probabilities at which labels are chosen, tuned on validation rows."""

import torch
from torch import Tensor

from gptclf.errors import InputError


def label_thresholds(probs: Tensor, targets: Tensor) -> list[float]:
    """For each of several labels, the threshold with the best F1.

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


def abstain_threshold(probs: Tensor, targets: Tensor, precision: float) -> float:
    """The lowest confidence at which the answers given reach the precision.

    One more answer is taken to be wrong, since the best cut on these rows flatters itself.
    """
    confidence, guesses = probs.max(1)
    confidence, order = confidence.sort(descending=True)
    right = targets.gather(1, guesses[:, None])[order, 0].cumsum(0)
    reached = right.double() / torch.arange(2, len(probs) + 2)
    reached[:-1][confidence[:-1] == confidence[1:]] = 0  # no threshold parts equal confidences
    enough = (reached >= precision).nonzero()
    if not len(enough):
        raise InputError(
            f"no threshold gives a precision of {precision:g}: on {len(probs):,} validation rows "
            f"the most that can be shown is {int(reached.max() * 1000) / 1000:g}. Lower "
            "--target-precision, and the run will go on from its checkpoint"
        )
    last = int(enough[-1])
    return float(confidence[last : last + 2].mean())
