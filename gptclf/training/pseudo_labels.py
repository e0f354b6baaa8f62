"""Guesses labels for unlabelled texts, and finds the texts that a person should label next.

The classes' names give the first guess. Each text then learns from the texts that are like it, by
kernel ridge regression. Every score is that of a fit without the text itself, so the labelled
rows can say fairly how far to trust the names.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gptclf.classifiers.tasks import Task, task_of
from gptclf.data.dataset import Dataset
from gptclf.inference.engine import Engine
from gptclf.progress import Reporter
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.data import Row, row_hash
from gptclf.records.training import Guessing
from gptclf.training.distributed import WorkerGroup
from gptclf.training.linear_fits import Examples, calibrate
from gptclf.training.zero_shot import ZeroShot, as_words, standard_scores, zero_shot

KEPT_SHARE = 0.75  # of the guesses for each class, the surest first
TO_LABEL_PER_CLASS, MIN_TO_LABEL, MAX_TO_LABEL = 4, 30, 400
_ROUNDS = 5
_SHARPNESS = 3.0  # logits for each standard score
_NAMES_SHARE = 0.3  # of a score, until labelled rows say otherwise
_GUESS_RIDGE, _LABEL_RIDGE, _LABELS_ALONE_RIDGE = 3.0, 0.75, 0.3
_BALANCING_STEPS = 20
_MAX_CANDIDATES = 1500  # for labelling. Choosing each takes time by the square of this


def with_guesses(
    engine: Engine,
    spec: ClassifierSpec,
    dataset: Dataset,
    workers: WorkerGroup,
    reporter: Reporter,
) -> tuple[Dataset, Guessing]:
    """Add the unlabelled texts to the training rows, with guessed labels."""
    labelled, texts, task = dataset.splits["train"], dataset.unlabelled, task_of(spec)
    meanings = [dataset.descriptions.get(label) or as_words(label) for label in spec.labels]
    all_texts = [*(row.text for row in labelled), *texts]
    asked = zero_shot(engine, spec.encoding, all_texts, meanings, workers, reporter)
    targets = task.targets([row.labels for row in labelled])
    logits = guess(asked, targets, task).contiguous()
    workers.broadcast([logits])  # machines round differently
    classes = logits[len(labelled) :].argmax(1).tolist()
    rows = [Row(texts[at], (spec.labels[classes[at]],)) for at in surest(logits[len(labelled) :])]
    count = min(max(TO_LABEL_PER_CLASS * len(spec.labels), MIN_TO_LABEL), MAX_TO_LABEL)
    chosen = most_telling(asked.similarity, len(labelled), count)
    reporter.say(f"Guessed labels for {len(texts):,} texts, and kept the surest {len(rows):,}")
    return (
        replace(dataset, splits=dataset.splits | {"train": labelled + rows}),
        Guessing(rows=len(rows), to_label=[row_hash(all_texts[at]) for at in chosen]),
    )


def guess(asked: ZeroShot, targets: Tensor, task: Task) -> Tensor:
    """Return the logits of every text. The first ones are labelled, by `targets`."""
    names, similarity = asked
    known, truth, shares = len(targets), targets.float(), class_shares(targets)

    def weighed(learned: Tensor) -> Tensor:
        heads = torch.stack(
            [names * _NAMES_SHARE, standard_scores(learned) * (1 - _NAMES_SHARE)], 1
        )
        evidence = Examples(2 * _SHARPNESS * heads[:known], targets)
        weights = calibrate(evidence, task, shares.log()).weights
        return with_shares(_SHARPNESS * standard_scores(weights @ heads), shares)

    logits = with_shares(_SHARPNESS * names, shares)
    if known:
        ridge = torch.full([known], _LABELS_ALONE_RIDGE)
        logits = weighed(_leave_one_out(similarity, ridge) @ (truth - truth.mean(0)))
    ridge = torch.where(torch.arange(len(names)) < known, _LABEL_RIDGE, _GUESS_RIDGE)
    neighbours = _leave_one_out(similarity, ridge)
    for _ in range(_ROUNDS):
        probs = torch.cat([truth, logits[known:].softmax(1)])
        logits = weighed(neighbours @ (probs - probs.mean(0)))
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


def with_shares(logits: Tensor, shares: Tensor) -> Tensor:
    """Shift each class's logits until it has its share of the probability (Sinkhorn's method)."""
    for _ in range(_BALANCING_STEPS):
        logits = logits + (shares / logits.softmax(1).mean(0).clamp(min=1e-12)).log()
    return logits


def surest(logits: Tensor) -> Sequence[int]:
    confidence, classes = logits.log_softmax(1).max(1)
    order, kept = confidence.argsort(descending=True, stable=True), []
    for one in classes.unique():
        own = order[classes[order] == one].tolist()
        kept += own[: math.ceil(KEPT_SHARE * len(own))]
    return sorted(kept)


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


def _leave_one_out(similarity: Tensor, ridge: Tensor) -> Tensor:
    """Return the matrix that turns the first texts' targets into a prediction for every text.

    There is one such text for each `ridge`, and its own target has no part in its prediction.
    """
    fitted = len(ridge)
    gram = similarity[:fitted, :fitted] + ridge.diag()
    hat: Tensor = torch.linalg.solve(gram, similarity[:fitted]).T
    hat[:fitted] /= (1 - hat.diagonal())[:, None]
    hat.diagonal().zero_()
    return hat
