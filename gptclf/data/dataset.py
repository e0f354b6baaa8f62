"""The rows of one run, on their splits, with everything about them that a user should know."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from gptclf.data.general import Exchange
from gptclf.data.profile import count_conflicts, is_multi_label, match_spellings, respell, spellings
from gptclf.data.reader import Labelled
from gptclf.data.splits import MIN_TO_SPLIT, assign_splits
from gptclf.data.unlabelled import are_few, worth_guessing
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
    descriptions: Mapping[str, str] = field(default_factory=dict)  # of classes, for guessing


def build_dataset(
    files: Mapping[Source, Labelled],
    earlier: Mapping[str, Split],
    seed: int,
    known: Sequence[str] = (),
    named: Sequence[str] = (),
) -> Dataset:
    """A held-out split that has no file of its own is drawn from the training file.

    A label that is `known` in any letter case is spelled that way. The `named` classes need no
    labelled row.
    """
    notes = [file.summary for file in files.values()]
    named = list(match_spellings(named, known).values())
    given: dict[Split, list[Row]] = {split: files[split].rows for split in SPLITS if split in files}
    splits = _merge_spellings({"train": [], "validation": [], **given}, [*named, *known], notes)
    multi_label = is_multi_label(chain(*splits.values()))
    drawn = [split for split in SPLITS[1:] if split not in files]
    guesses = "unlabelled" in files and _can_guess(splits["train"], named, multi_label, notes)
    if guesses and "validation" in drawn:  # so few rows would choose the epoch by chance
        drawn.remove("validation")
    splits |= assign_splits(splits["train"], drawn, earlier, seed)
    labels = sorted(labels_in(splits["train"]).union(named))
    if len(labels) < 2:
        raise InputError(f"a classifier needs two classes, and the training rows have {labels}")
    unlabelled = []
    if guesses:  # the training file's own rows with no label count too
        bare = chain(*(files[key].unlabelled for key in files if key in ("train", "unlabelled")))
        unlabelled = worth_guessing(bare, chain(*splits.values()), len(labels), seed)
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
        if split in files and found.isdisjoint(labels):
            raise InputError(
                f"the {split} file's labels ({some(found)}) are not those of the training rows "
                f"({some(labels)})"
            )
        if unknown := found.difference(labels):
            notes.append(f"{split} rows count as wrong where no training row has their label: "
                         f"{some(unknown)}")  # fmt: skip
    sizes = Counter(label for row in splits["train"] for label in row.labels)
    if not unlabelled and (scarce := [label for label in labels if sizes[label] < 3]):
        notes.append(f"One or two training rows are too few to learn much from: {some(scarce)}")
    if unevaluated := set(labels) - labels_in(splits["test"]):
        is_drawn = "train" in files and "test" in drawn
        why = f" (a split needs {MIN_TO_SPLIT} distinct new texts)" if is_drawn else ""
        notes.append(f"Trained but unevaluated, with no test row{why}: {some(unevaluated)}")
    return Dataset(labels, multi_label, splits, notes + _repeats(splits), unlabelled=unlabelled)


def labels_in(rows: Iterable[Row]) -> set[str]:
    return {label for row in rows for label in row.labels}


def _can_guess(rows: list[Row], named: Sequence[str], multi_label: bool, notes: list[str]) -> bool:
    if multi_label:
        raise InputError("--unlabelled needs one label for each text, and some rows have several")
    taught = labels_in(rows)
    if are_few(len(rows), len(taught.union(named))):
        return True
    if not taught.issuperset(named):
        raise InputError("with so many labelled rows, each of --labels needs some of its own")
    notes.append("With so many labelled rows, the unlabelled texts are not used")
    return False


def _merge_spellings(
    splits: dict[Split, list[Row]], known: Sequence[str], notes: list[str]
) -> dict[Split, list[Row]]:
    usual = spellings(chain(*splits.values()), known)
    others = defaultdict(list)
    for typed, label in usual.items():
        if typed != label:
            others[label].append(typed)
    notes += [f"Read the label {some(typed)} as {label!r}" for label, typed in others.items()]
    return {split: respell(rows, usual) for split, rows in splits.items()}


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
