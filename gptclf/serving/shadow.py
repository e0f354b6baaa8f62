"""Scores a shadow beside the live version, and counts how often the two disagree."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import Future

from gptclf.inference.engine import Output
from gptclf.inference.scheduler import Ask, Scheduler
from gptclf.serving.answer import Answer
from gptclf.serving.catalog import Served
from gptclf.serving.drift import DriftCounts
from gptclf.serving.metrics import Traffic

# A shadow that needs a pass of its own scores so many of a request's texts, and then rests so
# many times as long as that took.
SAMPLE_SIZE, REST_FACTOR = 4, 9


def shares_pass(live: Served, shadow: Served) -> bool:
    """Return whether the shadow is only one more row in the live version's pass."""
    ours, theirs = live.classifier, shadow.classifier
    return (
        live.engine is shadow.engine
        and not (ours.method.tunes_body or theirs.method.tunes_body)
        and (live.columns, ours.spec.encoding) == (shadow.columns, theirs.spec.encoding)
        and all(depth in theirs.exits for depth in ours.exits)  # or it would prolong the pass
    )


class Shadows:
    def __init__(self, scheduler: Scheduler, traffic: Traffic, drift: DriftCounts) -> None:
        self.scheduler, self.traffic, self.drift = scheduler, traffic, drift
        self._rested: float | None = 0.0  # from when another sample may run. None while one does

    def compare(self, live: Sequence[Answer], shadowed: Sequence[Answer]) -> None:
        """They agree if they choose the same classes, under whatever names, or both abstain."""
        pairs = [(one, other) for one, other in zip(live, shadowed, strict=True) if other.probs]
        if pairs:
            shadow = pairs[0][1].served
            agreed = sum(
                {shadow.renamed.get(label, label) for label in one.chosen} == set(other.chosen)
                for one, other in pairs
            )
            self.traffic.count_trial(shadow, "agreed", agreed)
            self.traffic.count_trial(shadow, "disagreed", len(pairs) - agreed)
            self.drift.count(other for _, other in pairs)

    def score_later(self, shadow: Served, live: Sequence[Answer], asks: Sequence[Ask]) -> None:
        """Score a sample of the texts, which no request waits for."""
        places = [at for at, ask in enumerate(asks) if ask.tokens and live[at].probs]
        started = time.monotonic()
        due = self._rested is not None and started >= self._rested
        sample = random.sample(places, min(len(places), SAMPLE_SIZE)) if due else []

        def finish(future: Future[list[Output]]) -> None:
            now = time.monotonic()
            self._rested = now + REST_FACTOR * (now - started)
            if future.exception():
                self.traffic.count_trial(shadow, "failed", len(sample))
            else:
                answers = [Answer.of(shadow, output) for output in future.result()]
                self.compare([live[at] for at in sample], answers)

        if sample:
            future = self.scheduler.classify([asks[at] for at in sample], uncounted=len(sample))
            self._rested = None
            future.add_done_callback(finish)
        self.traffic.count_trial(shadow, "skipped", len(places) - len(sample))
