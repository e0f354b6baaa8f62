"""The two fits that need no epochs: `pool_head`, and how far to trust each head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_PENALTIES = (3000.0, 300.0, 30.0, 3.0)  # strongest first, each fit starting from the last
_PENALTY_WITHOUT_VALIDATION = 30.0
_ITERATIONS = 20


def fit_pool_head(
    head: nn.Linear, features: Tensor, targets: Tensor, train: Tensor, validation: Tensor
) -> None:
    """Logistic regression on standardised features, with the penalty that validation prefers."""
    rows, wanted = features[train], targets[train]
    spread, mean = torch.std_mean(rows, 0)
    spread += 1e-2 * spread.mean() + 1e-6  # a nearly constant feature is mostly rounding error
    rows.sub_(mean).div_(spread)
    held_out = (features[validation] - mean) / spread
    weight = torch.zeros_like(head.weight, requires_grad=True)
    bias = torch.zeros_like(head.bias, requires_grad=True)
    best = torch.inf
    for penalty in _PENALTIES if len(validation) else [_PENALTY_WITHOUT_VALIDATION]:

        def loss(penalty: float = penalty) -> Tensor:
            fit = F.cross_entropy(F.linear(rows, weight, bias), wanted)
            return fit + penalty / (2 * len(rows)) * weight.square().sum()

        _minimise(loss, [weight, bias])
        logits = F.linear(held_out, weight, bias).detach()
        _, found = blend(logits[:, None], targets[validation])
        if found >= best:
            break
        best = found
        head.weight.copy_(weight.detach() / spread)
        head.bias.copy_(bias.detach() - head.weight @ mean)


def blend(logits: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """A weight for each head's logits [rows, heads, classes], and the mean loss of their sum.

    The weights also calibrate the probabilities. A prior holds them near a plain average, so
    that a few rows, all of them right, cannot make the classifier certain.
    """
    rows, heads, _ = logits.shape
    logs = logits.new_zeros(heads, requires_grad=True)

    def total() -> Tensor:
        return F.cross_entropy(logs.exp() / heads @ logits, targets, reduction="sum")

    _minimise(lambda: (total() + 2 * logs.square().sum()) / max(rows, 1), [logs])
    return logs.detach().exp() / heads, total().item() / max(rows, 1)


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
