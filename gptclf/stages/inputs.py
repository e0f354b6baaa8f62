"""Settles a run's settings and reads its rows, taking over what the live version had.

It imports torch late, so that a bad file is refused at once.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from gptclf.data.corrections import Corrected, as_meant
from gptclf.data.profile import match_spellings
from gptclf.data.reader import SAMPLE, Labelled, read_labelled
from gptclf.data.renaming import (
    new_names,
    one_after_another,
    renamed_classes,
    renamed_rows,
    require_known,
    require_unambiguous,
)
from gptclf.data.unlabelled import open_sheet, read_unlabelled
from gptclf.errors import DamagedError, InputError
from gptclf.progress import SILENT, Reporter
from gptclf.records.config import (
    DEFAULTS,
    INHERITABLE,
    STANDARD_INPUT,
    Reading,
    RunConfig,
    SettledConfig,
    is_uri,
    store_location,
    unused_by,
)
from gptclf.records.data import Row, Source
from gptclf.records.version import Pinned, Plan
from gptclf.store.files import files_at
from gptclf.store.live import live
from gptclf.store.store import Store

if TYPE_CHECKING:
    import torch

    from gptclf.gate.suite import Suite
    from gptclf.model.checkpoint import Base

Given = Mapping[Source, Labelled]
_MERGED = ("minimums", "rename")  # what is given of these adds to what is inherited


def read_splits(config: RunConfig, given: Given | None = None) -> Given:
    """Read each of the run's files, unless `given` has it in memory already."""
    given, data = given or {}, config.data or (None if config.unlabelled else SAMPLE)
    places: dict[Source, str | Path | None] = {
        "train": data,
        "validation": config.validation,
        "test": config.test,
        "corrections": None if is_gone(config, "corrections") else config.corrections,
    }
    files: dict[Source, Labelled] = {}
    for source, place in places.items():
        if place:
            files[source] = given.get(source) or _read_file(place, config, files.get("train"))
    if own := files.pop("corrections", None):
        separated = bool(config.label_separator)
        files["corrections"] = as_meant(own, files.values(), separated=separated)
    if config.unlabelled:
        reading, likely = split_columns(config)
        columns = files["train"].text_columns if data else likely.text_column or []
        own = given.get("unlabelled") or read_unlabelled(
            config.unlabelled, reading, [name for name in columns if isinstance(name, str)]
        )
        files["unlabelled"] = own
    for source in ("unlabelled", "corrections"):
        if data and source in files:
            ours, theirs = len(files["train"].text_columns), len(files[source].text_columns)
            if ours != theirs:
                raise InputError(
                    f"the labelled rows have {ours} text columns, and the {source} have {theirs}: "
                    "give --text-column for each"
                )
    return files


def sheet_to_label(
    output: Path, config: RunConfig
) -> AbstractContextManager[Callable[[Iterable[str]], int]]:
    """Open the sheet of `--to-label`, whose rows must be read as the run reads them."""
    reading, likely = split_columns(inherit(config))
    return open_sheet(output, reading, likely)


def is_gone(config: RunConfig, key: str) -> bool:
    """Return whether a setting names a file that was inherited, and cannot be read again."""
    place = getattr(config, key)
    if not (place and config.is_inherited(key)):
        return False
    return place == STANDARD_INPUT or not (is_uri(place) or Path(place).exists())


def named_columns(file: Labelled) -> Reading:
    """Return the columns that have names, since a position says nothing of another file."""
    texts, labels = (
        [str(name) for name in columns] if all(isinstance(name, str) for name in columns) else []
        for columns in (file.text_columns, file.label_columns)
    )
    return Reading(text_column=texts or None, label_column=labels or None)


def split_columns(config: RunConfig) -> tuple[RunConfig, Reading]:
    """Return how a file must be read, and the inherited columns, which it need not have."""
    keys = [key for key in ("text_column", "label_column") if config.is_inherited(key)]
    likely = {key: getattr(config, key) for key in keys if not _by_position(config, key)}
    return config.model_copy(update=dict.fromkeys(likely)), Reading(**likely)


def noting_absent(file: Labelled, likely: Reading) -> Labelled:
    """Add to the file's summary which of the inherited columns it lacks."""
    present = {str(name).strip().casefold() for name in file.columns}
    wanted = [*(likely.text_column or []), *likely.label_columns]
    notes = [
        f"the inherited column {name!r} is not there"
        for name in wanted
        if name.strip().casefold() not in present
    ]
    return replace(file, summary="; ".join([file.summary, *notes]))


def name_of(config: RunConfig) -> str:
    stem = Path(str(config.data or config.unlabelled or SAMPLE).removesuffix(".gz")).stem
    words = re.findall(r"[A-Za-z0-9_]+", stem)
    return config.name or "-".join(words).lstrip("_-")[:64] or "classifier"


def inherit(config: RunConfig, reporter: Reporter = SILENT) -> SettledConfig:
    """Add the live version's settings to those that were given, and say what that comes to."""
    if isinstance(config, SettledConfig):
        return config
    store, name = Store(files_at(store_location(config.store))), name_of(config)
    number, plan = None, None
    try:
        if pointer := live(store, name):
            number = pointer.version
            if not (version := store.at(name, number)).prepared:
                raise DamagedError(f"the plan of version {number} is missing from {store}")
            plan = version.plan()
            before = _settings_of(plan)
    except DamagedError as error:
        if config.inherit:
            raise DamagedError(
                f"cannot inherit the settings of the live version of {name}: {error}. "
                "Give --no-inherit, and every setting that you want"
            ) from None
        plan = None
    given = config.given() | {"live_version": number}
    if plan is None:
        return SettledConfig.checked(given, "options")

    taken = _to_inherit(config, plan, before, reporter) if config.inherit else {}
    values: dict[str, Any] = taken | given | {"inherited": list(taken)}
    if "rename" in taken:
        values["rename"] = one_after_another(taken["rename"], config.rename)
    if "minimums" in taken:
        # A minimum replaces the inherited one of the same score, and 0 removes it.
        rename = values.get("rename", {})
        labels = renamed_classes(plan.spec.labels, rename)
        merged = _respelled(plan.minimums, labels, rename)
        merged |= _respelled(config.minimums, labels, rename)
        values["minimums"] = {key: least for key, least in merged.items() if least}
    settled = SettledConfig.checked(values, "options, with the live version's settings")
    if taken:
        shown = "; ".join(f"{key} {_in_words(value)}" for key, value in taken.items())
        reporter.say(f"Inherited from {name} version {number} (--reset KEY drops one): {shown}")
    was, now = DEFAULTS | before, DEFAULTS | settled.given()
    changed = [key for key in INHERITABLE if was[key] != now[key]]
    if changed := [key for key in changed if key not in taken or key in _MERGED]:
        shown = "; ".join(
            f"{key} {_in_words(now[key])} (was {_in_words(was[key])})" for key in changed
        )
        reporter.say(f"Differs from {name} version {number}: {shown}")
    return settled


@dataclass(frozen=True)
class Inheritance:
    """What a run takes from the store, once its settings are settled."""

    store: Store
    config: SettledConfig
    plan: Plan | None  # the live version's, unless the run does not inherit
    live_labels: list[str]

    @classmethod
    def of(cls, config: SettledConfig) -> Inheritance:
        store = Store(files_at(store_location(config.store)))
        plan, labels = None, []
        if config.live_version and config.inherit:
            plan = store.version(name_of(config), config.live_version).plan()
            labels = plan.spec.labels
        elif config.live_version:
            with suppress(DamagedError, InputError):  # the gate reports a damaged live version
                labels = store.version(name_of(config), config.live_version).manifest().spec.labels
        return cls(store, config, plan, labels)

    @property
    def labels(self) -> list[str]:
        """The live version's classes, as a run must spell them to be compared with it."""
        return renamed_classes(self.live_labels, self.config.rename)

    def check_rename(self, found: Collection[str]) -> None:
        """`found` has the labels of the run's files, as they are spelled there."""
        config, inherited = self.config, self.plan.config.rename if self.plan else {}
        way_out = ". Some are inherited: give --reset rename" if inherited else ""
        require_unambiguous(config.rename, way_out)
        own = {old: new for old, new in config.rename.items() if old not in inherited}
        require_known(own, found, self.live_labels)

    def corrected(self) -> Corrected:
        """Return the labels that the live version's corrections gave."""
        if not (self.plan and self.plan.config.corrections):
            return {}
        version = self.store.version(name_of(self.config), self.config.live_version)
        return version.assignments().corrected

    def class_order(self, labels: list[str]) -> list[str]:
        """New classes follow those of the live version."""
        # Many tasks have a train.csv, and one must not replace another by accident.
        if self.labels and self.config.name is None and set(self.labels) != set(labels):
            name = name_of(self.config)
            raise InputError(
                f"the file's name gives the name {name!r}, whose live version has other labels. "
                f"Choose another --name, or give --name {name} to replace it"
            )
        first = self.labels if self.plan else []
        return [label for label in dict.fromkeys(first + labels) if label in labels]

    def minimums(self, labels: list[str]) -> dict[str, float]:
        respelled = _respelled(self.config.minimums, labels, self.config.rename)
        kept = {key: least for key, least in respelled.items() if least}
        named = {key.partition(":")[2] for key in kept if ":" in key}
        self._require_trained(named, labels, "a minimum", "minimums")
        return kept

    def read_pinned(self, train: Labelled | None) -> Labelled | None:
        """Read the run's own file of pinned rows. Inherited rows come from the store instead."""
        place = None if self.config.is_inherited("pinned") else self.config.pinned
        return _read_file(place, self.config, train) if place else None

    def pinned(self, file: Labelled | None, labels: list[str]) -> Pinned | None:
        rows = file.rows if file else []
        if self.plan and self.plan.pinned and self.config.is_inherited("pinned"):
            rows = self.store.pinned(self.plan.pinned).rows
        rows = renamed_rows(rows, self.config.rename)
        usual = match_spellings((label for row in rows for label in row.labels), labels)
        self._require_trained(usual.values(), labels, "a pinned example", "pinned")
        rows = [Row(row.text, tuple(usual[label] for label in row.labels)) for row in rows]
        return Pinned(rows=rows) if rows else None

    def base(self, device: torch.device) -> Base | None:
        """Return the live version's very weights, or None if the run has a base of its own."""
        from gptclf.inference.load import stored_base
        from gptclf.model.checkpoint import load_base
        from gptclf.model.hub import locate_base

        config = self.config
        own = "base" in config.model_fields_set and not config.is_inherited("base")
        if not self.plan or own or config.base != self.plan.base.id:
            return None
        try:
            return stored_base(self.store, self.plan.base, device)
        except DamagedError as error:
            with suppress(InputError):
                if (
                    base := load_base(locate_base(config.base), device)
                ).hash == self.plan.base.hash:
                    return base
            raise DamagedError(
                f"the inherited base {config.base} is gone or has changed, and so is the store's "
                "copy of it: give --base"
            ) from error

    def suite(self, reporter: Reporter) -> tuple[Suite, list[str]]:
        """Return the suite, and the ids of the cases that `cases` adds to it.

        Inherited files are read again, as they may have gained cases, unless they are gone.
        """
        from gptclf.gate.suite import load_suite, stored_suite

        config, plan = self.config, self.plan
        folder, added = config.suite, config.cases
        suite_gone = config.is_inherited("suite") and folder and not folder.exists()
        cases_gone = config.is_inherited("cases") and not all(path.exists() for path in added)
        with TemporaryDirectory() as scratch:
            if plan and (suite_gone or cases_gone):
                stored = stored_suite(self.store, plan.suite)
                own = _added_cases(plan, stored)
                if suite_gone:
                    folder = _saved(stored, stored.written.keys() - own, Path(scratch, "suite"))
                if cases_gone:
                    added = [_saved(stored, own, Path(scratch, "cases"))] if own else []
                reporter.say("Inherited files of cases are gone, so the store's copies are used")
            suite = load_suite(folder, added)
            added_ids = list(load_suite(added[0], added[1:]).written) if added else []
        widened = (suite.widened(chat=chat).hash for chat in (False, True))
        if plan and plan.suite != suite.hash and plan.suite not in widened:
            reporter.say(f"The suite, of {len(suite.cases)} cases, differs from the live version's")
        return suite, added_ids

    def _require_trained(
        self, named: Collection[str], labels: list[str], owner: str, setting: str
    ) -> None:
        if unknown := sorted(set(named).difference(labels)):
            way_out = f". It is inherited: give --reset {setting}, or --no-inherit"
            raise InputError(
                f"{owner} has the label {unknown[0]!r}, and no training row does"
                + (way_out if self.config.is_inherited(setting) else "")
            )


def _read_file(location: str | Path, config: RunConfig, train: Labelled | None) -> Labelled:
    """What a file leaves unclear is settled by the training file, once that has been read."""
    reading, inherited = split_columns(config)
    likely = inherited
    if train:
        likely = named_columns(train).model_copy(update={"multi_label": train.multi_label})
    return noting_absent(read_labelled(location, reading, likely), inherited)


def _by_position(reading: Reading, key: str) -> bool:
    """Return whether `text_column` or `label_column` counts columns instead of naming them."""
    columns = reading.text_column if key == "text_column" else reading.label_columns
    return any(column.isdecimal() for column in columns or [])


def _settings_of(plan: Plan) -> dict[str, Any]:
    """Return the settings of a version that a later run can inherit, without any default."""
    settings = plan.config.given() | {"minimums": plan.minimums}
    return {k: settings[k] for k in INHERITABLE if settings.get(k, DEFAULTS[k]) != DEFAULTS[k]}


def _to_inherit(
    config: RunConfig, plan: Plan, before: Mapping[str, Any], reporter: Reporter
) -> dict[str, Any]:
    replaced = config.model_fields_set.union(config.reset)
    replaced -= {key for key in _MERGED if getattr(config, key) and key not in config.reset}
    taken = {key: value for key, value in before.items() if key not in replaced}
    # A position says nothing of another file, so the column's name takes its place.
    names = plan.columns.model_dump(exclude_none=True) if plan.columns else {}
    taken |= {key: names[key] for key in names if key in taken and _by_position(plan.config, key)}
    if config.method != plan.spec.method and "method" not in taken:
        if unfit := [key for key in ("lr", *unused_by(config.method)) if key in taken]:
            reporter.say(f"Not inherited, as the method is now {config.method}: {', '.join(unfit)}")
        taken = {key: value for key, value in taken.items() if key not in unfit}
    if unknown := sorted(plan.settings.keys() - RunConfig.model_fields.keys()):
        reporter.say(f"Not inherited, as this gptclf does not know them: {', '.join(unknown)}")
    return taken


def _respelled(
    minimums: Mapping[str, float], labels: list[str], rename: Mapping[str, str]
) -> dict[str, float]:
    respelled = {}
    for key, value in minimums.items():
        score, colon, label = key.partition(":")
        label = new_names([label], rename)[label]
        respelled[score + colon + match_spellings([label], labels)[label]] = value
    return respelled


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        value = [
            f"{key}={own}" if isinstance(own, str) else f"{key} >= {own:g}"
            for key, own in value.items()
        ]
    if isinstance(value, list):
        return ", ".join(value) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if value == STANDARD_INPUT:
        return "from a pipe or from Python"
    return "not set" if value is None else str(value)


def _added_cases(plan: Plan, stored: Suite) -> set[str]:
    """A plan of format 1 does not list them, so they are told from the rest of the suite."""
    from gptclf.gate.suite import load_suite

    if plan.added_cases is not None:
        return set(plan.added_cases)
    config = plan.config
    if config.suite is None or config.suite.exists():
        return stored.written.keys() - load_suite(config.suite).written.keys()
    categories = {path.stem for path in config.cases}
    return {key for key, category in stored.categories.items() if category in categories}


def _saved(suite: Suite, ids: Collection[str], folder: Path) -> Path:
    folder.mkdir()
    replace(suite, written={k: line for k, line in suite.written.items() if k in ids}).save(folder)
    return folder
