"""How well predicted labels match true ones."""

from collections import Counter
from collections.abc import Sequence

from gptclf.training.records import ClassScores, Scores


def score(pairs: Sequence[tuple[str, str]]) -> Scores | None:
    """Each pair is a true label and a predicted one."""
    if not pairs:
        return None
    true = Counter(label for label, _ in pairs)
    predicted = Counter(guess for _, guess in pairs)
    right = Counter(label for label, guess in pairs if label == guess)
    classes = {
        label: ClassScores(
            rows=true[label],
            precision=right[label] / max(predicted[label], 1),
            recall=right[label] / max(true[label], 1),
            f1=2 * right[label] / (true[label] + predicted[label]),
        )
        for label in sorted(true | predicted)
    }
    return Scores(
        rows=len(pairs),
        accuracy=right.total() / len(pairs),
        macro_f1=sum(scores.f1 for scores in classes.values()) / len(classes),
        classes=classes,
    )
