"""How likely each given label is to be wrong, going by the labels of all the other texts.

Kernel ridge regression scores each text with its own rows left out. That is cross-validation with
one fold for each text, in closed form. A model of the noise turns the scores into probabilities.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.training.linear_fits import minimise, standardising

_RIDGE = 0.3
_USUAL_NOISE = -3.0  # the log odds that a label was drawn at random, until the rows say otherwise


class LeaveOneOut:
    def __init__(self, features: Tensor) -> None:
        """`features` has a row for each distinct text."""
        spread, mean = standardising(features)
        unit = F.normalize((features - mean).div_(spread))
        kernel = (unit @ unit.T).sub_(1).exp_()  # Gaussian, since the rows have a length of 1
        kernel.diagonal().add_(_RIDGE)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))

    def true_label_probs(self, given: Tensor, text_of: Tensor, *, exclusive: bool) -> Tensor:
        """Return the probability that each label is truly the row's.

        That and the `given` labels are [rows, classes]. `text_of` has each row's text.
        """
        targets = torch.zeros(len(self.inverse), given.shape[1])
        targets.index_add_(0, text_of, given.float()).div_(text_of.bincount()[:, None])
        targets -= targets.mean(0)
        scores = (targets - self.inverse @ targets / self.inverse.diagonal()[:, None])[text_of]
        if exclusive:
            return _posterior(scores[:, None], given[:, None])[:, 0]
        # Each label is a question of its own, whose answers are no and yes.
        both = torch.stack([-scores, scores], 2)
        return _posterior(both, torch.stack([~given, given], 2))[..., 1]


@torch.enable_grad()
def _posterior(scores: Tensor, given: Tensor) -> Tensor:
    """Return the probability of each true answer, in the same shape [rows, questions, answers].

    The true answer follows a softmax of the scores, and each answer has a rate at which it is
    given in error. The softmax and the rates are those that make the given answers likeliest.
    """
    rows, questions, answers = scores.shape
    scores = scores / scores.square().mean((0, 2), keepdim=True).sqrt().clamp(min=1e-6)
    shares = (given.sum(0) + 1) / (rows + answers)
    # A weak penalty holds these at 0 while there are few rows.
    scale, noise = (torch.zeros(questions, 1, requires_grad=True) for _ in range(2))
    bias, own_noise = (torch.zeros_like(shares, requires_grad=True) for _ in range(2))
    parameters = [scale, noise, bias, own_noise]

    def joint() -> Tensor:
        in_error = shares * (_USUAL_NOISE + noise + own_noise / 2).sigmoid()
        rightly = 1 - in_error.sum(1, keepdim=True) + in_error
        chance = torch.where(given, rightly, (given * in_error).sum(2, keepdim=True))
        return chance * (scale.exp() * scores + shares.log() + bias).softmax(2)

    def loss() -> Tensor:
        penalty = torch.cat(parameters, 1).square().sum() / 2
        return (penalty - joint().sum(2).log().sum()) / rows

    minimise(loss, parameters)
    return F.normalize(joint().detach(), p=1, dim=2)
