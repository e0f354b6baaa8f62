"""Gives a trained classifier its measure of novelty, and the reference distributions for drift.

Distances are taken between the frozen base's features, which no training changes. So the scale
stays true if the classifier goes on to learn the validation rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptclf.backends import CPU, backend_for
from gptclf.classifiers.activations import EMBEDDINGS
from gptclf.classifiers.base import Classifier
from gptclf.classifiers.novelty import Array, Outlyingness, damping, evidence, novelties, scores
from gptclf.records.classifier import ClassifierSpec, NoveltyScale
from gptclf.records.reference import Reference
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.exits import RowRoles

RANK = 128
MAX_ROWS = 5000  # that the covariance is fitted to
MIN_ROWS = 4  # with fewer texts, nothing is known of how they vary
FOLDS = 8
_MIN_SCALING_ROWS = 30  # with fewer validation rows, the training rows set the scale
# In standard deviations. So with many classes, doubt orders most texts and distance the last 1%.
_DISTANCE_WEIGHT, _DOUBT_OFFSET, _MANY_CLASSES = 3, 6, 20
_KNOTS = 50
_TAIL = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 0)  # shares of the rows, above further knots


class Judged(NamedTuple):
    """Rows as the finished classifier answers them."""

    probs: Tensor
    novelty: list[float]


def add_novelty(
    classifier: Classifier, cache: ActivationCache, rows: RowRoles, probs: Tensor
) -> Tensor:
    """Call it once the exits and thresholds are set, with the validation rows' probabilities.

    It returns them as the classifier now gives them, which is damped where a row is very novel.
    """
    spec, fitting = classifier.spec, rows.fitting[:MAX_ROWS].sort().values
    if len(fitting) < MIN_ROWS:
        return probs
    if depth_to_read(spec):
        own = columns_read(spec, classifier.width)
        train = cache.pooled(fitting)[:, own]
        validation = cache.map(lambda found: found.pooled[:, own], rows.validation)
    else:
        source = ActivationCache(
            cache.backbone, cache.texts, EMBEDDINGS, fitting[:0], cache.workers
        )
        train, validation = (
            source.map(lambda found: found.pooled, some) for some in (fitting, rows.validation)
        )
    train, logits = train.float().cpu(), classifier.task.as_logits(probs)
    lengths = torch.tensor([len(text) for text in cache.texts])
    outlyingness = fit_outlyingness(train)
    distances = outlyingness(validation.float().cpu()).tolist()
    found = evidence(distances, lengths[rows.validation].tolist(), logits)
    if len(found) >= _MIN_SCALING_ROWS:
        _attach(classifier, outlyingness, found, held_out=True)
    else:
        unknown = torch.zeros(len(train), 2)
        by_folds = evidence(out_of_fold_distances(train), lengths[fitting].tolist(), unknown)
        _attach(classifier, outlyingness, by_folds, held_out=False)
    judged = _judge(classifier, found, logits)
    add_reference(classifier, judged)
    return judged.probs


def add_novelty_by_folds(
    classifier: Classifier,
    pooled: Tensor,
    lengths: Sequence[int],
    logits: Tensor,
    *,
    held_out: bool,
) -> Judged:
    """Do the same from the training texts alone. `held_out` says if their logits are honest."""
    if len(pooled) < MIN_ROWS:
        return Judged(classifier.task.activate(logits), [])
    features = pooled[:, columns_read(classifier.spec, classifier.width)]
    found = evidence(out_of_fold_distances(features), lengths, logits)
    _attach(classifier, fit_outlyingness(features), found, held_out=held_out)
    return _judge(classifier, found, logits)


def add_reference(classifier: Classifier, judged: Judged) -> None:
    if judged.novelty:
        chosen = [classifier.task.choose(row) for row in judged.probs.tolist()]
        confidence = judged.probs.amax(1).tolist()
        reference = Reference.of(classifier.spec.labels, chosen, confidence, judged.novelty)
        classifier.spec = classifier.spec.model_copy(update={"reference": reference})


def depth_to_read(spec: ClassifierSpec) -> int:
    """The middle of the base tells topics apart best, but a text may leave before it."""
    limit = min([spec.depth // 2, *(one.depth for one in spec.exits)])
    return max((depth for depth in spec.mean_at if depth <= limit), default=0)


def columns_read(spec: ClassifierSpec, width: int) -> slice:
    """Return where the mean token of that depth lies among the pooled features."""
    at = spec.mean_at.index(depth_to_read(spec))
    return slice(at * width, (at + 1) * width)


def fit_outlyingness(features: Tensor) -> Outlyingness:
    """Fit probabilistic PCA to the standardised features [rows, W], which are on the CPU."""
    features = features[:: math.ceil(len(features) / MAX_ROWS)]
    rows, width = features.shape
    fitted = Outlyingness(width, rank := min(RANK, rows // 3, width // 3))
    variance, fitted.centre = torch.var_mean(features, 0)
    # Few rows give each feature's variance only roughly.
    fitted.scale = (variance + variance.median() * 10 / rows + 1e-8).rsqrt()
    x = (features - fitted.centre) * fitted.scale
    with backend_for(CPU).seeded(0):
        _, lengths, directions = torch.svd_lowrank(x, rank)
    noise = (x.square().sum() - lengths.square().sum()) / (width - rank)
    explained = 1 - noise / lengths.square().clamp(min=1e-12)
    fitted.basis = (directions * explained.clamp(0, 1).sqrt()).contiguous()
    return fitted


def out_of_fold_distances(features: Tensor) -> list[float]:
    """A row lies nearer to rows among which it was fitted than a new text would."""
    folds, distances = torch.arange(len(features)) % FOLDS, torch.empty(len(features))
    for fold in folds.unique():
        own = folds == fold
        distances[own] = fit_outlyingness(features[~own])(features[own])
    return distances.tolist()


def fit_scale(found: Array, depth: int, rank: int, classes: int) -> NoveltyScale:
    """Return the scale on which rows with this evidence spread evenly.

    Among few `classes`, doubt means that a text is hard and not that it is new, so it counts less.
    """
    distance, length, doubt = found.T
    centred = length - length.mean()
    slope = min(0, centred @ distance / (centred @ centred + 0.1))
    ends = np.quantile(length, [0.002, 0.998])
    scale = NoveltyScale(
        depth=depth,
        rank=rank,
        lengths=ends.tolist(),
        usual_distances=(distance.mean() + slope * (ends - length.mean())).tolist(),
        distance_weight=_DISTANCE_WEIGHT / max((distance - slope * centred).std(), 0.01),
    )
    if classes > 2:
        weight = float(1 / max(doubt.std(), 0.01))
        offset = _DOUBT_OFFSET * min(1, math.log(classes / 2, _MANY_CLASSES / 2))
        offset -= weight * float(doubt.mean())
        scale = scale.model_copy(update={"doubt_weight": weight, "doubt_offset": offset})
    knots, shares = _knots(scores(scale, found))
    return scale.model_copy(update={"scores": knots, "shares": shares})


def _attach(
    classifier: Classifier, outlyingness: Outlyingness, found: Array, *, held_out: bool
) -> None:
    """Only rows that were `held_out` show how much doubt is usual."""
    spec = classifier.spec
    classes = len(spec.labels) if held_out and classifier.task.exclusive else 0
    scale = fit_scale(found, depth_to_read(spec), outlyingness.basis.shape[1], classes)
    classifier.outlyingness = outlyingness.to(classifier.out_head.weight.device)
    classifier.spec = spec.model_copy(update={"novelty": scale})


def _knots(values: Array) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return ascending scores, and the share of the rows below each.

    Past the rows' last reliable quantile, the tail is taken to be exponential. It is made wider
    the fewer rows show it, so that chance does not damp ordinary texts.
    """
    rows = len(values)
    last = min(0.99, max(0.5, 1 - 5 / (rows + 1)))
    shares = np.linspace(0, last, _KNOTS)
    knots = np.quantile(values, shares, method="weibull")
    top = np.sort(values)[-max(4, rows // 10) :]
    width = (top[1:] - top[0]).mean() * (1 + 2 / math.sqrt(len(top))) + 0.01
    tail = np.array([share for share in _TAIL if share < 0.9 * (1 - last)])
    further = knots[-1] + width * np.log((1 - last) / np.maximum(tail, 3e-5))
    knots = np.concatenate([knots, further])
    knots += np.arange(len(knots)) * 1e-6  # equal scores get knots of their own
    return tuple(knots.tolist()), tuple(np.concatenate([shares, 1 - tail]).tolist())


def _judge(classifier: Classifier, found: Array, logits: Tensor) -> Judged:
    assert classifier.spec.novelty
    task, logits = classifier.task, logits.clone()
    of_rows = novelties(classifier.spec.novelty, found)
    for row, novelty in enumerate(of_rows):
        if share := damping(novelty):
            logits[row] = task.damp(logits[row], share)
    return Judged(task.activate(logits), of_rows)
