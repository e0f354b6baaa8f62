"""Keeps the epoch that does best on validation. It never sees a test row."""

import torch
from torch import Tensor

from gptclf.model.classifier import Classifier
from gptclf.model.frozen import Frozen
from gptclf.model.gpt import GPT
from gptclf.training.cache import FrozenCache
from gptclf.training.convex import blend
from gptclf.training.records import Epoch


class Selection:
    """By the loss of the blended heads. With no validation rows, the last epoch wins."""

    def __init__(
        self, classifier: Classifier, trunk: GPT, cache: FrozenCache, targets: Tensor, rows: Tensor
    ) -> None:
        self.classifier = classifier
        self.trunk = trunk
        self.cache = cache
        self.rows = rows
        self.targets = targets[rows]
        self.epochs: list[Epoch] = []
        self.chosen_epoch = 0
        self._best_loss = torch.inf
        self._best_state: dict[str, Tensor] = {}

    def consider(self, train_loss: float) -> Epoch:
        """Score the classifier as it stands, and remember it if it is the best so far."""
        loss = accuracy = None
        heads = 2 if self.classifier.pool_head else 1
        weights = torch.full([heads], 1 / heads)
        if len(self.rows):
            logits = self.cache.map(self._head_logits, self.rows)
            weights, loss = blend(logits, self.targets)
            accuracy = ((weights @ logits).argmax(1) == self.targets).double().mean().item()
        self.epochs.append(
            Epoch(train_loss=train_loss, validation_loss=loss, validation_accuracy=accuracy)
        )
        if (loss or 0) <= self._best_loss:
            self._best_loss, self.chosen_epoch = loss or 0, len(self.epochs)
            scales = dict(zip(("out_head", "pool_head"), weights, strict=False))
            self._best_state = {
                name: tensor * scales.get(name.partition(".")[0], 1)
                for name, tensor in self.classifier.state_dict().items()
            }
        return self.epochs[-1]

    def restore_best(self) -> None:
        self.classifier.load_state_dict(self._best_state)

    def _head_logits(self, frozen: Frozen) -> Tensor:
        """[B, heads, classes]"""
        heads = [self.classifier(self.trunk, frozen)]
        if self.classifier.pool_head:
            heads.append(self.classifier.pool_head(frozen.pooled))
        return torch.stack(heads, 1)
