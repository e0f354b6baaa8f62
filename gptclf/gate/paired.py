"""Whether a candidate is worse than the live version, by the rows on which the two disagree."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from gptclf.gate.report import Contrast
from gptclf.records.training import Prediction

FEWEST_ROWS = 20
# The chance of refusing an equal candidate: half for all rows together, half for the classes.
ALPHA = 0.05
# A loss that is certain but smaller than these is what another seed gives.
SMALLEST_OVERALL_LOSS, SMALLEST_CLASS_LOSS = 0.01, 0.10

Pair = tuple[Prediction, Prediction]  # the candidate's and the live version's, for one row


def sign_test(lost: int, won: int) -> float:
    """McNemar's exact test, one-sided: the chance of so few wins in so many tosses of a coin."""
    flips = lost + won
    ways = math.lgamma(flips + 1) - flips * math.log(2)
    terms = (ways - math.lgamma(k + 1) - math.lgamma(flips - k + 1) for k in range(won + 1))
    return min(1.0, sum(map(math.exp, terms)))


def is_right(prediction: Prediction, shared: Collection[str], exclusive: bool) -> bool:
    """Among several labels, one that the other version lacks counts neither way."""
    wrong = set(prediction.labels) ^ set(prediction.chosen)
    return not wrong if exclusive else wrong.isdisjoint(shared)


def contrasts(
    pairs: Sequence[Pair], shared: Collection[str], exclusive: bool
) -> tuple[Contrast, list[Contrast], list[str]]:
    """Overall, for each class with the worst first, and the classes too small to show a loss.

    A class is judged by its own rows. Among several labels, by its false alarms too, or a mere
    shift of its threshold would count as a loss.
    """
    rows = Counter(label for ours, _ in pairs for label in ours.labels if label in shared)
    flips: Counter[tuple[str | None, bool]] = Counter()  # (a class, whether the candidate won)
    for ours, theirs in pairs:
        right = is_right(ours, shared, exclusive)
        if right != is_right(theirs, shared, exclusive):
            flips[None, right] += 1
        for label in set(ours.chosen) ^ set(theirs.chosen):
            if label in ours.labels or not exclusive:
                flips[label, (label in ours.chosen) == (label in ours.labels)] += 1

    def contrast(label: str | None, size: int, tests: int, smallest: float) -> Contrast:
        lost, won = flips[label, False], flips[label, True]
        p_value = min(1.0, sign_test(lost, won) * tests)  # Bonferroni's correction
        worse = p_value <= ALPHA and (lost - won) / size >= smallest
        return Contrast(label=label, rows=size, lost=lost, won=won, p_value=p_value, worse=worse)

    tests = 2 * len(rows)
    classes = [contrast(label, size, tests, SMALLEST_CLASS_LOSS) for label, size in rows.items()]
    classes.sort(key=lambda found: (not found.worse, (found.won - found.lost) / found.rows))
    too_small = [label for label in shared if sign_test(rows[label], 0) * tests > ALPHA]
    return contrast(None, len(pairs), 2, SMALLEST_OVERALL_LOSS), classes, sorted(too_small)
