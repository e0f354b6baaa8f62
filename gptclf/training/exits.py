"""Gives a trained classifier those early exits at which validation rows lose nothing."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from gptclf.model.exits import Exit
from gptclf.model.frozen import EMBEDDINGS, Frozen
from gptclf.model.spec import EarlyExit
from gptclf.model.untouched import Untouched
from gptclf.training.cache import FrozenWork
from gptclf.training.convex import Judged, blend, fit_pool_head, standardising
from gptclf.training.targets import prior_logits, rare_class_lift

MOST_CHANGED = 0.003  # of all answers, by one exit
# 88% and 73% sure, so that the doubtful texts get the best probabilities.
LEAST_FIRST_LEAD, LEAST_LATER_LEAD = 2.0, 1.0
LEAST_LEAVING = 0.25  # of the texts that reach an exit. With fewer, it does not suit the task
ENOUGH_LEAVING = 0.5  # at the first exit. Later ones would then save little
FAMILIAR = 0.97  # of the judges are within an exit's reach
JUDGES_WANTED = 700
MOST_ROWS_FOR_LATER_EXITS = 4000  # their features take a pass


class ExitFitter:
    """`targets` has the training rows of `work` and then its validation rows.

    Every worker of the team takes part, and ends with the leader's exits.
    """

    def __init__(
        self, classifier: Untouched, work: FrozenWork, targets: Tensor, logits: Tensor
    ) -> None:
        """`logits` are the whole classifier's, for the validation rows."""
        self.classifier, self.work, self.targets = classifier, work, targets
        self.final = logits
        self.trained = len(targets) - len(logits)
        self.validation = torch.arange(self.trained, len(targets))
        self.open = torch.ones_like(logits[:, 0])  # the share of each answer that no exit has given
        self.given = torch.zeros_like(logits)

    def fit(self, rows: Tensor) -> Tensor:
        """To these training rows, in random order. Gives the validation rows' logits as served."""
        work, layers = self.work, self.classifier.spec.depth
        borrowed = self._borrowed(rows)
        if _allowed_changes(len(borrowed) + len(self.validation)) < 0:
            return self.final
        embedded = FrozenWork(work.trunk, work.texts, EMBEDDINGS, rows[:0], work.team)
        fitted = rows[~torch.isin(rows, borrowed)].sort().values
        both = torch.cat([fitted, borrowed, self.validation])
        order = both.argsort()
        features = embedded.map(lambda frozen: frozen.pooled, both[order])[order.argsort()]
        self._try(0, features, self.targets[fitted], borrowed)

        depths = sorted({layers // 2, layers * 2 // 3} - {0})
        left = sum(one.leaving for one in self.classifier.spec.exits)
        if depths and left < ENOUGH_LEAVING and _allowed_changes(len(self.validation)) >= 0:
            self._try_later(depths, rows[:MOST_ROWS_FOR_LATER_EXITS].sort().values)
        return self.given + self.open[:, None] * self.final

    def _try_later(self, depths: Sequence[int], fitted: Tensor) -> None:
        """These learn the classifier's own probabilities, and so agree with it more often."""
        classifier, work = self.classifier, self.work

        def read(frozen: Frozen) -> Tensor:
            *early, last = classifier.exit_features(
                work.trunk, frozen, [*depths, classifier.spec.depth]
            )
            logits = classifier.logits(last[:, -classifier.width :], frozen.pooled)
            return torch.cat([*early, logits.softmax(1)], 1)

        sizes = [classifier.new_exit(depth, 0).head.in_features for depth in depths]
        found = work.map(read, torch.cat([fitted, self.validation]))
        *features, probs = found.split([*sizes, self.final.shape[1]], 1)
        for depth, own in zip(depths, features, strict=True):
            self._try(depth, own, probs[: len(fitted)], fitted[:0])

    def _borrowed(self, rows: Tensor) -> Tensor:
        """Where validation rows are few, some training rows judge the first exit too.

        That exit has not seen them, and it must match their labels, which is the stricter test.
        """
        wanted = min(max(JUDGES_WANTED - len(self.validation), 0), len(rows) // 3)
        texts = [tuple(text) for text in self.work.texts[: self.trained]] if wanted else []
        counts = Counter(texts)
        single = [row for row in rows.tolist() if wanted and counts[texts[row]] == 1]
        return rows.new_tensor(single[:wanted])

    def _try(self, depth: int, features: Tensor, taught: Tensor, borrowed: Tensor) -> None:
        """`features` are those of the rows `taught`, the borrowed ones, and the validation rows."""
        judges = torch.cat([borrowed, self.validation])
        classifier, team = self.classifier, self.work.team
        own = classifier.new_exit(depth, 0).to(features.device)
        train, held_out = features.split([len(taught), len(judges)])
        truth, needed = self.targets[judges], features.new_full([1], torch.inf)
        if team.leads:
            self._fit_head(own, Judged(train, taught), Judged(held_out, truth))
            _fit_reach(own, train, held_out)
            final = torch.cat([self.targets[borrowed].float(), self.final]).argmax(1)
            reaching = torch.cat([self.open.new_ones(len(borrowed)), self.open]) > 0
            logits = own.head(held_out)[reaching]
            answers = logits.argmax(1), final[reaching]
            leads = own.lead(logits).masked_fill(own.distance(held_out)[reaching] >= 1, -torch.inf)
            least = LEAST_LATER_LEAD if depth else LEAST_FIRST_LEAD
            needed[0] = needed_lead(leads, answers, truth[reaching], len(judges), least)
        team.follow([needed, *own.state_dict().values()])
        if needed.isinf():
            return
        own.needed = float(needed)
        logits, shares = own(held_out[len(borrowed) :])
        team.follow([logits, shares])
        leaving = ((self.open > 0) & (shares == 1)).float().mean()
        self.given += (self.open * shares)[:, None] * logits
        self.open *= 1 - shares
        classifier.exits[str(depth)] = own.eval()
        added = EarlyExit(depth=depth, lead=own.needed, leaving=float(leaving))
        exits = (*classifier.spec.exits, added)
        classifier.spec = classifier.spec.model_copy(update={"exits": exits})

    def _fit_head(self, own: Exit, train: Judged, judges: Judged) -> None:
        """As `pool_head` is fitted, calibrated and lifted."""
        targets = self.targets[: self.trained]
        prior = prior_logits(targets, multi_label=False)
        copies = (Judged(side.values.clone(), side.targets) for side in (train, judges))
        fit_pool_head(own.head, next(copies), next(copies), prior, False, self.work.trunk.precision)
        found = blend(Judged(own.head(judges.values)[:, None], judges.targets), prior, False)
        own.head.weight *= found.weights
        own.head.bias.mul_(found.weights).add_(found.bias + rare_class_lift(targets))
        own.lift = -(targets.float().mean(0) * targets.shape[1]).clamp(1e-6, 1).log()


def _fit_reach(own: Exit, train: Tensor, judges: Tensor) -> None:
    spread, own.centre = standardising(train)
    own.scale = 1 / spread
    own.scale /= own.distance(judges).quantile(FAMILIAR).clamp_min(1e-3)


def needed_lead(
    leads: Tensor, answers: Sequence[Tensor], truth: Tensor, rows: int, least: float
) -> float:
    """The lowest at which few answers change and no fewer are right. Infinite if too few leave.

    `answers` are the exit's and the whole classifier's, for those of the `rows` that reach it.
    """
    leads, order = leads.sort(descending=True)
    early, final = (own[order] for own in answers)
    lost = truth[order, final].long() - truth[order, early].long()
    few = (early != final).cumsum(0) <= _allowed_changes(rows)
    leaving = (few & (lost.cumsum(0) <= 0) & (leads >= least)).nonzero()
    if not len(leaving) or leaving[-1] + 1 < LEAST_LEAVING * len(leads):
        return torch.inf
    return float(leads[leaving[-1]])


def _allowed_changes(rows: int) -> float:
    """One more is taken to change, which makes the share hold for new texts of the same kind."""
    return MOST_CHANGED * (rows + 1) - 1
