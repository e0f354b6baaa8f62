"""How often the drift alerts' test fires, by chance and on a real shift, for simulated versions.

python benchmarks/serving/drift_odds.py

Each trial draws a version's validation rows and one window of texts, and applies the arithmetic
of monitoring/alerts.yaml. An alert must also last two hours, so it fires by chance less than this.
"""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

TRIALS = 5000
STANDARD_ERRORS, MIN_COUNT, NOVELTY_LIMIT, LABEL_LIMIT = 3, 5, 0.05, 0.15
MOVED, AUROC = 0.2, 0.92  # the share of the texts that shifts, and how well novelty finds them
SIZES = [(rows, texts) for rows in (30, 100, 300, 1000, 5000) for texts in (100, 1000, 10_000)]

type Shares = NDArray[np.float64]
draw = np.random.default_rng(0).multinomial


def shifts(reference: Shares, rows: int, found: Shares, texts: int) -> Shares:
    rise, pooled = found - reference, (found * texts + reference * rows) / (texts + rows)
    error = np.sqrt(pooled * (1 - pooled) * (1 / texts + 1 / rows))
    return np.where((rise > STANDARD_ERRORS * error) & (found * texts >= MIN_COUNT), rise, 0)


def novelty(rows: int, texts: int, moved: float) -> float:
    """The scores of known and of unknown texts are taken to be normal, with equal spread."""
    normal, tails = NormalDist(), np.array([0.01, 0.1, 1])
    distance = 2**0.5 * normal.inv_cdf(AUROC)
    unknown = np.array([*(normal.cdf(normal.inv_cdf(tail) + distance) for tail in tails[:2]), 1])

    def sample(shares: Shares, size: int) -> Shares:
        return draw(size, np.diff(shares, prepend=0), TRIALS).cumsum(1)[:, :2] / size

    found = sample((1 - moved) * tails + moved * unknown, texts)
    return float(np.mean(shifts(sample(tails, rows), rows, found, texts).max(1) > NOVELTY_LIMIT))


def labels(rows: int, texts: int, moved: float, classes: int) -> float:
    """The classes are equally common, and then one of them gains the share `moved`."""
    even = np.full(classes, 1 / classes)
    changed = even + np.array([moved, *[-moved / (classes - 1)] * (classes - 1)])
    found = draw(texts, changed, TRIALS) / texts
    total = shifts(draw(rows, even, TRIALS) / rows, rows, found, texts).sum(1)
    return float(np.mean(total > LABEL_LIMIT))


def main() -> None:
    print("Each pair is by chance, and with a fifth of the texts shifted.")
    print("rows  texts  novelty, and labels with 2, 10, 77 and 500 classes")
    for rows, texts in SIZES:
        pairs = [[novelty(rows, texts, moved) for moved in (0, MOVED)]]
        pairs += [[labels(rows, texts, m, n) for m in (0, MOVED)] for n in (2, 10, 77, 500)]
        print(f"{rows:>4} {texts:>6}", *(f"{quiet:7.2%} {fires:5.0%} " for quiet, fires in pairs))


if __name__ == "__main__":
    main()
