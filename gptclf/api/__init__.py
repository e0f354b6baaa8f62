"""What programs and notebooks call. The commands are a thin layer over it."""

# Some types are imported only for type checkers, and `inspect.signature` must work without them.
from __future__ import annotations

from collections.abc import Iterable
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from gptclf import job
from gptclf.api.given import (
    FILE_WITH_LABELS,
    Data,
    FilePath,
    may_be_texts,
    read_rows,
    read_unlabelled,
)
from gptclf.api.predictor import Predictor
from gptclf.choices import DEFAULT_BASE, Device, OnForgetting, Precision
from gptclf.data.reader import Labelled
from gptclf.errors import InputError
from gptclf.progress import Reporter, reporter_for
from gptclf.records.config import STANDARD_INPUT, Reading, RunConfig, load_config
from gptclf.records.data import Source
from gptclf.records.version import split_version
from gptclf.stages.inputs import inherit, noting_absent, split_columns
from gptclf.stages.predict import Scorer
from gptclf.store import live as log
from gptclf.store.store import Store

if TYPE_CHECKING:
    from gptclf.records.gate import GateReport
    from gptclf.stages.audit import AuditedRow


__all__ = ["Predictor", "audit", "load", "promote", "rollback", "run_gate", "train"]


def train(
    data: Data | None = None,
    labels: Iterable[Any] | None = None,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    corrections: Data | None = None,
    unlabelled: FilePath | Iterable[str] | None = None,
    config: FilePath | RunConfig | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
    **settings: object,
) -> job.Outcome:
    """Prepare, fine-tune, gate and promote, as `gptclf run` does. A refusal is no exception.

    The settings are the fields of RunConfig. They override those of `config`, a job file. With
    `unlabelled` texts, `labels` are the classes' names, unless `data` is bare texts.
    """
    if unlabelled is not None and labels is not None and not may_be_texts(data):
        settings["labels"], labels = labels if isinstance(labels, str) else list(labels), None
    if labels is not None and data is None:
        raise InputError("there are labels but no texts")
    if labels is not None and isinstance(data, str | PathLike):
        raise InputError(FILE_WITH_LABELS)
    values = {k: fspath(v) if isinstance(v, PathLike) else v for k, v in settings.items()}
    in_memory: dict[Source, Data] = {}
    sources: dict[Source, Data | None] = {
        "train": data,
        "validation": validation,
        "test": test,
        "corrections": corrections,
    }
    for split, rows in sources.items():
        key = "data" if split == "train" else split
        if isinstance(rows, str | PathLike):
            values[key] = fspath(rows)
        elif rows is not None:  # like a pipe, they cannot be read again
            values[key], in_memory[split] = STANDARD_INPUT, rows
    given: dict[Source, Labelled] = {}
    if isinstance(unlabelled, str | PathLike):
        values["unlabelled"] = fspath(unlabelled)
    elif unlabelled is not None:
        values["unlabelled"], given["unlabelled"] = STANDARD_INPUT, read_unlabelled(unlabelled)
    wanted = load_config(config if isinstance(config, RunConfig | None) else Path(config), values)
    reporter = reporter_for(progress)
    if in_memory:
        wanted = inherit(wanted, reporter)  # the live version's settings may name their columns
    reading, likely = split_columns(wanted)
    for split, rows in in_memory.items():
        own_labels = labels if split == "train" else None
        found = read_rows(rows, own_labels, reading, f"the {split} data", likely)
        given[split] = noting_absent(found, likely)
    return job.run(wanted, address, reporter, given)


def run_gate(
    name: str,
    version: int | None = None,
    *,
    on_forgetting: OnForgetting | None = None,
    store: FilePath | Store | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
) -> GateReport:
    """Judge a trained version again, by default the newest, as `gptclf gate` does."""
    RunConfig.checked({"on_forgetting": on_forgetting or "block"}, "run_gate")
    name, version = split_version(name, version)
    opened = Store.of(store)
    found = opened.version(name, version)
    return job.run_gate(opened, found, on_forgetting, address, reporter_for(progress))


def promote(
    name: str,
    version: int | None = None,
    *,
    shadow: bool = False,
    canary: float | None = None,
    accept: str | None = None,
    store: FilePath | Store | None = None,
) -> int:
    """Make a version live or put it on trial, as `gptclf promote` does. Return its number."""
    opened = Store.of(store)
    found = log.to_promote(opened, name, version)
    log.promote(opened, found, accept, shadow=shadow, canary=canary)
    return found.number


def rollback(name: str, to: int | None = None, *, store: FilePath | Store | None = None) -> int:
    """End a trial or undo a promotion, as `gptclf rollback` does. Return the live version."""
    return log.roll_back(Store.of(store), name, to).number


def audit(
    data: Data,
    labels: Iterable[Any] | None = None,
    *,
    base: FilePath = DEFAULT_BASE,
    device: Device = "auto",
    max_tokens: int | None = None,
    progress: bool | Reporter = True,
    **options: object,
) -> list[AuditedRow]:
    """Rank the rows by the chance that their labels are wrong, as `gptclf audit` does."""
    rows = read_rows(data, labels, Reading.checked(options, "options"), "the data")
    config = load_config(None, {"base": fspath(base), "device": device, "max_tokens": max_tokens})

    from gptclf.stages.audit import audit_rows

    return audit_rows(rows, config, reporter_for(progress))


def load(
    name: str,
    version: int | None = None,
    *,
    store: FilePath | Store | None = None,
    device: Device = "auto",
    precision: Precision = "int8",
) -> Predictor:
    """Load the live version, or any trained one that is named, whatever the gate said of it.

    It runs in the fastest precision that the gate approved, down to `precision`.
    """
    RunConfig.checked({"device": device}, "load")
    if precision not in get_args(Precision):
        raise InputError(f"the precision must be one of {', '.join(get_args(Precision))}")
    name, version = split_version(name, version)
    opened = Store.of(store)
    found = opened.version(name, version)
    if version is not None:
        manifest, report = found.manifest(found.artifact_hash()), found.latest_report()
    elif pointer := log.live(opened, name):
        found = opened.version(name, pointer.version)
        manifest, report = log.approved(found, pointer)
    else:
        raise InputError(f"{name} has no live version: promote one, or name a version")
    usable = report.precisions if report else [manifest.training.precision]
    coarse = bool(report and report.tried_coarse_int8)
    return Predictor(Scorer(opened, found, manifest, device, usable, precision, coarse))
