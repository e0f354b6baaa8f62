"""The training loop. A method only decides which of a classifier's parameters are trainable."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.backends import DTYPES, upload
from gptclf.choices import MethodName
from gptclf.classifiers.activations import Activations, Needs, compute_activations
from gptclf.classifiers.base import Classifier, TunedBody
from gptclf.data.general import Exchange
from gptclf.errors import GptclfError
from gptclf.inference.engine import Engine
from gptclf.inference.generation import prompt_tokens
from gptclf.model.batch import Tokens, in_batches
from gptclf.model.checkpoint import Base
from gptclf.model.config import ModelConfig
from gptclf.model.encoders import After
from gptclf.progress import Reporter
from gptclf.records.classifier import METHODS
from gptclf.records.training import Settings
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.distributed import WorkerGroup

# Of a nat of drift for each token, against a nat of the task's loss for each row.
MIX_WEIGHT = 10.0
MAX_MIX_TOKENS = 256  # of an instruction and its reply. A longer one keeps its start
_MIX_TOKENS_PER_BATCH = 512  # each of which has a row of logits


def as_tokens(exchange: Exchange, base: Base) -> list[int]:
    tokenizer, reply = base.tokenizer, exchange.reply
    if not tokenizer.chat_template:
        reply = f" {reply}\n{exchange.roles[0]}:"
    after: After = "nothing" if tokenizer.chat_template else "text"
    tokens = prompt_tokens(tokenizer, exchange) + tokenizer.encode(reply, after)
    return tokens[: min(MAX_MIX_TOKENS, base.model.config.context)]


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
        weight = engine.base.model.out_head.weight.float()
        self.head = engine.backend.frozen_linear(weight - weight.mean(0), None, None, engine.dtype)

    def backward(self, step: int, workers: WorkerGroup) -> None:
        """Add the gradient of the worker's shard of this step's rows."""
        turns = workers.shard(torch.arange(self.rows_per_step) + step * self.rows_per_step)
        texts = [self.texts[self.order[turn % len(self.order)]] for turn in turns.tolist()]
        for batch in in_batches(texts, _MIX_TOKENS_PER_BATCH):
            drift = self._drift([texts[at] for at in batch])
            (MIX_WEIGHT * drift * len(batch) / self.rows_per_step).backward()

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


WARM_UP = 0.06  # of all steps, if the learning rate then falls linearly to zero
STEADY_WARM_UP = 0.25  # of an epoch, if it then stays, and the weights are averaged
AVERAGING_POWER = 3  # step n counts as n to this power, so the average follows the last fifth
LABEL_SMOOTHING = 0.05
MAX_GRADIENT_NORM = 1.0
SORTED_TOGETHER = 4  # batches
MAX_GRAPHED_TOKENS = 4096  # a larger step keeps a GPU busy without a graph


def step_bytes(model: ModelConfig, method: MethodName, dtype: torch.dtype) -> int:
    """Return about how much a step holds for each token of its texts, until its backward pass."""
    if not METHODS[method].tunes_body:  # the upper half's keys and values, as read and as laid out
        return model.kv_size * dtype.itemsize if method == "readout" else 1
    mlp = (4 if model.gated_mlp else 2) * model.mlp_width
    one_block = 4 * 4 * model.width + (mlp + 5 * model.heads * model.head_size) * dtype.itemsize
    return one_block * (1 if method == "last-block" else model.layers)


class Loop:
    """The `targets` are those of the cache's first rows. It trains on all of them, or on `rows`."""

    def __init__(
        self,
        classifier: Classifier,
        cache: ActivationCache,
        targets: Tensor,
        settings: Settings,
        reporter: Reporter,
        mix: Mix | None = None,
        rows: Tensor | None = None,
    ) -> None:
        self.rows = torch.arange(len(targets)) if rows is None else rows
        self.classifier, self.cache, self.targets, self.mix = classifier, cache, targets, mix
        self.settings, self.reporter = settings, reporter
        self.workers, self.backend = cache.workers, cache.backend
        self.prior = classifier.task.prior(targets)
        self.trainable = [p for p in classifier.parameters() if p.requires_grad]
        head = list(classifier.out_head.parameters())
        others = [p for p in self.trainable if all(p is not own for own in head)]
        groups = [{"params": head}, {"params": others}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        self.average = [p.detach().clone() for p in self.trainable if settings.averages]
        self.steps_per_epoch = math.ceil(len(self.rows) / settings.batch_size)
        self.steps_done = 0
        self.losses = torch.zeros(settings.epochs, device=targets.device)  # summed over rows
        dtype = DTYPES[self.backend.training_precision]
        per_token = step_bytes(cache.backbone.config, classifier.spec.method, dtype)
        self.micro_batch_tokens = self.backend.activation_budget() / per_token
        if classifier.needs.hidden_at == 0:
            self.micro_batch_tokens = min(self.micro_batch_tokens, self.backend.tokens_per_batch)
        # A graph adds to gradients that stay in place, and an all-reduce would replace them.
        self._graphed = self.backend.graphed(self._backward) if self.workers.size == 1 else None

    def steps(self, title: str = "Epoch") -> Iterator[float | None]:
        """Yield after each step: the epoch's mean loss if it has just ended, and else None."""
        epochs, per_epoch = self.settings.epochs, self.steps_per_epoch
        for epoch in range(self.steps_done // per_epoch, epochs):
            batches = self._batches(epoch)
            self.classifier.train()
            for done in range(self.steps_done % per_epoch + 1, per_epoch + 1):
                self.losses[epoch] += self._step(batches[done - 1])
                self.reporter.progress(f"{title} {epoch + 1}/{epochs}", done, per_epoch)
                if done % 50 == 0:  # not more often, because looking waits for a GPU's queued work
                    self._require_finite(epoch, [self.losses])
                if done < per_epoch:
                    yield None
            self._require_finite(epoch, [self.losses, *self.trainable])
            self.classifier.eval()
            yield self.losses[epoch].item() / len(self.rows)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the classifier have the average of its weights, if that is being kept."""
        self.swap_average()
        yield
        self.swap_average()

    def state(self) -> dict[str, Any]:
        """Return all that `restore` needs for the run to go on as if it had never stopped."""
        return {
            "done": self.steps_done,
            "losses": self.losses,
            "weights": self.classifier.state_dict(),
            "average": self.average,
            "optimizer": self.optimizer.state_dict(),
            "random": self.backend.rng_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.steps_done = state["done"]
        self.losses.copy_(state["losses"])
        self.classifier.load_state_dict(state["weights"])
        for own, saved in zip(self.average, state["average"], strict=True):
            own.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.backend.set_rng_state(state["random"])

    def swap_average(self) -> None:
        """The weights stay where they are in memory, as a CUDA graph needs."""
        for at, average in enumerate(self.average):
            weight = self.trainable[at].detach()
            self.average[at] = weight.clone()
            weight.copy_(average)

    def _batches(self, epoch: int) -> list[Tensor]:
        """Return the worker's shard of each batch, in random order.

        A few batches' rows are sorted by length together, to pad attention less. It is only a few,
        because where length goes with the label, a batch of one length would be of one class.
        """
        shuffle = torch.Generator().manual_seed(self.settings.seed + epoch * 2**32)
        order = self.rows[torch.randperm(len(self.rows), generator=shuffle)]
        drawn = self.workers.shard(order).tensor_split(self.steps_per_epoch)
        batches: list[Tensor] = []
        for start in range(0, len(drawn), SORTED_TOGETHER):
            few = drawn[start : start + SORTED_TOGETHER]
            rows = sorted(torch.cat(few).tolist(), key=lambda row: len(self.cache.texts[row]))
            batches += torch.tensor(rows, dtype=torch.long).tensor_split(len(few))
        return [batches[at] for at in torch.randperm(len(batches), generator=shuffle).tolist()]

    def _step(self, batch: Tensor) -> Tensor:
        loss = self.workers.all_reduce(self._accumulate_gradients(batch), self.trainable)
        nn.utils.clip_grad_norm_(self.trainable, MAX_GRADIENT_NORM, foreach=True)
        rates = self.settings.head_lr, self.settings.lr
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * self._share_of_rate()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self._graphed is None)
        self.steps_done += 1
        if self.average:
            share = (AVERAGING_POWER + 1) / (AVERAGING_POWER + self.steps_done)
            torch._foreach_lerp_(self.average, [p.detach() for p in self.trainable], share)
        return loss

    def _share_of_rate(self) -> float:
        steps, done = self.settings.epochs * self.steps_per_epoch, self.steps_done
        if self.settings.averages:
            return min((done + 1) / math.ceil(STEADY_WARM_UP * self.steps_per_epoch), 1)
        warm_up = math.ceil(WARM_UP * steps)
        return min((done + 1) / warm_up, (steps - done) / (steps - warm_up + 1))

    def _accumulate_gradients(self, batch: Tensor) -> Tensor:
        """Return the batch's loss. If memory runs out, start again with smaller micro-batches."""
        while True:
            micro_batches = self.cache.batches(batch, self.micro_batch_tokens)
            try:
                loss = sum(map(self._micro_step, micro_batches), self.losses.new_zeros(()))
                if self.mix:
                    self.mix.backward(self.steps_done, self.workers)
                return loss
            except torch.OutOfMemoryError:
                if len(micro_batches) == len(batch):
                    options = "--mix or --max-tokens" if self.mix else "--max-tokens"
                    raise GptclfError(
                        f"the GPU has no memory for even one text: lower {options}, or choose a "
                        "smaller base or method"
                    ) from None
            self._graphed = None  # whose memory is needed now
            self.optimizer.zero_grad()
            self.micro_batch_tokens = max(self._cells(x) for x in micro_batches if len(x) > 1) // 2
            self.reporter.say(
                f"Out of GPU memory: each step now takes passes of {self.micro_batch_tokens:,} "
                "tokens, with the same batch size"
            )

    def _micro_step(self, rows: Tensor) -> Tensor:
        activations, targets = (
            self.cache.read(rows),
            self.targets[upload(rows, self.targets.device)],
        )
        if self._graphed and len(activations.batch.tokens) <= MAX_GRAPHED_TOKENS:
            return self._graphed(activations.padded(), targets)
        return self._backward(activations, targets)

    def _backward(self, activations: Activations, targets: Tensor) -> Tensor:
        logits = self.classifier(self.cache.backbone, activations) + self.prior
        loss = self.classifier.task.loss(logits, targets, LABEL_SMOOTHING)
        (loss * self.steps_per_epoch / len(self.rows)).backward()  # the mean over a usual batch
        return loss.detach()

    def _cells(self, rows: Tensor) -> int:
        return len(rows) * max(len(self.cache.texts[row]) for row in rows.tolist())

    def _require_finite(self, epoch: int, tensors: list[Tensor]) -> None:
        if not all(tensor.norm().isfinite() for tensor in tensors):
            raise GptclfError(
                f"training diverged in epoch {epoch + 1}: try an --lr below {self.settings.lr:g}"
            )
