"""The suite's passages, scored in one teacher-forced pass, and the verdict on each slice."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from torch import Tensor
from torch.nn import functional as F

from gptclf.gate.suite import Passage, Suite
from gptclf.inference.engine import grouped
from gptclf.inference.generation import Generation
from gptclf.model.checkpoint import Base
from gptclf.records.gate import PassageScore, Slice

MATERIAL_RISE = 0.05  # of a slice's loss
STANDARD_ERRORS = 2.0
# A passage's loss is kept in parts of equal bytes, so that another tokenizer's can be compared.
PARTS = 12
_NOT_FINITE = 1e6  # stands for such a loss, since JSON has none


class ScoredPassage(Generation):
    """Reads a passage, and generates nothing. What does not fit the model is left out."""

    scores_prompt = True

    def __init__(self, model: Base, passage: Passage) -> None:
        tokenizer = model.tokenizer
        room = model.model.config.context - len(tokenizer.opening) - 1
        text = tokenizer.encode(passage.text, "text" if passage.context else "nothing")[:room]
        before = tokenizer.encode(passage.context)
        # It starts as a prompt would, and so a first token with nothing before it gets no score.
        tokens = [*tokenizer.opening, *before[max(len(before) + len(text) - room, 0) :], *text]
        super().__init__(tokenizer, tokens or [tokenizer.start], 1)
        self.passage, self.scored = passage, text[1:] if len(tokens) == len(text) else text
        self._losses: list[float] = []

    def score_prompt(self, start: int, logits: Tensor) -> None:
        following = logits.new_tensor(self.prompt[start + 1 : start + 1 + len(logits)]).long()
        losses = F.cross_entropy(logits, following, reduction="none")
        self._losses[start:] = losses.nan_to_num(_NOT_FINITE, _NOT_FINITE).tolist()

    def accept(self, logits: Tensor) -> None:
        self.finish_reason = "length"

    def losses(self) -> list[float]:
        """Return the nats of each part."""
        sizes = [len(self.tokenizer.bytes_of(token)) for token in self.scored]
        parts, total = [0.0] * PARTS, sum(sizes) + 1
        own = self._losses[len(self._losses) - len(sizes) :]
        for end, loss in zip(accumulate(sizes), own, strict=True):
            parts[PARTS * end // total] += loss
        return [round(part, 3) for part in parts]


def judge_slices(
    suite: Suite, before: Mapping[str, PassageScore], after: Sequence[ScoredPassage]
) -> dict[str, Slice]:
    by_slice = grouped(after, lambda one: suite.categories[one.passage.id])
    return {
        name: judge_slice([before[one.passage.id] for one in own], [one.losses() for one in own])
        for name, own in by_slice.items()
    }


def judge_slice(before: Sequence[PassageScore], after: Sequence[list[float]]) -> Slice:
    """It fails if its loss rises materially, and by more than its uncertainty and rounding."""
    old = [part for score in before for part in score.losses]
    new = [part for losses in after for part in losses]
    total = max(sum(old), 1e-3)
    rise = (sum(new) - sum(old)) / total
    residuals = [b - a - rise * a for a, b in zip(old, new, strict=True)]
    uncertainty = (
        STANDARD_ERRORS * math.hypot(*residuals) * (len(old) / (len(old) - 1)) ** 0.5 / total
    )
    rounded = zip(*(score.rounded for score in before), strict=True)
    rounding = max((abs(sum(losses) - sum(old)) / total for losses in rounded), default=0)
    failed = rise >= MATERIAL_RISE and rise > uncertainty + rounding
    failed = failed or max(new) >= _NOT_FINITE
    return Slice(rise=rise, uncertainty=uncertainty, rounding=rounding, failed=failed)
