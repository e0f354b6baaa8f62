"""The training loop. A method only decides which of a classifier's parameters are trainable."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gptclf.errors import GptclfError
from gptclf.model.classifier import Classifier
from gptclf.model.device import tuned, upload
from gptclf.model.frozen import Frozen
from gptclf.model.graphs import Graphs
from gptclf.model.packing import TOKENS_PER_PASS, Layout
from gptclf.model.tuned import Tuned
from gptclf.progress import Reporter
from gptclf.training.cache import FrozenWork
from gptclf.training.mix import Mix
from gptclf.training.records import Settings
from gptclf.training.targets import prior_logits, total_loss

WARM_UP = 0.06  # of all steps; the rate then falls linearly to zero
LABEL_SMOOTHING = 0.05
LARGEST_GRADIENT = 1.0
SORTED_TOGETHER = 4  # batches


class Loop:
    """Trains on the first rows of `work`, one for each of the `targets`."""

    def __init__(
        self,
        classifier: Classifier,
        work: FrozenWork,
        targets: Tensor,
        settings: Settings,
        reporter: Reporter,
        mix: Mix | None = None,
    ) -> None:
        self.classifier = classifier
        self.work = work
        self.team = work.team
        self.targets = targets
        self.settings = settings
        self.reporter = reporter
        self.mix = mix
        self.prior = prior_logits(targets, classifier.spec.multi_label)
        self.trainable = [p for p in classifier.parameters() if p.requires_grad]
        head = list(classifier.out_head.parameters())
        others = [p for p in self.trainable if all(p is not own for own in head)]
        groups = [{"params": head}, {"params": others}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        self.batches = math.ceil(len(targets) / settings.batch_size)
        self.done = 0  # steps
        self.losses = torch.zeros(settings.epochs, device=targets.device)  # summed over rows
        # A step is split into passes of this many tokens. Only a backward pass through every
        # block has activations that outgrow the memory budget.
        deep = classifier.needs.hidden_at == 0
        self.most_tokens = TOKENS_PER_PASS[work.trunk.device.type] if deep else math.inf
        # A graph adds to gradients that stay in place, and a team would replace them.
        graphed = tuned(work.trunk.device) and self.team.size == 1
        self._graphs = Graphs(self._padded_backward) if graphed else None

    def steps(self) -> Iterator[float | None]:
        """Yields after each step: the epoch's mean loss if it has just ended, and else None."""
        epochs = self.settings.epochs
        for epoch in range(self.done // self.batches, epochs):
            batches = self._batches(epoch)
            self.classifier.train()
            for done in range(self.done % self.batches + 1, self.batches + 1):
                self.losses[epoch] += self._step(batches[done - 1])
                self.reporter.progress(f"Epoch {epoch + 1}/{epochs}", done, self.batches)
                if done % 50 == 0:  # not more often: on a GPU, looking waits for the queued work
                    self._require_finite(epoch, self.losses)
                if done < self.batches:
                    yield None
            self._require_finite(epoch, self.losses, *self.trainable)
            self.classifier.eval()
            yield self.losses[epoch].item() / len(self.targets)

    def state(self) -> dict[str, Any]:
        """All that `restore` needs for the run to go on as if it had never stopped."""
        device = self.work.trunk.device
        return {
            "done": self.done,
            "losses": self.losses,
            "weights": self.classifier.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": (torch.cuda if device.type == "cuda" else torch).get_rng_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.losses.copy_(state["losses"])
        self.classifier.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        device = self.work.trunk.device
        (torch.cuda if device.type == "cuda" else torch).set_rng_state(state["random"])

    def _batches(self, epoch: int) -> list[Tensor]:
        """In random order. Each is cut from a few batches' rows by length, to pad attention less.

        Only a few: where length goes with the label, a batch of one length would be of one class.
        These are the worker's parts of the batches, so every step loads the workers evenly.
        """
        shuffle = torch.Generator().manual_seed(self.settings.seed + epoch * 2**32)
        order = torch.randperm(len(self.targets), generator=shuffle)
        drawn = self.team.own(order).tensor_split(self.batches)
        batches: list[Tensor] = []
        for start in range(0, len(drawn), SORTED_TOGETHER):
            few = drawn[start : start + SORTED_TOGETHER]
            rows = sorted(torch.cat(few).tolist(), key=lambda row: len(self.work.texts[row]))
            batches += torch.tensor(rows, dtype=torch.long).tensor_split(len(few))
        return [batches[at] for at in torch.randperm(len(batches), generator=shuffle).tolist()]

    def _step(self, batch: Tensor) -> Tensor:
        while True:
            groups = self.work.groups(batch, self.most_tokens)
            try:
                loss = sum(map(self._backward, groups), self.losses.new_zeros(()))
                if self.mix and isinstance(self.classifier, Tuned):
                    self.mix.backward(self.classifier, self.done, self.team)
                break
            except torch.OutOfMemoryError:
                if len(groups) == len(batch):
                    raise GptclfError(
                        "the GPU has no memory for even one text: lower --max-tokens, or choose "
                        "a smaller base or method"
                    ) from None
            self.optimizer.zero_grad(set_to_none=self._graphs is None)
            self._halve(groups)
        loss = self.team.add_up(loss, self.trainable)
        nn.utils.clip_grad_norm_(self.trainable, LARGEST_GRADIENT, foreach=True)
        steps = self.settings.epochs * self.batches
        warm_up = math.ceil(WARM_UP * steps)
        share = min((self.done + 1) / warm_up, (steps - self.done) / (steps - warm_up + 1))
        rates = self.settings.head_lr, self.settings.lr
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * share
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self._graphs is None)
        self.done += 1
        return loss

    def _backward(self, rows: Tensor) -> Tensor:
        frozen, targets = self.work.take(rows), self.targets[upload(rows, self.targets.device)]
        if self._graphs:
            return self._graphs(targets, *frozen.in_buckets())
        return self._plain_backward(targets, frozen)

    def _padded_backward(self, targets: Tensor, *fields: Tensor) -> Tensor:
        grid, lengths, tokens, *rest = fields
        layout = Layout(grid, lengths, len(tokens))
        return self._plain_backward(targets, Frozen(layout, tokens, *rest))

    def _plain_backward(self, targets: Tensor, frozen: Frozen) -> Tensor:
        logits = self.classifier(self.work.trunk, frozen) + self.prior
        multi_label = self.classifier.spec.multi_label
        loss = total_loss(logits, targets, multi_label, LABEL_SMOOTHING)
        (loss * self.batches / len(self.targets)).backward()  # over the rows of a mean batch
        return loss.detach()

    def _halve(self, groups: list[Tensor]) -> None:
        texts = self.work.texts
        largest = max(
            len(g) * max(len(texts[row]) for row in g.tolist()) for g in groups if len(g) > 1
        )
        self.most_tokens = largest // 2
        self.reporter.say(
            f"Out of GPU memory: each step now takes passes of {self.most_tokens:,} tokens, "
            "with the same batch size"
        )

    def _require_finite(self, epoch: int, *tensors: Tensor) -> None:
        if not all(tensor.norm().isfinite() for tensor in tensors):
            raise GptclfError(
                f"training diverged in epoch {epoch + 1}: try an --lr below {self.settings.lr:g}"
            )
