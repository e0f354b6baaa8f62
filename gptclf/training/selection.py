"""Keeps the checkpoint that does best on validation, among those that did not forget.

It never sees a test row.
"""

from typing import Any

import torch
from torch import Tensor

from gptclf.model.frozen import Frozen
from gptclf.training.convex import Judged, blend
from gptclf.training.loop import Loop
from gptclf.training.records import Epoch, Forgetting
from gptclf.training.targets import rare_class_lift


class Selection:
    """By the loss of the blended heads. With no validation rows, the last checkpoint wins.

    If all of them forgot, the best is kept, for the user who then chooses to route.
    """

    def __init__(self, loop: Loop, rows: Tensor, targets: Tensor) -> None:
        self.loop = loop
        self.classifier = loop.classifier
        self.rows = rows
        self.targets = targets
        self.epochs: list[Epoch] = []
        self.chosen_epoch = 0
        self.weights: dict[str, Tensor] = {}  # that epoch's, with the blend worked in
        self.logits = torch.empty(0)  # and what they make of every validation row

    def consider(self, train_loss: float, forgetting: Forgetting | None = None) -> Epoch:
        """Score the classifier as it stands, and remember it if it is the best so far."""
        multi_label, prior = self.classifier.spec.multi_label, self.loop.prior
        heads = prior.new_empty(0, 2 if self.classifier.pool_head else 1, len(prior))
        if len(self.rows):
            heads = self.loop.work.map(self._head_logits, self.rows)
        known = self.targets.any(1) | multi_label  # a row of an unknown class favours no epoch
        found = blend(Judged(heads[known], self.targets[known]), prior, multi_label)
        bias = found.bias + (0 if multi_label else rare_class_lift(self.loop.targets))
        logits = found.weights @ heads + bias
        right = self.targets.gather(1, logits.argmax(1, keepdim=True))
        if multi_label:
            right = ((logits > 0) == self.targets).all(1)
        epoch = Epoch(
            train_loss=train_loss,
            validation_loss=found.loss if known.any() else None,
            validation_accuracy=int(right.sum()) / len(right) if len(right) else None,
            forgetting=forgetting,
        )
        self.epochs.append(epoch)
        if self._rank(epoch) <= min(map(self._rank, self.epochs)):
            self.chosen_epoch, self.logits = len(self.epochs), logits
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

    def _rank(self, epoch: Epoch) -> tuple[bool, float]:
        blocked = epoch.forgetting is not None and epoch.forgetting.blocks
        return blocked and self.loop.settings.on_forgetting == "block", epoch.validation_loss or 0

    def _head_logits(self, frozen: Frozen) -> Tensor:
        """[B, heads, classes]"""
        heads = [self.classifier(self.loop.work.trunk, frozen)]
        if self.classifier.pool_head:
            heads.append(self.classifier.pool_head(frozen.pooled))
        return torch.stack(heads, 1)
