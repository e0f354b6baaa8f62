"""How well a classifier's probabilities match true labels, and how sure one can be of that."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from gptclf.classifiers.tasks import Task
from gptclf.data.dataset import Dataset, labels_in
from gptclf.records.data import SPLITS, Row, Split, row_hash
from gptclf.records.training import (
    Abstention,
    Bin,
    ClassScores,
    Evaluation,
    Interval,
    Prediction,
    Scores,
)

_Z = 1.96
_RESAMPLES = 1000
_BINS = 15


def evaluate(
    task: Task, dataset: Dataset, validation: Tensor, test: Tensor
) -> tuple[Evaluation, list[Prediction]]:
    """Score the held-out probabilities. The predictions leave out rows that were trained on."""
    splits = {split: dataset.scored(split) for split in SPLITS[1:]}
    trained = {row_hash(row.text) for row in dataset.splits["train"]}
    answers = predictions(task, splits["validation"], validation, "validation")
    answers += predictions(task, splits["test"], test, "test")
    unseen: list[bool] = []
    for split in splits:  # a cross-validated row's answer is from a fit that never saw it
        unseen += [row_hash(row.text) not in trained for row in dataset.splits[split]]
        unseen += [True] * len(dataset.cross_validated.get(split, []))
    new = unseen[len(validation) :]
    scores = score(task, splits["test"], test)
    held_out = [*compress(splits["validation"] + splits["test"], unseen)]
    evaluation = Evaluation(
        validation=score(task, splits["validation"], validation),
        test=scores,
        test_unseen=scores
        if all(new)
        else score(task, [*compress(splits["test"], new)], test[new]),
        held_out=score(task, held_out, torch.cat([validation, test])[unseen]),
        unevaluated=sorted(set(task.labels) - labels_in(splits["test"])),
        cross_validated=next(iter(dataset.cross_validated), None),
    )
    return evaluation, [*compress(answers, unseen)]


def predictions(task: Task, rows: Sequence[Row], probs: Tensor, split: Split) -> list[Prediction]:
    confidence = task.confidence(probs, task.targets([row.labels for row in rows])).tolist()
    return [
        Prediction(row_hash(row.text), split, row.labels, chosen, round(sure, 4))
        for row, chosen, sure in zip(rows, task.scored_labels(probs), confidence, strict=True)
    ]


def score(task: Task, rows: Sequence[Row], probs: Tensor) -> Scores | None:
    """`probs` is [rows, classes], on the CPU. A label that the classifier lacks is missed."""
    if not rows:
        return None
    labels = [*task.labels, *sorted(labels_in(rows).difference(task.labels))]
    as_targets = replace(task, labels=labels).targets
    true, chosen = as_targets([row.labels for row in rows]), as_targets(task.scored_labels(probs))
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

    confidence, came_true = task.outcomes(probs, true[:, : len(task.labels)])
    bins = calibration(confidence, came_true)
    abstention = None
    if task.exclusive and task.thresholds:
        answered = right[torch.tensor([bool(task.choose(row)) for row in probs.tolist()])]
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
    total = trials + _Z**2
    return max((centre - radius) / total, 0), min((centre + radius) / total, 1)


def calibration(confidence: Tensor, right: Tensor) -> list[Bin]:
    """Sort the answers into bins of equal width, and leave out the empty ones."""
    at = (confidence * _BINS).long().clamp(0, _BINS - 1)
    sums = (torch.bincount(at, x).tolist() for x in (None, confidence.double(), right.double()))
    return [
        Bin(rows=rows, confidence=sure / rows, accuracy=hits / rows)
        for rows, sure, hits in zip(*sums, strict=True)
        if rows
    ]


def calibration_error(bins: Sequence[Bin]) -> float:
    """Return the gap between confidence and accuracy, weighted by each bin's rows."""
    gaps = sum(abs(one.confidence - one.accuracy) * one.rows for one in bins)
    return gaps / sum(one.rows for one in bins)


def _resampled_f1(hits: Tensor, mentions: Tensor) -> Tensor:
    """Return [resamples, classes] by the Poisson bootstrap, with NaN for a class not drawn."""
    random = torch.Generator().manual_seed(0)
    sums = torch.zeros(2, _RESAMPLES, hits.shape[1])
    for part in torch.stack([hits, mentions]).split(4096, 1):
        sums += torch.poisson(torch.ones(_RESAMPLES, part.shape[1]), random) @ part
    return 2 * sums[0] / sums[1]


def _middle(samples: Tensor) -> Interval:
    low, high = samples.nanquantile(torch.tensor([0.025, 0.975])).nan_to_num().tolist()
    return low, high
