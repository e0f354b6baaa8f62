"""The first stage: read the data, load the base, and store all that the later stages need."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from gptclf.config import Device, RunConfig, store_location
from gptclf.data.dataset import Dataset, build_dataset
from gptclf.data.reader import SAMPLE, Labelled, read_labelled
from gptclf.data.splits import Assignments, Side
from gptclf.errors import InputError
from gptclf.gate.baseline import (
    Baseline,
    BaseRef,
    find_baseline,
    record_baseline,
    shipped_baselines,
)
from gptclf.gate.suite import BUILT_IN, Suite, load_suite
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import Base, load_base
from gptclf.model.device import choose_device, describe_device
from gptclf.model.hub import locate_base
from gptclf.model.swap import swap_head
from gptclf.progress import SILENT, Reporter
from gptclf.store.live import live
from gptclf.store.records import Plan
from gptclf.store.store import Store
from gptclf.store.version import Version
from gptclf.training.methods import make_spec


def record(
    base_id: str, base: Base, suite: Suite, device: Device, reporter: Reporter = SILENT
) -> Baseline:
    engine = Engine(base, choose_device(device))
    reporter.say(f"Recording the baseline of {base_id} on {describe_device(engine.device)}")
    return record_baseline(engine, base_id, suite, reporter)


def prepare(config: RunConfig, reporter: Reporter = SILENT) -> tuple[Store, Version, Dataset]:
    """Add a new version with its plan. Bad data is refused before the base is fetched."""
    files = _read_files(config)
    suite = load_suite(config.suite or BUILT_IN)
    store = Store.open(store_location(config.store), create=True)
    name = config.name or _default_name(config)
    previous = next(store.versions(name), None)
    earlier = previous.assignments().sides() if previous else {}
    dataset = build_dataset(files, earlier, config.seed)
    if config.name is None:
        _refuse_other_task(store, name, dataset.labels)
    if config.data is None:
        reporter.say("No DATA: using the built-in sample, model-written and model-labelled")
    for note in dataset.notes:
        reporter.say(note)

    base = load_base(locate_base(config.base))
    ref = BaseRef(id=config.base, hash=base.hash)
    spec = make_spec(config, base, dataset)
    head = swap_head(base.model, spec).out_head
    reporter.say(
        f"Base {ref.id} ({ref.hash[:12]}), with a new out_head: "
        f"Linear({head.in_features}, {head.out_features})"
    )

    baseline = find_baseline([*store.baselines(), *shipped_baselines()], ref, suite)
    if baseline is None:
        baseline = record(ref.id, base, suite, config.device, reporter)
    store.add_base(base)
    store.add_suite(suite)
    plan = Plan(
        created=datetime.now(UTC),
        config=config,
        files={side: file.hash for side, file in files.items()},
        base=ref,
        suite=suite.hash,
        baseline=store.add_baseline(baseline),
        spec=spec,
    )
    return store, store.add_version(name, plan, Assignments.of(dataset.sides, earlier)), dataset


def reread(version: Version) -> Dataset:
    """The rows that a version was prepared with. The store holds only their hashes."""
    plan = version.plan()
    files = _read_files(plan.config)
    if changed := [side for side, file in files.items() if file.hash != plan.files[side]]:
        raise InputError(
            f"the {changed[0]} file has changed since {version} was prepared: prepare again"
        )
    return build_dataset(files, version.assignments().sides(), plan.config.seed)


def _read_files(config: RunConfig) -> Mapping[Side, Labelled]:
    how = config.text_column, config.label_column, config.encoding, config.label_separator
    paths: dict[Side, Path | None] = {
        "train": config.data or SAMPLE,
        "validation": config.validation,
        "test": config.test,
    }
    return {side: read_labelled(path, *how) for side, path in paths.items() if path}


def _default_name(config: RunConfig) -> str:
    words = re.findall(r"[A-Za-z0-9_]+", (config.data or SAMPLE).stem)
    return "-".join(words).lstrip("_-")[:64] or "classifier"


def _refuse_other_task(store: Store, name: str, labels: list[str]) -> None:
    """Many tasks have a train.csv, and one must not replace another by accident."""
    pointer = live(store, name)
    if pointer and store.version(name, pointer.version).manifest().spec.labels != labels:
        raise InputError(
            f"the file's name gives the name {name!r}, whose live version has other labels. "
            f"Choose another --name, or give --name {name} to replace it"
        )
