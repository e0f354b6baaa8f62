"""Which precisions a classifier may be served in. That never decides whether it passes."""

import statistics
from collections.abc import Callable, Sequence

from gptclf.choices import Precision
from gptclf.gate.report import Trial
from gptclf.records.training import Prediction

FEWEST_ROWS = 100
MOST_LOSS = 0.005  # of accuracy
MOST_CHANGED = 0.02  # of the answers, right or wrong
MOST_SHIFT = 0.01  # of the confidence, on average, so that thresholds and calibration still hold


def try_precision(
    precision: Precision,
    before: Sequence[Prediction],
    classify: Callable[[], Sequence[Prediction]],
    holds: Callable[[], bool],
) -> Trial:
    """`before` is what training made of some validation rows, and `classify` answers them anew.

    `holds` checks whatever else the classifier is bound to.
    """
    if len(before) < FEWEST_ROWS:
        return Trial(precision=precision, approved=False, rows=len(before))
    pairs = list(zip(before, classify(), strict=True))
    loss = statistics.fmean(old.right - new.right for old, new in pairs)
    changed = statistics.fmean(set(old.chosen) != set(new.chosen) for old, new in pairs)
    shift = statistics.fmean(abs(old.confidence - new.confidence) for old, new in pairs)
    return Trial(
        precision=precision,
        approved=loss <= MOST_LOSS and changed <= MOST_CHANGED and shift <= MOST_SHIFT and holds(),
        rows=len(pairs),
        loss=loss,
        changed=changed,
        shift=shift,
    )
