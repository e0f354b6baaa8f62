"""What the base makes of some texts and of the classes' names, with no training."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import upload
from gptclf.classifiers.activations import Needs, compute_activations
from gptclf.classifiers.base import FrozenBody
from gptclf.inference.engine import Engine
from gptclf.model.batch import Tokens, in_batches
from gptclf.progress import Reporter
from gptclf.records.classifier import Tokenization
from gptclf.training.distributed import WorkerGroup
from gptclf.training.linear_fits import standardising

# It makes the base sum a text up in one state, as in Jiang et al., arXiv:2307.16645.
QUESTION = '\nThis text means in one word: "'
_WORD_BREAK = re.compile(r"[-_/\s]+|(?<=[a-z])(?=[A-Z])")


class ZeroShot(NamedTuple):
    scores: Tensor  # [texts, classes], as `standard_scores` gives them
    similarity: Tensor  # [texts, texts]: the cosines of their features


def as_words(label: str) -> str:
    """Spell a name such as card_arrival or CardArrival as prose would."""
    return _WORD_BREAK.sub(" ", label).strip().lower() or label


def standard_scores(scores: Tensor) -> Tensor:
    """Take out what a class or a text gets anyway, and give the rest a spread of 1."""
    scores = scores - scores.mean(0)
    scores = scores - scores.mean(1, keepdim=True)
    return scores / scores.std().clamp(min=1e-6)


def zero_shot(
    engine: Engine,
    encoding: Tokenization,
    texts: Sequence[str],
    meanings: Sequence[str],
    workers: WorkerGroup,
    reporter: Reporter,
) -> ZeroShot:
    """Score each text for each class, in one pass. `meanings` has the classes in words.

    Three scores count equally: how likely the class's words are after the question, how alike the
    text's words are to the class's, and how alike the base sums the two up.
    """
    tokenizer, layers = engine.base.tokenizer, engine.backbone.config.layers
    question = tokenizer.encode(QUESTION, "text")
    room = engine.backbone.config.short_context - len(question)
    asked = [[*encoding.encode(tokenizer, x).tokens[:room], *question] for x in (*texts, *meanings)]
    words = [encoding.encode(tokenizer, meaning).tokens[1:] for meaning in meanings]
    mean_at, last_at = FrozenBody.depths_to_pool(layers)
    needs = Needs(
        hidden_at=layers,
        pooled=(
            *(("mean", depth) for depth in mean_at),
            *(("last", depth) for depth in (*last_at, layers - 1)),
        ),
    )

    def read_shard(rows: Tensor) -> Tensor:
        return _read(engine, [asked[row] for row in rows.tolist()], words, needs, reporter)

    found = workers.all_gather(torch.arange(len(asked)), read_shard)
    likelihoods = found[: len(texts), : len(meanings)]
    own, theirs = _unit_features(found[:, len(meanings) :], len(texts), len(needs.pooled))

    def likeness(part: slice) -> Tensor:
        return own[:, part].flatten(1) @ theirs[:, part].flatten(1).T

    scores = likelihoods, likeness(slice(len(mean_at))), likeness(slice(-1, None))
    whole = F.normalize(own.flatten(1))
    return ZeroShot(
        standard_scores(torch.stack(list(map(standard_scores, scores))).sum(0)), whole @ whole.T
    )


@torch.no_grad()
def _read(
    engine: Engine,
    texts: Sequence[Tokens],
    words: Sequence[Tokens],
    needs: Needs,
    reporter: Reporter,
) -> Tensor:
    """Return a row for each text: each class's mean logit as the next token, then the features."""
    backbone, vocabulary = engine.backbone, engine.base.model.out_head.weight
    classes = torch.stack([vocabulary[upload(own, engine.device)].float().mean(0) for own in words])
    # Only differences between classes count, and without the rest no precision is lost.
    classes -= classes.mean(0)
    found = torch.empty(len(texts), len(words) + len(needs.pooled) * backbone.config.width)
    done = 0
    for rows in in_batches(texts, engine.backend.tokens_per_batch):
        activations = compute_activations(backbone, [texts[row] for row in rows], needs)
        states = backbone.final_norm(activations.hidden[activations.batch.last_rows])
        found[rows] = torch.cat([states.float() @ classes.T, activations.pooled], 1).cpu()
        reporter.progress("Reading the texts", done := done + len(rows), len(texts))
    return found


def _unit_features(pooled: Tensor, texts: int, features: int) -> tuple[Tensor, Tensor]:
    """Return the texts' and the classes' as [rows, features, width], each about its own mean."""
    own, theirs = pooled[:texts], pooled[texts:]
    spread, mean = standardising(own)
    own, theirs = (own - mean) / spread, (theirs - theirs.mean(0)) / spread
    return (
        F.normalize(own.unflatten(1, (features, -1)), dim=2),
        F.normalize(theirs.unflatten(1, (features, -1)), dim=2),
    )
