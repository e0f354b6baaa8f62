"""The rows of one run, on their splits, with everything about them that a user should know."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from gptclf.data.corrections import latest, require_fit, without_corrected
from gptclf.data.few_rows import are_few, is_few_shot, to_cross_validate
from gptclf.data.general import Exchange
from gptclf.data.profile import count_conflicts, is_multi_label, match_spellings, respell, spellings
from gptclf.data.reader import Labelled
from gptclf.data.splits import MIN_TO_SPLIT, assign_splits
from gptclf.data.unlabelled import worth_guessing
from gptclf.errors import InputError, listed
from gptclf.records.data import SPLITS, Row, Source, Split, row_hash

MAX_CLASSES = 1000


@dataclass(frozen=True)
class Dataset:
    labels: list[str]  # in class order
    multi_label: bool
    splits: dict[Split, list[Row]]  # a held-out row's label may be missing from `labels`
    notes: list[str]
    general: Sequence[Exchange] = ()  # instructions to mix into training
    unlabelled: Sequence[str] = ()  # texts whose labels training is to guess
    descriptions: Mapping[str, str] = field(default_factory=dict)  # of classes, for `few-shot`
    few_shot: bool = False
    # The training rows, under the held-out split whose scores they join by cross-validation.
    cross_validated: Mapping[Split, list[Row]] = field(default_factory=dict)
    corrections: Sequence[Row] = ()  # which are among the training rows too

    def scored(self, split: Split) -> list[Row]:
        return self.splits[split] + self.cross_validated.get(split, [])


def build_dataset(
    files: Mapping[Source, Labelled],
    earlier: Mapping[str, Split],
    seed: int,
    known: Sequence[str] = (),
    named: Sequence[str] = (),
    few_shot: bool | None = False,
) -> Dataset:
    """A held-out split that has no file of its own is drawn from the training file.

    A label that is `known` in any letter case is spelled that way. The `named` classes need no
    labelled row. With `few_shot`, nothing is drawn. None chooses that if the rows are few.
    """
    notes = [file.summary for file in files.values()]
    named = list(match_spellings(named, known).values())
    given = _merge_spellings(files, [*named, *known], notes)
    splits = {split: given.get(split, []) for split in SPLITS}
    multi_label = any(files[split].multi_label for split in SPLITS if split in files)
    multi_label = multi_label or is_multi_label(chain(*splits.values()))
    corrected = latest(given.get("corrections", []))
    if corrections := list(corrected.values()):
        require_fit(corrections, labels_in(splits["train"]).union(named), multi_label)
        splits = without_corrected(splits, corrected, notes)
    learnable = splits["train"] + corrections
    classes = labels_in(learnable).union(named)
    few_shot = is_few_shot(learnable, classes, multi_label, few_shot)
    if "unlabelled" in files and not few_shot:
        _require_no_need_of_unlabelled(learnable, classes, multi_label)
        notes.append("With so many labelled rows, the unlabelled texts are not used")
    drawn = [] if few_shot else [split for split in SPLITS[1:] if split not in files]
    splits |= assign_splits(splits["train"], drawn, earlier, seed)
    splits["train"] += corrections
    labels = sorted(labels_in(splits["train"]).union(named))
    if len(labels) < 2:
        raise InputError(f"a classifier needs two classes, and the training rows have {labels}")
    unlabelled = _unlabelled(files, chain(*splits.values()), len(labels), seed) if few_shot else []
    texts = len({row.text for row in splits["train"]}) + len(unlabelled)
    if len(labels) > MAX_CLASSES or (not multi_label and len(labels) > max(20, texts * 0.9)):
        raise InputError(
            f"{len(labels):,} classes for {texts:,} training texts: is --label-column right? "
            f"Labels must repeat, and the limit is {MAX_CLASSES:,} classes"
        )
    notes.append(
        f"{len(labels)} classes{', multi-label' if multi_label else ''}; rows: "
        + ", ".join(f"{len(splits[s]):,} {s}" for s in SPLITS)
        + (f", {len(unlabelled):,} unlabelled" if unlabelled else "")
    )
    for split in SPLITS[1:]:
        found = labels_in(splits[split])
        if split in files and splits[split] and found.isdisjoint(labels):
            raise InputError(
                f"the {split} file's labels ({some(found)}) are not those of the training rows "
                f"({some(labels)})"
            )
        if unknown := found.difference(labels):
            notes.append(f"{split} rows count as wrong where no training row has their label: "
                         f"{some(unknown)}")  # fmt: skip
    sizes = Counter(label for row in splits["train"] for label in row.labels)
    if not few_shot and (scarce := [label for label in labels if sizes[label] < 3]):
        notes.append(f"One or two training rows are too few to learn much from: {some(scarce)}")
    cross_validated: dict[Split, list[Row]] = {}
    if few_shot and (rows := to_cross_validate(splits["train"])):
        cross_validated["validation" if "test" in files else "test"] = rows
    if unevaluated := set(labels) - labels_in(splits["test"] + cross_validated.get("test", [])):
        why = f" (a split needs {MIN_TO_SPLIT} distinct new texts)" if "test" in drawn else ""
        notes.append(f"Trained but unevaluated, with no test row{why}: {some(unevaluated)}")
    return Dataset(
        labels,
        multi_label,
        splits,
        notes + _repeats(splits),
        unlabelled=unlabelled,
        few_shot=few_shot,
        cross_validated=cross_validated,
        corrections=corrections,
    )


def labels_in(rows: Iterable[Row]) -> set[str]:
    return {label for row in rows for label in row.labels}


def _unlabelled(
    files: Mapping[Source, Labelled], labelled: Iterable[Row], classes: int, seed: int
) -> list[str]:
    """The training file's rows with no label count too. A few of those are only stray blanks."""
    bare = chain(*(files[key].unlabelled for key in files if key in ("train", "unlabelled")))
    try:
        return worth_guessing(bare, labelled, classes, seed)
    except InputError:
        if "unlabelled" in files:
            raise
        return []


def _require_no_need_of_unlabelled(rows: list[Row], classes: set[str], multi_label: bool) -> None:
    if multi_label:
        raise InputError("--unlabelled needs one label for each text, and some rows have several")
    if are_few(rows, classes):
        raise InputError(
            "only few-shot learns from unlabelled texts, and the run has settings of another "
            "method: give --method few-shot"
        )
    if labels_in(rows) != classes:
        raise InputError("with so many labelled rows, each of --labels needs some of its own")


def _merge_spellings(
    files: Mapping[Source, Labelled], known: Sequence[str], notes: list[str]
) -> dict[Source, list[Row]]:
    usual = spellings(chain(*(file.rows for file in files.values())), known)
    others = defaultdict(list)
    for typed, label in usual.items():
        if typed != label:
            others[label].append(typed)
    notes += [f"Read the label {some(typed)} as {label!r}" for label, typed in others.items()]
    return {source: respell(file.rows, usual) for source, file in files.items()}


def _repeats(splits: Mapping[Split, list[Row]]) -> list[str]:
    notes = []
    hashes = {split: [row_hash(row.text) for row in splits[split]] for split in SPLITS}
    trained = set(hashes["train"])
    for split in SPLITS[1:]:
        if count := sum(key in trained for key in hashes[split]):
            notes.append(f"{count:,} {split} rows also occur in training")
    if count := count_conflicts(chain(*hashes.values()), chain(*(splits[s] for s in SPLITS))):
        notes.append(f"{count:,} texts recur with different labels; all their rows are kept")
    return notes


def some(labels: Collection[str], most: int = 10) -> str:
    return listed([repr(label[:40]) for label in sorted(labels)], most)
