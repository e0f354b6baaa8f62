"""The settings of a run and of reading a file, from a job file, options or Python."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gptclf.choices import (
    DEFAULT_BASE,
    DEFAULT_STORE,
    FORMATS,
    MODULES,
    USUAL_MIX,
    Device,
    MethodName,
    Module,
    OnForgetting,
)
from gptclf.errors import InputError
from gptclf.records import ONE_OR_MANY, Schema

STANDARD_INPUT = "-"


def is_uri(location: object) -> bool:
    return bool(re.match(r"\w+://", str(location)))


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return name


def _located(value: object) -> object:
    """Absolute, because Ray's workers start in another folder."""
    if not isinstance(value, str | Path) or value == STANDARD_INPUT or is_uri(value):
        return value
    return str(Path(value).expanduser().absolute())


Location = Annotated[str, BeforeValidator(_located)]  # a path, an S3 URI or standard input
Column = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Columns = Annotated[
    list[Column],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value),
]


class Reading(Schema):
    """None leaves the choice to the reader. A run's settings include these."""

    text_column: Columns | None = Field(
        default=None,
        title="COLUMN",
        description="A name, or a position from 0. Repeat it to join several.",
    )
    label_column: Column | None = Field(
        default=None, title="COLUMN", description="A name, or a position from 0."
    )
    label_separator: str | None = Field(
        default=None, min_length=1, description="Splits a label cell, for rows with several labels."
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        default=None, description="If it is not found rightly."
    )
    header: bool | None = Field(default=None, description="If the file leaves that unclear.")
    sheet: Column | None = Field(default=None, description="Of a workbook, or a JSON file's key.")

    def is_inherited(self, key: str) -> bool:
        """Whether the setting was given for an earlier run's file, and so may not fit this one."""
        return False


def check_name(name: str) -> str:
    """A name becomes a folder, a URL and a metric's label, so it is kept plain."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise InputError(
            f"{name[:80]!r} cannot name a classifier: use up to 64 letters, digits and '_.-', "
            "starting with a letter or digit"
        )
    return name


def _check_score(key: str) -> str:
    if not re.fullmatch(r"accuracy|macro_f1|(recall|precision|f1)(:.+)?", key, re.DOTALL):
        raise ValueError("use accuracy, macro_f1, recall, precision or f1, or such as recall:LABEL")
    return key


def _words(value: object) -> object:
    """Split a string, or each string of a list, at commas and spaces."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _score_pairs(value: object) -> object:
    """The command line gives a list such as ["accuracy=0.9"]."""
    if not isinstance(value, list):
        return value
    pairs = [str(item).rpartition("=") for item in value]
    if not all(score for score, _, _ in pairs):
        raise ValueError("give SCORE=X, such as accuracy=0.9")
    return {score: least for score, _, least in pairs}


def _check_inheritable(word: str) -> str:
    """Take an option's spelling too."""
    key = "minimums" if word == "minimum" else word.replace("-", "_")
    if key not in INHERITABLE:
        raise ValueError(f"{word!r} is not one of {', '.join(INHERITABLE)}")
    return key


def unused_by(method: MethodName) -> dict[str, str]:
    """Return the settings that a method has no use for, each with the reason."""
    unused: dict[str, str] = {}
    if method not in ("readout", "lora"):
        reason = f"rank and modules are for adapters, and {method} has none"
        unused |= {"rank": reason, "modules": reason}
    if method in ("readout", "linear"):
        reason = f"{method} cannot forget, so it has no use for a mix"
        unused |= {"mix": reason, "mix_data": reason}
    return unused


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()  # Ray's workers start in another folder


File = Annotated[Path, AfterValidator(_absolute)]
Minimums = dict[Annotated[str, AfterValidator(_check_score)], Annotated[float, Field(ge=0, le=1)]]


Modules = Annotated[list[Module], Field(min_length=1), BeforeValidator(_words)]
Keys = Annotated[list[Annotated[str, AfterValidator(_check_inheritable)]], BeforeValidator(_words)]


class RunConfig(Reading):
    """The one declaration of a run's settings, for job files, options and Python.

    A field's description is its option's help, and its title names the option's value.
    None leaves the choice to the data or the method.
    """

    data: Location | None = Field(
        default=None, title="DATA", description=f"{FORMATS} By default, a built-in sample."
    )
    validation: Location | None = Field(
        default=None, title="FILE", description="By default, a tenth of DATA."
    )
    test: Location | None = Field(
        default=None, title="FILE", description="By default, a tenth of DATA."
    )
    name: Annotated[str, AfterValidator(check_name)] | None = Field(
        default=None, description="By default, from the file's name."
    )
    base: str = Field(
        default=DEFAULT_BASE,
        min_length=1,
        title="ID|DIR",
        description="A Hugging Face id or a folder.",
    )
    method: MethodName = Field(default="readout", description="What is trained.")
    lr: float | None = Field(default=None, gt=0, description="The peak learning rate.")
    rank: int | None = Field(
        default=None, gt=0, le=1024, description="Of the adapters. By default, 16."
    )
    modules: Modules | None = Field(
        default=None,
        title="A,B",
        description=f"Those with adapters. By default, {','.join(MODULES)}.",
    )
    mix: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description=f"General instructions for each row, such as {USUAL_MIX}.",
    )
    mix_data: Location | None = Field(
        default=None, title="FILE", description="Your own prompts and replies to mix."
    )
    epochs: int | None = Field(default=None, gt=0, description="By default, by the number of rows.")
    batch_size: int | None = Field(default=None, gt=0, description="Rows in a training step.")
    max_tokens: int | None = Field(default=None, gt=0, description="Longer texts keep their start.")
    target_precision: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Abstain often enough for this share of answers to be right.",
    )
    early_exit: bool = Field(
        default=True, description="Let clear texts skip the later blocks. On by default."
    )
    max_exit_cost: float = Field(
        default=0.001,
        gt=0,
        le=0.1,
        description="The share of right answers that early exits may lose.",
    )
    seed: int = Field(default=0, ge=0, lt=2**63, description="For the split and for training.")
    device: Device = Field(default="auto", description="auto takes CUDA, or else the CPU.")
    gpu_wait: float | None = Field(
        default=None,
        ge=0,
        le=86_400,
        title="SECONDS",
        description="For a GPU, before falling back to the CPU.",
    )
    workers: int = Field(default=1, gt=0, le=64, description="That share the rows.")
    suite: File | None = Field(
        default=None, title="DIR", description="Regression cases to use in place of the built-in."
    )
    cases: Annotated[list[File], ONE_OR_MANY] = Field(
        default_factory=list, title="FILE|DIR", description="Cases to add to the suite. Repeatable."
    )
    on_forgetting: OnForgetting = Field(
        default="block",
        description="block refuses tuned weights that forgot. route reports it and lets them pass.",
    )
    minimums: Annotated[Minimums, BeforeValidator(_score_pairs)] = Field(
        default_factory=dict,
        title="SCORE=X",
        description="Such as accuracy=0.9 or recall:spam=0.95. Repeatable.",
    )
    pinned: Location | None = Field(
        default=None, title="FILE", description="Labelled rows that must all be right."
    )
    inherit: bool = Field(
        default=True,
        description="Take the live version's settings for those that are not given. On by default.",
    )
    reset: Keys = Field(
        default_factory=list,
        title="KEY",
        description="A setting not to inherit, such as target-precision. Repeatable.",
    )
    examples: bool = Field(
        default=True, description="Show your texts in the report. On by default."
    )
    promote: bool = Field(default=True, description="Go live if the gate passes. On by default.")
    store: str | None = Field(
        default=None,
        title="DIR|URI",
        description=f"By default $GPTCLF_STORE, or else ./{DEFAULT_STORE}.",
    )

    def given(self) -> dict[str, Any]:
        """Return the settings that were given, even at their defaults, as JSON values."""
        return self.model_dump(mode="json", include=set(RunConfig.model_fields), exclude_unset=True)

    @model_validator(mode="after")
    def _held_out_files_need_data(self) -> Self:
        if self.data is None and (self.validation or self.test):
            raise ValueError("a validation or test file needs a training file, DATA")
        return self

    @model_validator(mode="after")
    def _settings_fit_the_method(self) -> Self:
        """A method that was not given may yet be inherited, so the check waits for that."""
        if "method" in self.model_fields_set or isinstance(self, SettledConfig):
            for key, reason in unused_by(self.method).items():
                if getattr(self, key):
                    raise ValueError(reason)
        return self


class SettledConfig(RunConfig):
    """A run's settings, together with those that it has inherited from the live version."""

    inherited: list[str] = Field(default_factory=list)
    live_version: int | None = None

    def is_inherited(self, key: str) -> bool:
        return key in self.inherited


DEFAULTS = RunConfig().model_dump(mode="json")
_OF_ONE_RUN = {"data", "validation", "test", "name", "inherit", "reset", "promote"}
_OF_ONE_PLACE = {"device", "gpu_wait", "workers", "store"}
INHERITABLE = [key for key in DEFAULTS if key not in _OF_ONE_RUN | _OF_ONE_PLACE]


def store_location(given: str | None) -> str:
    return given or os.environ.get("GPTCLF_STORE") or DEFAULT_STORE


def load_config(file: Path | RunConfig | None, options: Mapping[str, object]) -> RunConfig:
    """Options that are not None override the file.

    None still counts as given where it is the default, so that it replaces an inherited value.
    """
    values: object = {}
    if isinstance(file, RunConfig):
        values, file = file.given(), None
    elif file is not None:
        try:
            values = yaml.safe_load(file.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold keys and values, such as `name: spam`")
    given = {key: value for key, value in options.items() if value is not None}
    cleared = {key: None for key in options if DEFAULTS.get(key) is None}
    source = f"{file} with the options" if file else "options"
    return RunConfig.checked(cleared | values | given, source)
