"""How well a classifier's probabilities match true labels, and how sure one can be of that."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gptclf.data.dataset import labels_in
from gptclf.data.reader import Row
from gptclf.model.spec import Spec
from gptclf.training.records import Abstention, Bin, ClassScores, Interval, Scores
from gptclf.training.targets import as_targets

_Z = 1.96
_RESAMPLES = 1000
_BINS = 15


def guesses(spec: Spec, probs: Tensor) -> list[tuple[str, ...]]:
    """The labels that are scored. A classifier that may abstain is held to its likeliest."""
    if spec.multi_label:
        return [tuple(spec.choose(row)) for row in probs.tolist()]
    return [(spec.labels[at],) for at in probs.argmax(1).tolist()]


def score(spec: Spec, rows: Sequence[Row], probs: Tensor) -> Scores | None:
    """`probs` is [rows, classes], on the CPU. A label that the classifier lacks is missed."""
    if not rows:
        return None
    labels = spec.labels + sorted(labels_in(rows).difference(spec.labels))
    true = as_targets(rows, labels)
    chosen = as_targets([Row("", own) for own in guesses(spec, probs)], labels)
    right = (true == chosen).all(1)

    present = (true | chosen).any(0)
    labels = [label for label, found in zip(labels, present.tolist(), strict=True) if found]
    hits, truths, picks = ((x[:, present]).float() for x in (true & chosen, true, chosen))
    f1 = 2 * hits.sum(0) / (truths + picks).sum(0)
    resampled = _resampled_f1(hits, truths + picks)
    classes = {}
    for at, label in enumerate(labels):
        hit, truth, picked = (int(x[:, at].sum()) for x in (hits, truths, picks))
        classes[label] = ClassScores(
            rows=truth,
            precision=hit / max(picked, 1),
            recall=hit / max(truth, 1),
            f1=f1[at].item(),
            precision_interval=wilson(hit, picked),
            recall_interval=wilson(hit, truth),
            f1_interval=_middle(resampled[:, at]),
        )

    abstention = None
    if spec.multi_label:
        bins = calibration(probs.flatten(), true[:, : len(spec.labels)].flatten())
    else:
        bins = calibration(probs.amax(1), right)
        if spec.thresholds:
            answered = right[torch.tensor([bool(spec.choose(row)) for row in probs.tolist()])]
            abstention = Abstention(
                coverage=len(answered) / len(rows),
                precision=int(answered.sum()) / max(len(answered), 1),
                precision_interval=wilson(int(answered.sum()), len(answered)),
            )
    return Scores(
        rows=len(rows),
        accuracy=int(right.sum()) / len(rows),
        accuracy_interval=wilson(int(right.sum()), len(rows)),
        macro_f1=f1.mean().nan_to_num().item(),
        macro_f1_interval=_middle(resampled.nanmean(1)),
        calibration_error=calibration_error(bins),
        calibration=bins,
        abstention=abstention,
        classes=classes,
    )


def wilson(successes: int, trials: int) -> Interval:
    """Wilson's interval for a proportion, which holds up with few rows and near 0 or 1."""
    failures = trials - successes
    centre = successes + _Z**2 / 2
    radius = _Z * math.sqrt(successes * failures / max(trials, 1) + _Z**2 / 4)
    return max((centre - radius) / (trials + _Z**2), 0), min(
        (centre + radius) / (trials + _Z**2), 1
    )


def calibration(confidence: Tensor, right: Tensor) -> list[Bin]:
    """Bins of equal width, without the empty ones."""
    at = (confidence * _BINS).long().clamp(0, _BINS - 1)
    sums = (torch.bincount(at, x).tolist() for x in (None, confidence.double(), right.double()))
    return [
        Bin(rows=rows, confidence=sure / rows, accuracy=hits / rows)
        for rows, sure, hits in zip(*sums, strict=True)
        if rows
    ]


def calibration_error(bins: Sequence[Bin]) -> float:
    """The gap between confidence and accuracy, weighted by each bin's rows."""
    gaps = sum(abs(one.confidence - one.accuracy) * one.rows for one in bins)
    return gaps / sum(one.rows for one in bins)


def _resampled_f1(hits: Tensor, mentions: Tensor) -> Tensor:
    """[resamples, classes], by the Poisson bootstrap. NaN where a resample lacks the class."""
    random = torch.Generator().manual_seed(0)
    sums = torch.zeros(2, _RESAMPLES, hits.shape[1])
    for part in torch.stack([hits, mentions]).split(4096, 1):
        sums += torch.poisson(torch.ones(_RESAMPLES, part.shape[1]), random) @ part
    return 2 * sums[0] / sums[1]


def _middle(samples: Tensor) -> Interval:
    low, high = samples.nanquantile(torch.tensor([0.025, 0.975])).nan_to_num().tolist()
    return low, high
