"""The fits that need no epochs: `pool_head`, how far to trust each head, and `out_head`'s bias."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.training.targets import total_loss

_PENALTIES = (3000.0, 300.0, 30.0, 3.0)  # strongest first, each fit starting from the last
_PENALTY_WITHOUT_VALIDATION = 30.0
_ITERATIONS = 20
_RIDGE = 1e-3


@dataclass(frozen=True)
class Judged:
    """Features or logits for some rows, with those rows' targets."""

    values: Tensor
    targets: Tensor


def standardising(features: Tensor) -> tuple[Tensor, Tensor]:
    """The spread and the mean of each. A nearly constant one is mostly rounding error."""
    spread, mean = (part.float() for part in torch.std_mean(features, 0))
    return spread + (1e-2 * spread.mean() + 1e-4), mean


def fit_pool_head(
    head: nn.Linear,
    train: Judged,
    validation: Judged,
    prior: Tensor,
    multi_label: bool,
    precision: torch.dtype,
) -> None:
    """Logistic regression on standardised features, with the penalty that validation prefers.

    Like `out_head`, it learns what a text adds to the `prior`.
    """
    spread, mean = standardising(train.values)
    rows, held_out = (
        side.values.sub_(mean).div_(spread).to(precision) for side in (train, validation)
    )
    weight = torch.zeros_like(head.weight, requires_grad=True)
    bias = torch.zeros_like(head.bias, requires_grad=True)

    def logits(features: Tensor) -> Tensor:
        return F.linear(features, weight.to(precision)) + bias

    best = torch.inf
    for penalty in _PENALTIES if len(held_out) else [_PENALTY_WITHOUT_VALIDATION]:

        def loss(penalty: float = penalty) -> Tensor:
            fit = total_loss(logits(rows) + prior, train.targets, multi_label)
            return (fit + penalty / 2 * weight.square().sum()) / len(rows)

        _minimise(loss, [weight, bias])
        judged = Judged(logits(held_out).detach()[:, None], validation.targets)
        found = blend(judged, prior, multi_label).loss
        if found >= best:
            break
        best = found
        head.weight.copy_(weight.detach() / spread)
        head.bias.copy_(bias.detach() - head.weight @ mean)


@dataclass(frozen=True)
class Blend:
    """logits = weights @ the heads' logits + bias"""

    weights: Tensor  # [heads]
    bias: Tensor  # [classes]
    loss: float  # the mean, on the rows that it was fitted to


def blend(heads: Judged, prior: Tensor, multi_label: bool) -> Blend:
    """Weigh the heads' logits [rows, heads, classes]. This also calibrates the probabilities.

    A penalty holds the weights near a plain average, so that a few rows, all of them right,
    cannot make the classifier certain.
    """
    rows, count, _ = heads.values.shape
    logs = heads.values.new_zeros(count, requires_grad=True)
    shift = heads.values.new_zeros((), requires_grad=True)  # a softmax ignores it

    def total() -> Tensor:
        logits = logs.exp() / count @ heads.values + prior + shift
        return total_loss(logits, heads.targets, multi_label)

    _minimise(lambda: (total() + 2 * (logs.square().sum() + shift**2)) / (rows + 1), [logs, shift])
    return Blend(logs.detach().exp() / count, prior + shift.detach(), total().item() / max(rows, 1))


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


def _minimise(loss: Callable[[], Tensor], parameters: Sequence[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(evaluate)
