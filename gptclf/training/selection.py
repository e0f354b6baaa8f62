"""Keeps the epoch that does best on validation. It never sees a test row."""

from typing import Any

import torch
from torch import Tensor

from gptclf.model.frozen import Frozen
from gptclf.training.convex import Judged, blend
from gptclf.training.loop import Loop
from gptclf.training.records import Epoch
from gptclf.training.targets import rare_class_lift


class Selection:
    """By the loss of the blended heads. With no validation rows, the last epoch wins."""

    def __init__(self, loop: Loop, rows: Tensor, targets: Tensor) -> None:
        self.loop = loop
        self.classifier = loop.classifier
        self.rows = rows
        self.targets = targets
        self.epochs: list[Epoch] = []
        self.chosen_epoch = 0
        self.weights: dict[str, Tensor] = {}  # that epoch's, with the blend worked in
        self.logits = torch.empty(0)  # and what they make of every validation row

    def consider(self, train_loss: float) -> Epoch:
        """Score the classifier as it stands, and remember it if it is the best so far."""
        multi_label, prior = self.classifier.spec.multi_label, self.loop.prior
        heads = prior.new_empty(0, 2 if self.classifier.pool_head else 1, len(prior))
        if len(self.rows):
            heads = self.loop.work.map(self._head_logits, self.rows)
        known = self.targets.any(1) | multi_label  # a row of an unknown class favours no epoch
        found = blend(Judged(heads[known], self.targets[known]), prior, multi_label)
        epoch = Epoch(train_loss=train_loss, validation_loss=found.loss if known.any() else None)
        self.epochs.append(epoch)
        if all(found.loss <= (other.validation_loss or 0) for other in self.epochs):
            self.chosen_epoch = len(self.epochs)
            bias = found.bias + (0 if multi_label else rare_class_lift(self.loop.targets))
            self.logits = found.weights @ heads + bias
            scales = dict(zip(("out_head", "pool_head"), found.weights, strict=False))
            self.weights.clear()  # first, so that there are never two copies
            for name, tensor in self.classifier.state_dict().items():
                self.weights[name] = tensor * scales.get(name.partition(".")[0], 1)
            self.weights["out_head.bias"] += bias
        return epoch

    def state(self) -> dict[str, Any]:
        return {
            "epochs": [epoch.model_dump() for epoch in self.epochs],
            "chosen_epoch": self.chosen_epoch,
            "weights": self.weights,
            "logits": self.logits,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.chosen_epoch = state["chosen_epoch"]
        self.weights, self.logits = state["weights"], state["logits"]

    def _head_logits(self, frozen: Frozen) -> Tensor:
        """[B, heads, classes]"""
        heads = [self.classifier(self.loop.work.trunk, frozen)]
        if self.classifier.pool_head:
            heads.append(self.classifier.pool_head(frozen.pooled))
        return torch.stack(heads, 1)
