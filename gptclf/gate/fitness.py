"""Question 3: is the classifier fit to replace the live one?

All of it is worked out from predictions. `gptclf.stages.gate` runs the models that make them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gptclf.classifiers.tasks import Task, task_of
from gptclf.data.corrections import Corrected
from gptclf.data.profile import match_spellings
from gptclf.data.renaming import new_names
from gptclf.errors import listed
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.gate import (
    Comparison,
    Fitness,
    PairedTest,
    ReportedRow,
    Requirement,
)
from gptclf.records.training import Evaluation, Prediction, Scores

MAX_SHOWN = 25  # rows of each kind
MIN_ROWS = 20  # on which two versions are compared
# The chance of refusing an equal candidate: half for all rows together, half for the classes.
ALPHA = 0.05
# A loss that is certain but smaller than these is what another seed gives.
SMALLEST_OVERALL_LOSS, SMALLEST_CLASS_LOSS = 0.01, 0.10

Pair = tuple[Prediction, Prediction]  # the candidate's and the live version's, for one row


@dataclass(frozen=True)
class LiveVersion:
    """The live version, and its answers for rows that it did not train on."""

    number: int
    spec: ClassifierSpec | None = None  # None if it cannot be read
    predictions: Sequence[Prediction] = ()
    obstacle: str | None = None  # why it has not answered every row


@dataclass(frozen=True)
class FitnessInputs:
    spec: ClassifierSpec
    evaluation: Evaluation
    predictions: Sequence[Prediction]  # for rows that the candidate did not train on
    minimums: Mapping[str, float] = field(default_factory=dict)
    pinned: Sequence[Prediction] = ()
    live_version: LiveVersion | None = None
    texts: Mapping[str, str] = field(default_factory=dict)  # that may be shown, by hash
    rename: Mapping[str, str] = field(default_factory=dict)
    corrected: Corrected = field(default_factory=dict)
    corrections: Sequence[Prediction] = ()  # none if their texts are gone

    def reported(self, ours: Prediction, theirs: Prediction | None = None) -> ReportedRow:
        return ReportedRow(
            row=ours.row,
            text=self.texts.get(ours.row),
            labels=list(ours.labels),
            candidate=list(ours.chosen),
            confidence=ours.confidence,
            live=list(theirs.chosen) if theirs else None,
        )


def is_it_fit(inputs: FitnessInputs) -> Fitness:
    scores, task, reasons = inputs.evaluation, task_of(inputs.spec), []
    held_out = scores.held_out or scores.test or scores.validation
    guessing = _guessing(held_out, task)
    if guessing.found is None:
        reasons.append("no row is held out, so it cannot be shown to be better than guessing")
    elif not guessing.met:
        reasons.append(
            f"it is no better than guessing from class frequencies: its macro-F1 may be as low as "
            f"{guessing.found:.3f}, and guessing gives {guessing.needed:.3f}"
        )
    minimums = list(_minimums(inputs.minimums, scores.test, inputs.spec.labels))
    if missed := [_miss(minimum) for minimum in minimums if not minimum.met]:
        reasons.append(f"it misses a minimum: {listed(missed)}")
    wrong = [inputs.reported(pinned) for pinned in inputs.pinned if not pinned.right]
    if wrong:
        reasons.append(f"it gets {len(wrong)} of {len(inputs.pinned)} pinned examples wrong")
    comparison = _compare(inputs, inputs.live_version, reasons) if inputs.live_version else None

    tested = [one for one in inputs.predictions if one.split == "test"]
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    if task.exclusive:
        for one in tested:
            confusion[one.labels[0]][one.chosen[0]] += 1
    mistakes = sorted((one for one in tested if not one.right), key=lambda one: -one.confidence)
    unlearned = [inputs.reported(one) for one in inputs.corrections if not one.right]
    return Fitness(
        status="failed" if reasons else "passed",
        reasons=reasons,
        guessing=guessing,
        minimums=minimums,
        pinned=len(inputs.pinned),
        pinned_wrong=wrong,
        corrections=len(inputs.corrections),
        corrections_wrong=sorted(unlearned, key=lambda row: -row.confidence),
        comparison=comparison,
        confusion={label: dict(counts) for label, counts in confusion.items()},
        mistakes=[inputs.reported(one) for one in mistakes[:MAX_SHOWN]],
    )


def sign_test(lost: int, won: int) -> float:
    """McNemar's exact test, one-sided: the chance of so few wins in so many tosses of a coin."""
    flips = lost + won
    ways = math.lgamma(flips + 1) - flips * math.log(2)
    terms = (ways - math.lgamma(k + 1) - math.lgamma(flips - k + 1) for k in range(won + 1))
    return min(1.0, sum(map(math.exp, terms)))


def _guessing(scores: Scores | None, task: Task) -> Requirement:
    """Go by macro-F1: where one class is most rows, a useful classifier can trail in accuracy."""
    name = "macro-F1 above guessing"
    if scores is None:
        return Requirement(name=name, needed=0, found=None, met=False)
    shares = [own.rows / scores.rows for own in scores.classes.values()]
    blind = sum(map(task.guessing_f1, shares)) / max(len(shares), 1)
    lowest = scores.macro_f1_interval[0]
    return Requirement(name=name, needed=blind, found=lowest, met=lowest > blind + 1e-6)


def _minimums(
    minimums: Mapping[str, float], test: Scores | None, labels: Sequence[str]
) -> Iterator[Requirement]:
    for key, needed in minimums.items():
        score, _, label = key.partition(":")
        found: dict[str, float | None] = {}
        if score in ("accuracy", "macro_f1"):
            found[key] = getattr(test, score, None)
        else:
            for each in [label] if label else labels:
                own = test.classes.get(each) if test else None
                found[f"{score}:{each}"] = getattr(own, score) if own and own.rows else None
        for name, value in found.items():
            met = value is not None and value >= needed - 1e-6  # F1 is worked out in fp32
            yield Requirement(name=name, needed=needed, found=value, met=met)


def _miss(minimum: Requirement) -> str:
    found = "has no test row" if minimum.found is None else f"is {minimum.found:.4f}"
    return f"{minimum.name} {found} and must reach {minimum.needed:g}"


def _compare(inputs: FitnessInputs, live_version: LiveVersion, reasons: list[str]) -> Comparison:
    """Compare the two versions row by row, and add to `reasons` whatever refuses the candidate."""
    spec, live = inputs.spec, f"the live version {live_version.number}"
    live_spec = live_version.spec or spec
    names = new_names(live_spec.labels, inputs.rename)
    matched = match_spellings(names.values(), spec.labels)
    spelled = {old: matched[new] for old, new in names.items()}  # their labels, in our words
    renamed = {old: spelled[old] for old, new in names.items() if old != new}
    shared = set(spelled.values()) & set(spec.labels)
    added = [label for label in spec.labels if label not in shared]
    dropped = [label for label in live_spec.labels if spelled[label] not in shared]
    if dropped:
        reasons.append(f"it lacks classes that {live} has: {listed(list(map(repr, dropped)))}")
    # Only a version that was prepared before this one went live can differ so.
    respelled = [
        f"{new!r} for {old!r}" for old, new in spelled.items() if new != renamed.get(old, old)
    ]
    if respelled:
        reasons.append(
            f"clients of {live} would get labels in another letter case ({listed(respelled)}): "
            "train it again with `gptclf run`, which takes the live version's spelling"
        )
    exclusive = task_of(spec).exclusive and task_of(live_spec).exclusive
    answers = {one.row: one for one in inputs.predictions}
    theirs = {one.row: one for one in live_version.predictions}
    pairs: list[Pair] = []
    withdrawn: list[Prediction] = []  # the live version's, for rows that became corrections
    for key, labels in (dict(inputs.corrected) | {k: v.labels for k, v in answers.items()}).items():
        # Rows of a new class are left out: the live version's sure losses there would hide others.
        if key in theirs and (not exclusive or labels[0] in shared):
            chosen = tuple(dict.fromkeys(spelled[label] for label in theirs[key].chosen))
            old = theirs[key]._replace(labels=labels, chosen=chosen)
            if key in answers:
                pairs.append((answers[key], old))
            else:
                withdrawn.append(old)
    changes = Comparison(
        live=live_version.number,
        status="not compared",
        added=added,
        dropped=dropped,
        renamed=renamed,
    )
    if len(pairs) < MIN_ROWS:
        why = f" ({live_version.obstacle})" if live_version.obstacle else ""
        reasons.append(
            f"it was not compared with {live}: that needs {MIN_ROWS} rows that neither trained "
            f"on, of classes that both have, and there are {len(pairs)}{why}"
        )
        return changes

    overall, classes, too_small = _paired_tests(pairs, withdrawn, shared, exclusive)
    worse = [found for found in (overall, *classes) if found.worse]
    if worse:
        where = [
            ("overall" if c.label is None else f"on {c.label!r}")
            + f" ({c.lost} lost and {c.won} won, of {c.rows:,} rows)"
            for c in worse
        ]
        reasons.append(f"it is worse than {live} {listed(where)}")
    blamed = {found.label for found in worse}
    pairs.sort(key=lambda pair: (blamed.isdisjoint(pair[0].labels), -pair[0].confidence))
    lost: list[ReportedRow] = []
    won: list[ReportedRow] = []
    for ours, old in pairs:
        if (right := _is_right(ours, shared, exclusive)) != _is_right(old, shared, exclusive):
            (won if right else lost).append(inputs.reported(ours, old))
    return Comparison(
        live=live_version.number,
        status="failed" if worse or dropped or respelled else "passed",
        overall=overall,
        classes=classes,
        too_small=too_small,
        added=added,
        dropped=dropped,
        renamed=renamed,
        flipped=lost[:MAX_SHOWN] + won[:MAX_SHOWN],
    )


def _paired_tests(
    pairs: Sequence[Pair], withdrawn: Sequence[Prediction], shared: Collection[str], exclusive: bool
) -> tuple[PairedTest, list[PairedTest], list[str]]:
    """Return the overall test, each class's (worst first), and the classes too small for one.

    A class is judged by its own rows. Among several labels, by its false alarms too, or a mere
    shift of its threshold would count as a loss.
    """
    rows = Counter(label for ours, _ in pairs for label in ours.labels if label in shared)
    flips: Counter[tuple[str | None, bool]] = Counter()  # (a class, whether the candidate won)
    for ours, theirs in pairs:
        right = _is_right(ours, shared, exclusive)
        if right != _is_right(theirs, shared, exclusive):
            flips[None, right] += 1
        for label in set(ours.chosen) ^ set(theirs.chosen):
            if label in ours.labels or not exclusive:
                flips[label, (label in ours.chosen) == (label in ours.labels)] += 1
    remaining = _mistakes([theirs for _, theirs in pairs], shared, exclusive)
    corrected = _mistakes(withdrawn, shared, exclusive)

    def test(label: str | None, size: int, tests: int, smallest: float) -> PairedTest:
        lost, won = flips[label, False], flips[label, True]
        credited = _credit(corrected[label], won, remaining[label])
        p_value = min(1.0, sign_test(lost, won + credited) * tests)  # Bonferroni's correction
        worse = p_value <= ALPHA and (lost - won - credited) / size >= smallest
        return PairedTest(
            label=label,
            rows=size,
            lost=lost,
            won=won,
            credited=credited,
            p_value=p_value,
            worse=worse,
        )

    tests = 2 * len(rows)
    classes = [test(label, size, tests, SMALLEST_CLASS_LOSS) for label, size in rows.items()]
    classes.sort(key=lambda found: (not found.worse, (found.won - found.lost) / found.rows))
    too_small = [label for label in shared if sign_test(rows[label], 0) * tests > ALPHA]
    return test(None, len(pairs), 2, SMALLEST_OVERALL_LOSS), classes, sorted(too_small)


def _mistakes(
    answers: Sequence[Prediction], shared: Collection[str], exclusive: bool
) -> Counter[str | None]:
    """Count them as `_paired_tests` counts wins: for each class, and under None for all rows."""
    counts: Counter[str | None] = Counter()
    for one in answers:
        if not _is_right(one, shared, exclusive):
            counts.update([None, *(one.labels if exclusive else set(one.labels) ^ set(one.chosen))])
    return counts


def _credit(corrected: int, won: int, remaining: int) -> int:
    """Estimate how many of the live version's `corrected` mistakes the candidate would have won.

    People correct the rows that the live version got wrong, and only such rows can be won. To
    leave them out would refuse an equal candidate, and to count them, once learned, would pass a
    worse one. So they count at the rate at which the `remaining` mistakes were `won`. That is
    Laplace's estimate plus one standard error, and a half if no mistake remains.
    """
    return round(corrected * min((won + math.sqrt(won) + 1) / (remaining + 2), 1))


def _is_right(prediction: Prediction, shared: Collection[str], exclusive: bool) -> bool:
    """Among several labels, one that the other version lacks counts neither way."""
    wrong = set(prediction.labels) ^ set(prediction.chosen)
    return not wrong if exclusive else wrong.isdisjoint(shared)
