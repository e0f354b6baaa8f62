"""The fits that need no epochs: linear heads, how far to trust each head, and `out_head`'s bias."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.classifiers.ngrams import Bags, NgramHead
from gptclf.classifiers.tasks import Task
from gptclf.model.batch import Tokens

_PENALTIES = (3000.0, 300.0, 30.0, 3.0)  # strongest first, each fit starting from the last
_PENALTY_WITHOUT_VALIDATION = 30.0
_NGRAM_PENALTY = 0.1  # a tenth of it, or ten times as much, does almost as well
_ITERATIONS = 20
_RIDGE = 1e-3


class Examples(NamedTuple):
    inputs: Tensor  # features or logits, for some rows
    targets: Tensor


def standardising(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's spread and mean. A nearly constant one is mostly rounding error."""
    spread, mean = (part.float() for part in torch.std_mean(features, 0))
    return spread + (1e-2 * spread.mean() + 1e-4), mean


def fit_linear_head(
    head: nn.Linear,
    train: Examples,
    validation: Examples,
    task: Task,
    prior: Tensor,
    dtype: torch.dtype,
    penalty: float | None = None,
) -> float:
    """Fit a logistic regression, and return the penalty, which the validation rows choose.

    Like `out_head`, it learns what a text adds to the `prior`. It standardises the inputs in place.
    Given a `penalty`, it goes on from the weights that the head has.
    """
    spread, mean = standardising(train.inputs)
    rows, held_out = (x.inputs.sub_(mean).div_(spread).to(dtype) for x in (train, validation))
    weight, bias = torch.zeros_like(head.weight), torch.zeros_like(head.bias)
    if penalty:
        weight, bias = head.weight * spread, head.bias + head.weight @ mean
    penalties = _PENALTIES if len(held_out) else [penalty or _PENALTY_WITHOUT_VALIDATION]

    def logits(features: Tensor) -> Tensor:
        return F.linear(features, weight.to(dtype)) + bias

    def loss(penalty: float) -> Tensor:
        fit = task.loss(logits(rows) + prior, train.targets)
        return (fit + penalty / 2 * weight.square().sum()) / len(rows)

    best, chosen = torch.inf, penalties[0]
    for tried in penalties:
        minimise(partial(loss, tried), [weight.requires_grad_(), bias.requires_grad_()])
        judged = Examples(logits(held_out).detach()[:, None], validation.targets)
        found = calibrate(judged, task, prior).loss
        if found >= best:
            break
        best, chosen = found, tried
        head.weight.copy_(weight.detach() / spread)
        head.bias.copy_(bias.detach() - head.weight @ mean)
    return chosen


def fit_ngram_head(
    head: NgramHead, texts: Sequence[Tokens], targets: Tensor, task: Task, prior: Tensor
) -> None:
    """Fit a logistic regression, in which an n-gram counts by its inverse document frequency."""
    buckets, sizes = head.bags(texts)
    used, places, counts = buckets.unique(return_inverse=True, return_counts=True)
    bags, idf = Bags(places, sizes), 1 + (len(texts) / counts).log()
    scale = (idf / idf[places].mean())[:, None]
    weight = head.weight.new_zeros(len(used), targets.shape[1], requires_grad=True)

    def loss() -> Tensor:
        fit = task.loss(bags.logits(weight * scale) + prior, targets)
        return fit + _NGRAM_PENALTY / 2 * weight.square().sum()

    minimise(loss, [weight])
    head.weight.zero_().index_copy_(0, used, weight.detach() * scale)


class Calibration(NamedTuple):
    """The classifier's logits are weights @ (its heads' logits) + bias."""

    weights: Tensor  # [heads]
    bias: Tensor  # [classes]
    loss: float  # the mean, on the rows that it was fitted to


def calibrate(
    heads: Examples, task: Task, prior: Tensor, usual: Tensor | None = None
) -> Calibration:
    """Weigh the heads' logits [rows, heads, classes]. That also calibrates the probabilities.

    A penalty holds the weights near the `usual` ones, or else a plain average, so that a few rows,
    all of them right, cannot make the classifier certain.
    """
    rows, count, _ = heads.inputs.shape
    logs = heads.inputs.new_zeros(count, requires_grad=True)
    shift = heads.inputs.new_zeros((), requires_grad=True)  # a softmax ignores it
    start = 1 / count if usual is None else usual

    def total() -> Tensor:
        logits = logs.exp() * start @ heads.inputs + prior + shift
        return task.loss(logits, heads.targets)

    minimise(lambda: (total() + 2 * (logs.square().sum() + shift**2)) / (rows + 1), [logs, shift])
    weights, loss = logs.detach().exp() * start, total().item() / max(rows, 1)
    return Calibration(weights, prior + shift.detach(), loss)


@torch.no_grad()
def fold_bias(head: nn.Linear, states: Tensor) -> None:
    """Move the bias into the weight, because transformers' classification head has none.

    A decoder's states [N, W] share a large constant part, so some direction reads about 1 in all.
    """
    gram = states.double() @ states.double().T
    ridge = _RIDGE * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
    direction = torch.linalg.solve(gram + ridge, gram.new_ones(len(gram))).float() @ states
    head.weight += head.bias[:, None] * direction
    head.bias.zero_()


def minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(evaluate)
