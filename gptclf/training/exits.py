"""Gives a trained classifier those early exits that are shown to cost almost no accuracy.

Some validation rows are reserved before training, and choose nothing. An exit is fitted to training
rows, and its threshold is chosen on the other validation rows. It stays only if the reserved rows
then bound the loss of accuracy, with 95% confidence, below the run's `max_exit_cost`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptclf.backends import DTYPES
from gptclf.classifiers.activations import EMBEDDINGS, Activations
from gptclf.classifiers.base import FrozenBody
from gptclf.classifiers.early_exit import Exit
from gptclf.model.batch import Tokens
from gptclf.records.classifier import EarlyExit
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.linear_fits import Examples, calibrate, fit_linear_head, standardising

RISK = 0.05  # of keeping exits that cost more than is allowed
MIN_CHOOSING_ROWS = 500  # validation rows that are never reserved
# An exit must be 88% and 73% sure, so that the doubtful texts get the best probabilities.
MIN_FIRST_MARGIN, MIN_LATER_MARGIN = 2.0, 1.0
MIN_LEAVING = 0.25  # of the texts that reach an exit. With fewer, it does not suit the task
ENOUGH_LEAVING = 0.5  # at the first exit. Later ones would then save little
FAMILIAR = 0.97  # of the validation rows lie within an exit's limit on distance
MAX_ROWS_FOR_LATER_EXITS = 4000  # their features take a pass


class RowRoles(NamedTuple):
    """The part that each training and validation row plays in a run."""

    train: Tensor
    validation: Tensor  # which are either of the next two
    choosing: Tensor  # they choose the epoch, the calibration and the exits' thresholds
    reserved: Tensor
    fitting: Tensor  # a random sample of `train`, for the linear heads
    judging: Tensor  # one of `choosing`, for the penalty of `pool_head`


def allowed_losses(rows: int, cost: float) -> int:
    """Return how many of the rows may be lost, if the true rate is to be shown below `cost`.

    This is Clopper and Pearson's bound. It is -1 if so few rows could not show that at all.
    """
    losses, chance = -1, 0.0
    while chance <= RISK:
        losses += 1
        ways = math.lgamma(rows + 1) - math.lgamma(losses + 1) - math.lgamma(rows - losses + 1)
        chance += math.exp(ways + losses * math.log(cost) + (rows - losses) * math.log1p(-cost))
    return losses - 1


def reserve_rows(texts: Sequence[Tokens], validation: Tensor, cost: float) -> Tensor:
    """Return half of the validation rows, or as many more as the bound needs, or else none.

    A text that recurs is not reserved, because it is no independent evidence.
    """
    needed = math.ceil(math.log(RISK) / math.log1p(-cost))
    wanted = max(needed, len(validation) // 2)
    if len(validation) < wanted + min(MIN_CHOOSING_ROWS, needed):
        return validation[:0]
    counts = Counter(map(tuple, texts))
    same_on_every_worker = torch.Generator().manual_seed(0)
    shuffled = validation[torch.randperm(len(validation), generator=same_on_every_worker)].tolist()
    single = [row for row in shuffled if counts[tuple(texts[row])] == 1][:wanted]
    return validation.new_tensor(sorted(single) if len(single) >= needed else [])


class ExitFitter:
    """Every worker takes part, and ends with the exits of rank 0."""

    def __init__(
        self,
        classifier: FrozenBody,
        cache: ActivationCache,
        targets: Tensor,
        rows: RowRoles,
        logits: Tensor,
    ) -> None:
        """`targets` is for all the rows of the cache, and `logits` for the choosing rows."""
        self.classifier, self.cache, self.targets, self.rows = classifier, cache, targets, rows
        self.answers = logits.argmax(1)
        self.staying = torch.ones_like(self.answers, dtype=torch.bool)  # past the exits so far
        self.changes_left = 0

    def fit(self, classify: Callable[[Tensor], Tensor], cost: float) -> None:
        """Add exits in order of depth, and stop at the first that the reserved rows refuse.

        `classify` gives rows' probabilities just as a server would, with the exits so far.
        """
        classifier, reserved = self.classifier, self.rows.reserved
        allowed = allowed_losses(len(reserved), cost)
        # The thresholds aim at half of the allowance, so that chance alone seldom refuses them.
        self.changes_left = allowed * len(self.rows.choosing) // len(reserved) // 2
        truth = self.targets[reserved].cpu()
        right_without_exits = classifier.task.is_right(classify(reserved), truth)
        for depth in self._add_exits():
            lost = right_without_exits & ~classifier.task.is_right(classify(reserved), truth)
            if lost.sum() > allowed:
                del classifier.exits[str(depth)]
                self._set_exits(classifier.spec.exits[:-1])
                return

    def _add_exits(self) -> Iterator[int]:
        """Yield the depth of each, once it has been added."""
        cache, rows, layers = self.cache, self.rows, self.classifier.spec.depth
        fitted = rows.fitting.sort().values
        source = ActivationCache(cache.backbone, cache.texts, EMBEDDINGS, fitted[:0], cache.workers)
        means = source.map(lambda found: found.pooled, torch.cat([fitted, rows.choosing]))
        if self._add(0, means, self.targets[fitted]):
            yield 0
        if sum(one.leaving for one in self.classifier.spec.exits) >= ENOUGH_LEAVING:
            return
        depths = sorted({layers // 2, layers * 2 // 3} - {0})
        fitted = rows.fitting[:MAX_ROWS_FOR_LATER_EXITS].sort().values
        *inputs, probs = self._later_inputs(depths, torch.cat([fitted, rows.choosing]))
        for depth, own in zip(depths, inputs, strict=True):
            # These learn the classifier's own probabilities, and so agree with it more often.
            if self._add(depth, own, probs[: len(fitted)]):
                yield depth

    def _later_inputs(self, depths: Sequence[int], rows: Tensor) -> Sequence[Tensor]:
        """Return the input of the exit at each depth, and then the classifier's probabilities."""
        classifier, all_depths = self.classifier, [*depths, self.classifier.spec.depth]

        def read(activations: Activations) -> Tensor:
            features = classifier.features(self.cache.backbone, activations, all_depths)
            inputs = [classifier.exit_input(features, depth) for depth in depths]
            return torch.cat([*inputs, classifier.feature_logits(features)], 1)

        sizes = [len(classifier.known_at(depth)) * classifier.width for depth in depths]
        *inputs, logits = self.cache.map(read, rows).split([*sizes, self.targets.shape[1]], 1)
        return [*inputs, classifier.add_ngrams(logits, self.cache.texts_of(rows)).softmax(1)]

    def _add(self, depth: int, inputs: Tensor, taught: Tensor) -> bool:
        """Add an exit if enough texts would leave. `inputs` starts with the rows taught."""
        workers, head = self.cache.workers, self.classifier.new_exit(depth, 0).to(inputs.device)
        train, held_out = inputs.split([len(taught), len(self.answers)])
        needed = inputs.new_full([1], torch.inf)
        if workers.is_rank_zero:
            self._fit_head(head, Examples(train, taught), held_out)
            logits = head.head(held_out)
            margins = head.margin(logits).masked_fill(head.distance(held_out) >= 1, -torch.inf)
            changed = logits.argmax(1) != self.answers
            lowest = MIN_LATER_MARGIN if depth else MIN_FIRST_MARGIN
            needed[0] = needed_margin(
                margins[self.staying], changed[self.staying], self.changes_left, lowest
            )
        workers.broadcast([needed, *head.state_dict().values()])
        if needed.isinf():
            return False
        head.needed_margin = float(needed)
        logits, shares = head(held_out)
        workers.broadcast([logits, shares])
        leaving = self.staying & (shares == 1)
        self.changes_left -= int((leaving & (logits.argmax(1) != self.answers)).sum())
        self.staying &= ~leaving
        self.classifier.exits[str(depth)] = head.eval()
        added = EarlyExit(depth=depth, margin=float(needed), leaving=float(leaving.float().mean()))
        self._set_exits((*self.classifier.spec.exits, added))
        return True

    def _set_exits(self, exits: tuple[EarlyExit, ...]) -> None:
        self.classifier.spec = self.classifier.spec.model_copy(update={"exits": exits})

    def _fit_head(self, head: Exit, train: Examples, held_out: Tensor) -> None:
        """Fit and calibrate it as `pool_head` is, and set its limit on distance."""
        task, targets = self.classifier.task, self.targets[self.rows.train]
        prior, truth = task.prior(targets), self.targets[self.rows.choosing]
        fit_linear_head(
            head.head,
            Examples(train.inputs.clone(), train.targets),
            Examples(held_out.clone(), truth),
            task,
            prior,
            DTYPES[self.cache.backend.training_precision],
        )
        found = calibrate(Examples(head.head(held_out)[:, None], truth), task, prior)
        head.head.weight *= found.weights
        head.head.bias.mul_(found.weights).add_(found.bias + task.rare_class_offsets(targets))
        head.lift = -(targets.float().mean(0) * targets.shape[1]).clamp(1e-6, 1).log()
        spread, head.centre = standardising(train.inputs)
        head.scale = 1 / spread
        head.scale /= head.distance(held_out).quantile(FAMILIAR).clamp_min(1e-3)


def needed_margin(margins: Tensor, changed: Tensor, max_changes: int, lowest: float) -> float:
    """Return the lowest margin at which few answers change, or infinity if too few would leave."""
    margins, order = margins.sort(descending=True)
    leaving = int(((changed[order].cumsum(0) <= max_changes) & (margins >= lowest)).sum())
    if not leaving or leaving < MIN_LEAVING * len(margins):
        return torch.inf
    return float(margins[leaving - 1])
