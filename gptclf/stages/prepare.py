"""The first stage: read the data, swap the base's head, choose a device, and store a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

import torch

from gptclf.backends import choose_device
from gptclf.classifiers import swap_head
from gptclf.data.corrections import Corrected, as_stored, recovered
from gptclf.data.dataset import Dataset, build_dataset, labels_in
from gptclf.data.general import read_general
from gptclf.data.renaming import new_names, renamed_classes, renamed_rows
from gptclf.data.unlabelled import descriptions_of
from gptclf.errors import InputError
from gptclf.gate.baseline import baseline_for
from gptclf.gate.noise import with_noise
from gptclf.gate.suite import Suite, store_suite
from gptclf.inference.engine import Engine
from gptclf.inference.load import store_base
from gptclf.model.checkpoint import Base, load_base
from gptclf.model.gpt import GPT
from gptclf.model.hub import locate_base
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import METHODS
from gptclf.records.config import STANDARD_INPUT, RunConfig, store_location
from gptclf.records.data import Assignments, Split
from gptclf.records.gate import BaseRef
from gptclf.records.version import Plan
from gptclf.stages.inputs import (
    Given,
    Inheritance,
    inherit,
    is_gone,
    name_of,
    named_columns,
    read_splits,
)
from gptclf.store.store import Store, Version
from gptclf.training.finetune import make_settings, make_spec
from gptclf.training.memory import require_room


class Prepared(NamedTuple):
    store: Store
    version: Version
    dataset: Dataset
    base: Base


def prepare(
    config: RunConfig,
    reporter: Reporter = SILENT,
    given: Given | None = None,
    *,
    trains_here: bool = False,
) -> Prepared:
    """Add a new version with its plan. `given` has any splits that are in memory already.

    If this process also `trains_here`, a run that cannot fit in memory is refused at once.
    """
    # Read everything that the user gave, so that bad data is refused before the base is fetched.
    config = inherit(config, reporter)
    inheritance = Inheritance.of(config)
    files = read_splits(config, given)
    pinned_file = inheritance.read_pinned(files.get("train"))
    found = labels_in(chain(*(file.rows for file in files.values())))
    inheritance.check_rename(found.union(config.labels or ()))
    suite, added_cases = inheritance.suite(reporter)
    store = Store.open(store_location(config.store), create=True)
    name = name_of(config)
    earlier = store.earlier_splits(name)
    corrected_before = inheritance.corrected()
    dataset = _dataset(
        config, files, earlier, corrected_before, inheritance.labels, config.wants_few_shot
    )
    dataset = with_general(dataset, config, suite, reporter)
    _require_a_row_for_each_worker(config, len(dataset.splits["train"]) + len(dataset.unlabelled))
    dataset = replace(dataset, labels=inheritance.class_order(dataset.labels))
    minimums = inheritance.minimums(dataset.labels)
    pinned = inheritance.pinned(pinned_file, dataset.labels)
    if config.data is None and not config.unlabelled:
        reporter.say("No DATA: using the built-in sample, model-written and model-labelled")
    for note in dataset.notes:
        reporter.say(note)
    if pinned_file:
        reporter.say(pinned_file.summary)
    corrected = as_stored(dataset.corrections)
    if dropped := len(corrected_before.keys() - corrected.keys()):
        reporter.say(f"{dropped:,} corrections of version {config.live_version} no longer apply")

    # Choose CUDA if there is one, or else the CPU, and load the GPT there.
    device = choose_device(config.device)
    base = inheritance.base(device)
    if trains_here:
        require_room(
            base or locate_base(config.base, weights=False), config, dataset, device, reporter
        )
    base = base or load_base(locate_base(config.base), device)

    # Swap its head: `out_head` becomes a Linear from its width to the classes.
    # The meta device builds only the shapes. Fine-tuning makes the same call for real weights.
    spec = make_spec(config, base, dataset)
    with torch.device("meta"):
        head = swap_head(GPT(base.model.config), spec).out_head
    reporter.say(
        f"Base {config.base} ({base.hash[:12]}), with a new out_head: "
        f"Linear({head.in_features}, {head.out_features})"
    )

    # Get the base's replies before any training. Weights that can forget face a wider suite.
    if tunes_body := METHODS[config.method].tunes_body:
        suite = suite.widened(chat=bool(base.tokenizer.chat_template))
    baseline = baseline_for(Engine(base, device), config.base, suite, store.baselines(), reporter)
    if tunes_body:
        baseline = with_noise(base, suite, baseline, reporter)

    # Store all that the later stages need.
    columns = named_columns(files.get("train") or files["unlabelled"])
    store_base(store, base)
    store_suite(store, suite)
    plan = Plan(
        created=datetime.now(UTC),
        settings=config.given(),
        inherited=config.inherited,
        files={split: file.hash for split, file in files.items()},
        base=BaseRef(id=config.base, hash=base.hash),
        suite=suite.hash,
        added_cases=added_cases,
        baseline=store.add_baseline(baseline),
        spec=spec,
        columns=columns.model_copy(update={"label_separator": config.label_separator}),
        minimums=minimums,
        pinned=store.add_pinned(pinned) if pinned else None,
    )
    # Cross-validated rows have answers from fits that never saw them, so any split may take them.
    placed = dataset.splits | {"train": []} if dataset.cross_validated else dataset.splits
    assignments = Assignments.of(placed, earlier).model_copy(update={"corrected": corrected})
    version = store.add_version(name, plan, assignments)
    return Prepared(store, version, dataset, base)


def reread(version: Version) -> Dataset:
    """Read the rows that a version was prepared with. The store holds only their hashes."""
    plan = version.plan()
    config = plan.config
    corrections = None if config.is_inherited("corrections") else config.corrections
    places = config.data, config.validation, config.test, config.unlabelled, corrections
    if STANDARD_INPUT in places:
        raise InputError(f"the rows of {version} came from a pipe or from Python, and are gone")
    files = read_splits(config)
    if changed := [key for key, file in files.items() if file.hash != plan.files.get(key)]:
        raise InputError(
            f"the {changed[0]} file has changed since {version} was prepared: prepare again"
        )
    stored, labels = version.assignments(), plan.spec.labels
    few_shot = plan.spec.method == "few-shot"
    dataset = _dataset(config, files, stored.splits(), stored.corrected, labels, few_shot)
    return replace(dataset, labels=labels)


def with_general(dataset: Dataset, config: RunConfig, suite: Suite, reporter: Reporter) -> Dataset:
    """Add the general instructions to mix in, if the run asks for any."""
    if not (config.mix or config.mix_data):
        return dataset
    place = config.mix_data
    if is_gone(config, "mix_data"):
        raise InputError(
            f"the inherited mix_data, {place}, is gone, and the store keeps no copy: "
            "give --mix-data FILE, or --reset mix-data"
        )
    encoding = None if config.is_inherited("encoding") else config.encoding
    return replace(dataset, general=read_general(place, encoding, suite.cases, reporter))


def _dataset(
    config: RunConfig,
    files: Given,
    earlier: Mapping[str, Split],
    corrected: Corrected,
    known: Sequence[str],
    few_shot: bool | None,
) -> Dataset:
    """`corrected` stands in for an inherited file of corrections that is gone."""
    if config.corrections and "corrections" not in files:
        files = {**files, "corrections": recovered(corrected, files.values())}
    if rename := config.rename:
        files = {
            k: replace(file, rows=renamed_rows(file.rows, rename)) for k, file in files.items()
        }
    named = renamed_classes(config.labels or (), rename)
    dataset = build_dataset(files, earlier, config.seed, known, named, few_shot)
    return _with_descriptions(dataset, config)


def _with_descriptions(dataset: Dataset, config: RunConfig) -> Dataset:
    inherited, taught = config.is_inherited("descriptions"), labels_in(dataset.splits["train"])
    if config.descriptions and not (dataset.few_shot or inherited):
        raise InputError("only the method few-shot has a use for --description")
    names = new_names(config.descriptions, config.rename)
    given = {names[label]: words for label, words in config.descriptions.items()}
    found = descriptions_of(given, dataset.labels, taught, inherited=inherited)
    return replace(dataset, descriptions=found)


def _require_a_row_for_each_worker(config: RunConfig, rows: int) -> None:
    batch = min(rows, make_settings(config, rows).batch_size)
    if config.workers > batch:
        raise InputError(f"a batch has {batch} rows, too few for {config.workers} workers to share")
