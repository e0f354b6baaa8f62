"""General instructions, mixed into training to hold the tuned body near the base."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.classifiers.activations import Needs, compute_activations
from gptclf.classifiers.base import TunedBody
from gptclf.data.general import Exchange
from gptclf.inference.engine import Engine
from gptclf.inference.generation import prompt_tokens
from gptclf.model.batch import Tokens, in_batches
from gptclf.model.checkpoint import Base
from gptclf.records.training import Settings
from gptclf.training.distributed import WorkerGroup

WEIGHT = 100.0  # of a nat of drift for each token, against a nat of the task's loss for each row
MAX_TOKENS = 256  # of an instruction and its reply. A longer one keeps its start
_TOKENS_PER_BATCH = 512  # each of which has a row of logits


def as_tokens(exchange: Exchange, base: Base) -> list[int]:
    tokenizer, reply = base.tokenizer, exchange.reply
    if not tokenizer.chat_template:
        reply = f" {reply}\n{exchange.roles[0]}:"
    tokens = prompt_tokens(tokenizer, exchange) + tokenizer.encode(reply)
    return tokens[: min(MAX_TOKENS, base.model.config.context)]


class Mix:
    """The target is the base's own next-token distribution. Learning replies would move it too."""

    def __init__(
        self, engine: Engine, classifier: TunedBody, texts: Sequence[Tokens], settings: Settings
    ) -> None:
        self.backbone, self.classifier, self.texts = engine.backbone, classifier, texts
        self.rows_per_step = math.ceil(settings.mix * settings.batch_size)
        shuffle = torch.Generator().manual_seed(settings.seed)
        self.order = torch.randperm(len(texts), generator=shuffle).tolist()
        # No softmax notices the centring. GPT-2's logits lie near -100, where bf16 is coarse.
        weight = engine.base.model.out_head.weight
        self.head = engine.backend.frozen_linear(weight - weight.mean(0), None, None, engine.dtype)

    def backward(self, step: int, workers: WorkerGroup) -> None:
        """Add the gradient of the worker's shard of this step's rows."""
        turns = workers.shard(torch.arange(self.rows_per_step) + step * self.rows_per_step)
        texts = [self.texts[self.order[turn % len(self.order)]] for turn in turns.tolist()]
        for batch in in_batches(texts, _TOKENS_PER_BATCH):
            drift = self._drift([texts[at] for at in batch])
            (WEIGHT * drift * len(batch) / self.rows_per_step).backward()

    def _drift(self, texts: Sequence[Tokens]) -> Tensor:
        """Return KL(base || tuned), as a mean over the tokens."""
        backbone, classifier = self.backbone, self.classifier
        whole = Needs(hidden_at=backbone.config.layers)
        base = backbone.final_norm(compute_activations(backbone, texts, whole).hidden)
        activations = compute_activations(backbone, texts, classifier.needs)
        tuned = classifier.hidden_states(backbone, activations)
        before = self.head(base).float().log_softmax(1)
        # This goes by the difference, so that rounding cannot part two states that are equal.
        after = (before + self.head(tuned - base)).log_softmax(1)
        return F.kl_div(after, before, reduction="batchmean", log_target=True)
