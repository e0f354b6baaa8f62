"""Question 3: is the classifier fit to replace the live one?"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gptclf.classifiers.base import Classifier
from gptclf.classifiers.tasks import Task, task_of
from gptclf.data.dataset import Dataset
from gptclf.errors import DamagedError, listed
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_for_inference, stored_base
from gptclf.progress import Reporter
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.data import SPLITS, Row, Split, as_lines, row_hash
from gptclf.records.gate import Comparison, Contrast, Fitness, Requirement, Shown
from gptclf.records.training import Evaluation, Prediction, Scores
from gptclf.records.version import Manifest
from gptclf.store.live import live
from gptclf.store.store import Store, Version
from gptclf.training.metrics import predictions

MAX_SHOWN = 25  # rows of each kind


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

    def shown(self, ours: Prediction, theirs: Prediction | None = None) -> Shown:
        return Shown(
            row=ours.row,
            text=self.texts.get(ours.row),
            labels=list(ours.labels),
            candidate=list(ours.chosen),
            confidence=ours.confidence,
            live=list(theirs.chosen) if theirs else None,
        )


def is_it_fit(evidence: FitnessInputs) -> Fitness:
    scores, task, reasons = evidence.evaluation, task_of(evidence.spec), []
    held_out = scores.held_out or scores.test or scores.validation
    guessing = _guessing(held_out, task)
    if guessing.found is None:
        reasons.append("no row is held out, so it cannot be shown to be better than guessing")
    elif not guessing.met:
        reasons.append(
            f"it is no better than guessing from class frequencies: its macro-F1 may be as low as "
            f"{guessing.found:.3f}, and guessing gives {guessing.needed:.3f}"
        )
    minimums = list(_minimums(evidence.minimums, scores.test, evidence.spec.labels))
    if missed := [_miss(minimum) for minimum in minimums if not minimum.met]:
        reasons.append(f"it misses a minimum: {listed(missed)}")
    wrong = [evidence.shown(pinned) for pinned in evidence.pinned if not pinned.right]
    if wrong:
        reasons.append(f"it gets {len(wrong)} of {len(evidence.pinned)} pinned examples wrong")
    comparison = (
        _compare(evidence, evidence.live_version, reasons) if evidence.live_version else None
    )

    tested = [one for one in evidence.predictions if one.split == "test"]
    confusion: dict[str, Counter[str]] = defaultdict(Counter)
    for one in tested if task.exclusive else ():
        confusion[one.labels[0]][one.chosen[0]] += 1
    mistakes = sorted((one for one in tested if not one.right), key=lambda one: -one.confidence)
    return Fitness(
        status="failed" if reasons else "passed",
        reasons=reasons,
        guessing=guessing,
        minimums=minimums,
        pinned=len(evidence.pinned),
        pinned_wrong=wrong,
        comparison=comparison,
        confusion={label: dict(counts) for label, counts in confusion.items()},
        mistakes=[evidence.shown(one) for one in mistakes[:MAX_SHOWN]],
    )


def _guessing(scores: Scores | None, task: Task) -> Requirement:
    """By macro-F1: where one class is most rows, a useful classifier can trail in accuracy."""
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


def _compare(evidence: FitnessInputs, live_version: LiveVersion, reasons: list[str]) -> Comparison:
    spec, live = evidence.spec, f"the live version {live_version.number}"
    known = (live_version.spec or spec).labels
    shared = set(known) & set(spec.labels)
    added = [label for label in spec.labels if label not in shared]
    dropped = [label for label in known if label not in shared]
    if dropped:
        reasons.append(f"it lacks classes that {live} has: {listed(list(map(repr, dropped)))}")
    exclusive = task_of(spec).exclusive and task_of(live_version.spec or spec).exclusive
    # The rows of a new class are left out: the live version's sure losses there would hide others.
    theirs = {one.row: one for one in live_version.predictions}
    pairs: list[Pair] = [
        (ours, theirs[key]._replace(labels=ours.labels))
        for key, ours in {one.row: one for one in evidence.predictions}.items()
        if key in theirs and (not exclusive or ours.labels[0] in shared)
    ]
    if len(pairs) < MIN_ROWS:
        why = f" ({live_version.obstacle})" if live_version.obstacle else ""
        reasons.append(
            f"it was not compared with {live}: that needs {MIN_ROWS} rows that neither trained "
            f"on, of classes that both have, and there are {len(pairs)}{why}"
        )
        return Comparison(
            live=live_version.number, status="not compared", added=added, dropped=dropped
        )

    overall, classes, too_small = contrasts(pairs, shared, exclusive)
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
    lost, won = (
        [
            evidence.shown(*pair)
            for pair in pairs
            if is_right(pair[winner], shared, exclusive)
            and not is_right(pair[1 - winner], shared, exclusive)
        ][:MAX_SHOWN]
        for winner in (1, 0)
    )
    return Comparison(
        live=live_version.number,
        status="failed" if worse or dropped else "passed",
        overall=overall,
        classes=classes,
        too_small=too_small,
        added=added,
        dropped=dropped,
        flipped=lost + won,
    )


MIN_ROWS = 20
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


def gather(
    store: Store,
    version: Version,
    manifest: Manifest,
    engine: Engine,
    candidate: Classifier,
    dataset: Dataset | None,
    reporter: Reporter,
) -> FitnessInputs:
    """`dataset` is None if the version's files can no longer be read as they were."""

    def answers(
        version: Version, manifest: Manifest, classifier: Classifier | None = None
    ) -> list[Prediction]:
        known = version.predictions(manifest)
        done = {one.row for one in known}.union(version.assignments().rows["train"])
        missing = {
            split: [r for key, r in held_out[split] if key not in done] for split in held_out
        }
        if not any(missing.values()):
            return known
        same = manifest.base.hash == engine.base.hash
        own = engine if same else Engine(stored_base(store, manifest.base), engine.device)
        classifier = classifier or load_for_inference(version, manifest, own)
        for split, rows in missing.items():
            known += classify_rows(own, classifier, rows, split, reporter)
        return known

    plan = version.plan()
    held_out = {
        split: [(row_hash(row.text), row) for row in dataset.splits[split]] if dataset else []
        for split in SPLITS[1:]
    }
    live_version = None
    if (pointer := live(store, version.name)) and pointer.version != version.number:
        try:
            other = store.version(version.name, pointer.version)
            theirs = other.manifest()
            obstacle = None if dataset else "the data files have changed or are gone"
            live_version = LiveVersion(other.number, theirs.spec, answers(other, theirs), obstacle)
        except DamagedError as error:
            live_version = LiveVersion(pointer.version, obstacle=str(error))
    pinned = store.pinned(plan.pinned).rows if plan.pinned else []
    texts = {key: as_lines(row.text) for rows in held_out.values() for key, row in rows}
    texts |= {row_hash(row.text): as_lines(row.text) for row in pinned}
    return FitnessInputs(
        spec=manifest.spec,
        evaluation=manifest.evaluation,
        predictions=answers(version, manifest, candidate),
        minimums=plan.minimums,
        pinned=classify_rows(engine, candidate, pinned, "test", reporter),
        live_version=live_version,
        texts=texts if plan.config.examples else {},
    )


def classify_rows(
    engine: Engine, classifier: Classifier, rows: Sequence[Row], split: Split, reporter: Reporter
) -> list[Prediction]:
    texts = [engine.encode(classifier, row.text).tokens for row in rows]
    return predictions(classifier.task, rows, engine.classify(classifier, texts, reporter), split)
