"""Whether a version may be served in another precision. This never refuses the version itself.

Agreement needs no label, so any text can be evidence.
"""

from itertools import chain

import torch
from torch import Tensor

from gptclf.choices import Precision
from gptclf.classifiers.tasks import Task
from gptclf.data.dataset import Dataset
from gptclf.records.data import row_hash
from gptclf.records.gate import PrecisionCheck

# The texts of a trial: enough to tell, and few enough for seconds.
MIN_TEXTS, MAX_TEXTS, MAX_CHARACTERS = 100, 1000, 60_000
MAX_LOSS = 0.002  # of accuracy
MAX_CHANGED = 0.02  # of the answers
MAX_SHIFT = 0.01  # of a probability, on average, so that thresholds and calibration still hold


def trial_texts(dataset: Dataset) -> list[str]:
    """Those that the classifier has learned come last, because it is surer of them than of most."""
    test, validation, train = (
        [row.text for row in dataset.splits[split]] for split in ("test", "validation", "train")
    )
    sources = (
        sorted(texts, key=row_hash) for texts in (test, dataset.unlabelled, validation, train)
    )
    chosen: dict[str, None] = {}
    room = MAX_CHARACTERS
    for text in chain.from_iterable(sources):
        if len(chosen) >= (MAX_TEXTS if room > 0 else MIN_TEXTS):
            break
        room -= len(text)
        chosen[text] = None
    return list(chosen)


def check_precision(
    precision: Precision, task: Task, before: Tensor, after: Tensor, holds: bool
) -> PrecisionCheck:
    """Compare the probabilities [texts, classes] in this precision with those in training's.

    `holds` says whether the pinned examples and the probes are still right in this precision.
    """
    old, new = (task.targets(task.scored_labels(probs)) for probs in (before, after))
    loss = float((_chance(task, before, old) - _chance(task, before, new)).mean())
    changed = int((old != new).any(1).sum()) / len(old)
    shift = float((after - before).abs().amax(1).mean())
    ok = holds and loss <= MAX_LOSS and changed <= MAX_CHANGED and shift <= MAX_SHIFT
    return PrecisionCheck(
        precision=precision, approved=ok, rows=len(old), loss=loss, changed=changed, shift=shift
    )


def _chance(task: Task, probs: Tensor, answers: Tensor) -> Tensor:
    """Return how likely each answer is to be right. So a near-tie that tips over costs little."""
    if task.exclusive:
        return (probs * answers).sum(1)
    return torch.where(answers, probs, 1 - probs).prod(1)
