"""Learns classes from few labelled texts, from unlabelled ones, and from the classes' names.

It is ridge regression on the texts' similarities. A text's score always comes from a fit without
its own target, so the labelled rows can say fairly how far to trust the names.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gptclf.classifiers.tasks import Task
from gptclf.training.linear_fits import Examples, calibrate

_LABELS_ALONE_RIDGE = 0.1
_GUESS_RIDGE, _LABEL_RIDGE = 3.0, 0.75  # when guesses are fitted too
_INTERCEPT = 10.0  # added to every similarity, so that a class's mean is almost free
_ROUNDS = 5
# The logits for each standard deviation of the scores: in a guess, and in the result.
_GUESS_SHARPNESS, _SHARPNESS = 3.0, 1.5
_NAMES_SHARE_ALONE, _NAMES_SHARE = 0.5, 0.3  # of a score, until labelled rows say otherwise
_BALANCING_STEPS = 20
_MAX_CANDIDATES = 1500  # for labelling. Choosing each takes time by the square of this


class Texts(NamedTuple):
    similarity: Tensor  # [texts, texts], with about 1 on the diagonal
    names: Tensor  # [texts, classes]: the scores from the classes' names

    def only(self, rows: Tensor) -> Texts:
        return Texts(self.similarity[rows[:, None], rows], self.names[rows])


class Fit(NamedTuple):
    """A text's logits are (its similarities) @ dual + trust * (its names' scores) + bias."""

    dual: Tensor  # [texts, classes]
    trust: float
    bias: Tensor

    def logits(self, similarity: Tensor, names: Tensor) -> Tensor:
        return similarity @ self.dual + self.trust * names + self.bias

    def times(self, scale: float) -> Fit:
        return Fit(self.dual * scale, self.trust * scale, self.bias * scale)


def fit(texts: Texts, targets: Tensor, task: Task) -> Fit:
    """The first texts are labelled, by `targets`. Any others have their labels guessed."""
    known, count, truth = len(targets), len(texts.names), targets.float()
    shares, names = class_shares(targets), texts.names - texts.names.mean(0)

    def weighed(inverse: Tensor, wanted: Tensor, names_share: float) -> tuple[Fit, Tensor]:
        """Fit the first texts to `wanted`. Also return every text's logits, with it left out."""
        fitted, wanted = len(wanted), wanted - wanted.mean(0)
        dual = inverse @ wanted
        intercept = _INTERCEPT * dual.sum(0)
        # The last term undoes the way in which leaving a text out makes its class rarer.
        left_out = wanted - dual / inverse.diagonal()[:, None] + wanted / (fitted - 1)
        learned = torch.cat([left_out, texts.similarity[fitted:, :fitted] @ dual + intercept])
        scales = torch.tensor([names_share, (1 - names_share) / _spread(learned)])
        heads = torch.stack([names, learned], 1) * scales[:, None]
        evidence = Examples(2 * _SHARPNESS * heads[:known], targets)
        weights = calibrate(evidence, task, shares.log()).weights
        weights = weights / _spread(weights @ heads)
        trust, scale = (weights * scales).tolist()
        found = Fit(dual * scale, trust, intercept * scale - trust * texts.names.mean(0))
        return found, weights @ heads

    found, scores = Fit(torch.zeros(count, len(shares)), 1.0, -texts.names.mean(0)), names
    if targets.any(0).sum() > 1:
        ridge = torch.full([known], _LABELS_ALONE_RIDGE)
        found, scores = weighed(_inverse(texts.similarity, ridge), truth, _NAMES_SHARE_ALONE)
    if known == count:
        found = found.times(_SHARPNESS)
        return found._replace(bias=found.bias + shares.log())

    ridge = torch.where(torch.arange(count) < known, _LABEL_RIDGE, _GUESS_RIDGE)
    inverse = _inverse(texts.similarity, ridge)
    for _ in range(_ROUNDS):
        logits = _GUESS_SHARPNESS * scores
        guesses = (logits + _balancing(logits, shares))[known:].softmax(1)
        found, scores = weighed(inverse, torch.cat([truth, guesses]), _NAMES_SHARE)
    shift = _balancing(_GUESS_SHARPNESS * scores, shares) / _GUESS_SHARPNESS
    return found._replace(bias=found.bias + shift).times(_SHARPNESS)


def fit_and_validate(
    texts: Texts, targets: Tensor, folds: Tensor, task: Task
) -> tuple[Fit, Tensor]:
    """Return a calibrated fit, and the labelled texts' logits by cross-validation.

    Guessed labels can mislead, so the labelled rows weigh a fit with them against one without.
    """
    known, count = len(targets), len(texts.names)
    options = [texts] if known == count else [texts, texts.only(torch.arange(known))]
    logits = torch.stack([cross_validate(one, targets, folds, task) for one in options], 1)
    weights = calibrate(Examples(logits, targets), task, torch.zeros(())).weights
    dual, trust, bias = torch.zeros_like(texts.names), 0.0, torch.zeros(targets.shape[1])
    for one, weight in zip(options, weights.tolist(), strict=True):
        own = fit(one, targets, task).times(weight)
        dual[: len(own.dual)] += own.dual
        trust, bias = trust + own.trust, bias + own.bias
    return Fit(dual, trust, bias), weights @ logits


def cross_validate(texts: Texts, targets: Tensor, folds: Tensor, task: Task) -> Tensor:
    """Return each labelled text's logits, from a fit that saw nothing of its fold."""
    logits = torch.zeros(targets.shape)
    for fold in folds.unique():
        held_out, kept = (folds == fold).nonzero()[:, 0], (folds != fold).nonzero()[:, 0]
        rows = torch.cat([kept, torch.arange(len(targets), len(texts.names))])
        found = fit(texts.only(rows), targets[kept], task)
        similarity = texts.similarity[held_out[:, None], rows]
        logits[held_out] = found.logits(similarity, texts.names[held_out])
    return logits


def class_shares(targets: Tensor) -> Tensor:
    """Return even shares, moved towards the labelled rows' where chance cannot explain those.

    Rows that lack a class may be no random sample, such as the top of a sorted file.
    """
    rows, classes = targets.shape
    even = torch.full([classes], 1 / classes)
    if not targets.any(0).all():
        return even
    counted = targets.sum(0) / rows
    chi_square = rows * float(((counted - even).square() / even).sum())
    return even.lerp(counted, max(1 - (classes - 1) / max(chi_square, 1e-9), 0))


def most_telling(similarity: Tensor, known: int, count: int) -> list[int]:
    """Return the texts whose labels would say most about all others, given the first `known`.

    Each in turn takes the most variance from a Gaussian process, so they are typical and unlike
    each other. The most doubtful texts are a worse choice, because many are of no class.
    """
    labelled, pool = slice(known), slice(known, known + _MAX_CANDIDATES)
    noisy = similarity[labelled, labelled] + torch.eye(known)
    explained = similarity[pool, labelled] @ torch.linalg.solve(noisy, similarity[labelled, pool])
    left = similarity[pool, pool] - explained
    chosen: list[int] = []
    for _ in range(min(count, len(left))):
        gains = left.norm(dim=1).square() / (left.diagonal() + 1)
        gains[chosen] = -1
        chosen.append(at := int(gains.argmax()))
        own = left[at].clone()
        left.addr_(own, own, alpha=-1 / (float(own[at]) + 1))
    return [known + at for at in chosen]


def _inverse(similarity: Tensor, ridge: Tensor) -> Tensor:
    """It is for the first texts, one for each `ridge`. The intercept's size calls for fp64."""
    gram = similarity[: len(ridge), : len(ridge)].double() + _INTERCEPT
    gram.diagonal().add_(ridge)
    return torch.cholesky_inverse(torch.linalg.cholesky(gram)).float()


def _spread(scores: Tensor) -> float:
    return max(float((scores - scores.mean(1, keepdim=True)).std()), 1e-6)


def _balancing(logits: Tensor, shares: Tensor) -> Tensor:
    """Return the shifts that give each class its share of the probability (Sinkhorn's method)."""
    shifts = torch.zeros_like(shares)
    for _ in range(_BALANCING_STEPS):
        shifts += (shares / (logits + shifts).softmax(1).mean(0).clamp(min=1e-12)).log()
    return shifts
