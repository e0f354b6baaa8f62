"""The latest checkpoint, from which a killed run goes on, and the best one, which it keeps."""

import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gptclf.classifiers.activations import Activations
from gptclf.errors import GptclfError
from gptclf.progress import Reporter
from gptclf.records.training import Epoch, Forgetting
from gptclf.store.files import Files
from gptclf.training.linear_fits import Examples, calibrate
from gptclf.training.loop import Loop

SECONDS_BETWEEN = 60.0
# Training goes on while about so many steps, or else an epoch, take this share off the loss.
PATIENCE_STEPS, MIN_GAIN = 100, 0.005
USUAL_WEIGHTS = (0.5, 0.5, 0.1)  # of three heads, until validation rows show otherwise
_SAVED = ("chosen_epoch", "weights", "scales", "bias", "penalty", "logits", "own_losses")


class Checkpoints:
    """Only the latest is kept. A run that cannot save one is slower to redo, but goes on."""

    def __init__(self, files: Files, folder: str, reporter: Reporter) -> None:
        """`folder` must be particular to everything that decides the run's course."""
        self.files, self.folder, self.reporter = files, folder, reporter
        self.saved = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self.saved >= SECONDS_BETWEEN

    def save(self, state: dict[str, Any]) -> None:
        try:
            with self.files.replacing(f"{self.folder}/latest.pt") as file:
                torch.save(state, file)
        except (GptclfError, OSError, RuntimeError) as error:
            self.reporter.say(f"Could not save a checkpoint: {error}")
        self.saved = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        try:
            with self.files.reading(f"{self.folder}/latest.pt") as file:
                # weights_only reads tensors and plain values, and runs no code.
                return dict(torch.load(file, "cpu", weights_only=True))
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError, RuntimeError, EOFError, pickle.UnpicklingError:
            self.reporter.say("The last checkpoint is damaged, so training starts afresh")
            return None

    def clear(self) -> None:
        with suppress(GptclfError, OSError):
            self.files.delete(self.folder)


class BestCheckpoint:
    """Keeps the epoch with the lowest validation loss, among those that did not forget.

    With no validation rows, the last epoch wins. If every epoch forgot, the best is kept, for the
    user who then chooses to route. It never sees a test row.
    """

    def __init__(self, loop: Loop, rows: Tensor, targets: Tensor) -> None:
        self.loop, self.classifier, self.rows, self.targets = loop, loop.classifier, rows, targets
        self.usual = (
            torch.tensor(USUAL_WEIGHTS).to(targets.device) if loop.classifier.ngram_head else None
        )
        self.epochs: list[Epoch] = []
        self.own_losses: list[float] = []  # of `out_head` alone, after each epoch
        self.chosen_epoch = 0
        self.weights: dict[str, Tensor] = {}  # that epoch's
        self.scales = self.bias = torch.empty(0)  # which calibrate its heads
        self.penalty = 0.0  # of `pool_head`
        self.logits = torch.empty(0)  # what those weights make of the validation rows

    def consider(self, train_loss: float, forgetting: Forgetting | None = None) -> Epoch:
        """Score the classifier as it stands, and remember it if it is the best so far."""
        task, prior = self.classifier.task, self.loop.prior
        heads = self._logits_by_head(self.rows)
        known = task.is_known(self.targets)
        found = calibrate(Examples(heads[known], self.targets[known]), task, prior, self.usual)
        bias = found.bias + task.rare_class_offsets(self.loop.targets)
        logits = found.weights @ heads + bias
        right = task.is_right(logits, self.targets)
        epoch = Epoch(
            train_loss=train_loss,
            validation_loss=found.loss if known.any() else None,
            validation_accuracy=int(right.sum()) / len(right) if len(right) else None,
            forgetting=forgetting,
        )
        self.epochs.append(epoch)
        if known.any():
            alone = Examples(heads[known, :1], self.targets[known])
            self.own_losses.append(calibrate(alone, task, prior).loss)
        if self._rank(epoch) <= min(map(self._rank, self.epochs)):
            self.chosen_epoch, self.logits = len(self.epochs), logits
            self.scales, self.bias = found.weights, bias
            self.weights.clear()  # first, so that there are never two copies
            for name, tensor in self.classifier.state_dict().items():
                self.weights[name] = tensor.clone()
        return epoch

    def has_stalled(self) -> bool:
        """Return whether the validation loss has stopped falling, as rank 0 sees it.

        It is that of `out_head` alone, whose gains do not show while it trails `pool_head`.
        """
        patience = math.ceil(PATIENCE_STEPS / self.loop.steps_per_epoch)
        earlier, recent = self.own_losses[:-patience], self.own_losses[-patience:]
        stalled = torch.tensor([bool(earlier) and min(recent) > (1 - MIN_GAIN) * min(earlier)])
        self.loop.workers.broadcast([stalled])
        return bool(stalled)

    @contextmanager
    def keeping_confidence(self, rows: Tensor) -> Iterator[None]:
        """Let the best weights learn on, and then calibrate them to be as sure of these rows.

        More steps make a head surer, and no held-out row may be left to show by how much.
        """
        self.put_back()
        task, device = self.classifier.task, self.targets.device
        scales, bias = self.scales.to(device), self.bias.to(device)
        before = scales @ self._logits_by_head(rows)
        yield
        taught = Examples(self._logits_by_head(rows), task.activate(before + bias))
        self.scales, self.bias, _ = calibrate(taught, task, bias, scales)
        self.calibrate()

    def put_back(self) -> None:
        """Give the classifier rank 0's best weights, as they were in training."""
        self.classifier.load_state_dict(self.weights)
        self.loop.workers.broadcast(self.classifier.state_dict().values())

    @torch.no_grad()
    def calibrate(self) -> None:
        """Work the calibration into the classifier's heads."""
        classifier = self.classifier.eval()
        heads = filter(None, [classifier.out_head, classifier.pool_head, classifier.ngram_head])
        for head, scale in zip(heads, self.scales.tolist(), strict=True):
            for parameter in head.parameters():
                parameter.mul_(scale)
        classifier.out_head.bias.add_(self.bias.to(self.targets.device))
        self.loop.workers.broadcast(classifier.state_dict().values())

    def state(self) -> dict[str, Any]:
        epochs = [epoch.model_dump() for epoch in self.epochs]
        return {"epochs": epochs} | {name: getattr(self, name) for name in _SAVED}

    def restore(self, state: dict[str, Any]) -> None:
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        for name in _SAVED:
            setattr(self, name, state[name])

    def _rank(self, epoch: Epoch) -> tuple[bool, float]:
        forgot = epoch.forgetting is not None and epoch.forgetting.blocks
        return forgot and self.loop.settings.on_forgetting == "block", epoch.validation_loss or 0

    @torch.no_grad()
    def _logits_by_head(self, rows: Tensor) -> Tensor:
        """Return [rows, heads, classes]."""
        classifier, cache = self.classifier, self.loop.cache

        def on_the_base(activations: Activations) -> Tensor:
            heads = [classifier(cache.backbone, activations)]
            if classifier.pool_head:
                heads.append(classifier.pool_head(activations.pooled))
            return torch.stack(heads, 1)

        logits = cache.map(on_the_base, rows)
        if classifier.ngram_head:
            logits = torch.cat([logits, classifier.ngram_head(cache.texts_of(rows))[:, None]], 1)
        return logits
