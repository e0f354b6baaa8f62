"""What the base makes of the classes' names: a linear head that needs no labelled row."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import upload
from gptclf.model.batch import Tokens
from gptclf.model.gpt import GPT

_WORD_BREAK = re.compile(r"[-_/\s]+|(?<=[a-z])(?=[A-Z])")


def as_words(label: str) -> str:
    """Spell a name such as card_arrival or CardArrival as prose would."""
    return _WORD_BREAK.sub(" ", label).strip().lower() or label


@torch.no_grad()
def word_directions(model: GPT, words: Sequence[Tokens]) -> Tensor:
    """Return [classes, width], which turns a normalized last state into its words' mean logit."""
    vocabulary, device = model.out_head.weight, model.device
    means = torch.stack([vocabulary[upload(own, device)].float().mean(0) for own in words])
    # Any kind of norm leaves these signs as they are, but for its own gain and bias.
    signs = upload([(-1) ** at for at in range(model.config.width)], device).float()[None]
    gain: Tensor = (model.final_norm(signs) - model.final_norm(-signs)) * signs / 2
    return (means * gain).cpu()


def names_head(texts: Tensor, classes: Tensor, directions: Tensor, means: int) -> Tensor:
    """Return [classes, features * width], whose scores on the texts have a spread of 1.

    `texts` and `classes` are [rows, features, width]. The first features are `means` over the
    tokens, and the last two are the base's last two states. Three scores count equally: how alike
    a text's words are to the class's, how alike the base sums the two up, and how likely the
    class's words are as the answer.
    """
    units = F.normalize(classes - classes.mean(0), dim=2)
    heads = torch.zeros(3, *classes.shape)
    heads[0, :, :means] = units[:, :means]
    heads[1, :, -2] = units[:, -2]
    heads[2, :, -1] = directions

    def with_unit_spread(head: Tensor) -> Tensor:
        head = head - head.mean(0)
        return head / (texts.flatten(1) @ head.T).std().clamp(min=1e-6)

    return with_unit_spread(torch.stack([with_unit_spread(x.flatten(1)) for x in heads]).sum(0))
