"""The settings of a run and of reading a file, from a job file, options or Python."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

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
from gptclf.records.classifier import METHODS

STANDARD_INPUT = "-"


def is_uri(location: object) -> bool:
    return bool(re.match(r"\w+://", str(location)))


def check_name(name: str) -> str:
    """A name becomes a folder, a URL and a metric's label, so it is kept plain."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise InputError(
            f"{name[:80]!r} cannot name a classifier: use up to 64 letters, digits and '_.-', "
            "starting with a letter or digit"
        )
    return name


def unused_by(method: MethodName) -> dict[str, str]:
    """Return the settings that a method has no use for, each with the reason."""
    unused: dict[str, str] = {}
    if not METHODS[method].has_adapters:
        reason = f"rank and modules are for adapters, and {method} has none"
        unused |= {"rank": reason, "modules": reason}
    if not METHODS[method].tunes_body:
        reason = f"{method} cannot forget, so it has no use for a mix"
        unused |= {"mix": reason, "mix_data": reason}
    if not METHODS[method].epochs:
        reason = f"{method} is fitted in one go, so it has no use for lr, epochs or batch_size"
        unused |= dict.fromkeys(("lr", "epochs", "batch_size"), reason)
    return unused


def store_location(given: str | None) -> str:
    return given or os.environ.get("GPTCLF_STORE") or DEFAULT_STORE


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return name


def _check_score(key: str) -> str:
    if not re.fullmatch(r"accuracy|macro_f1|(recall|precision|f1)(:.+)?", key, re.DOTALL):
        raise ValueError("use accuracy, macro_f1, recall, precision or f1, or such as recall:LABEL")
    return key


def _check_inheritable(word: str) -> str:
    """Accept a setting's key, or its option's spelling."""
    key = "minimums" if word == "minimum" else word.replace("-", "_")
    if key not in INHERITABLE:
        raise ValueError(f"{word!r} is not one of {', '.join(INHERITABLE)}")
    return key


def _words(value: object) -> object:
    """Split a string, or each string of a list, at commas and spaces."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _pairs(split: Callable[[str, str], tuple[str, str, str]], form: str) -> BeforeValidator:
    """Accept a dict as the command line gives it, which is a list such as ["accuracy=0.9"]."""

    def as_dict(value: object) -> object:
        if not isinstance(value, list):
            return value
        pairs = [split(str(item), "=") for item in value]
        if not all(key and equals for key, equals, _ in pairs):
            raise ValueError(f"give {form}")
        return {key: own for key, _, own in pairs}

    return BeforeValidator(as_dict)


def _class_names(value: object) -> object:
    """Split a lone string at its commas. In a longer list, a name may have one."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.split(",") if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()  # Ray's workers start in another folder


def _located(value: object) -> object:
    if not isinstance(value, str | Path) or value == STANDARD_INPUT or is_uri(value):
        return value
    return str(_absolute(Path(value)))


Location = Annotated[str, BeforeValidator(_located)]  # a path, an S3 URI or standard input
Column = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
Columns = Annotated[list[Column], Field(min_length=1), _AS_LIST]
# A lone column stays a string, which is how plans store it.
LabelColumns = Annotated[
    Columns | str, _AS_LIST, AfterValidator(lambda names: names if names[1:] else names[0])
]
File = Annotated[Path, AfterValidator(_absolute)]
Minimums = dict[Annotated[str, AfterValidator(_check_score)], Annotated[float, Field(ge=0, le=1)]]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ClassNames = Annotated[list[Words], Field(min_length=2), BeforeValidator(_class_names)]
Modules = Annotated[list[Module], Field(min_length=1), BeforeValidator(_words)]
Keys = Annotated[list[Annotated[str, AfterValidator(_check_inheritable)]], BeforeValidator(_words)]


def _setting(text: str, value: str | None = None, default: object = None, **limits: Any) -> Any:
    """Declare a setting. `text` is its option's help, in which `value` names the option's value."""
    return Field(default, description=text, title=value, **limits)


class Reading(Schema):
    """How to read a file. A setting that is None is left to the reader."""

    text_column: Columns | None = _setting(
        "A name, or a position from 0. Repeat it to join several.", "COLUMN"
    )
    label_column: LabelColumns | None = _setting(
        "A name, or a position from 0. Repeat it if each label has a column.", "COLUMN"
    )
    label_separator: str | None = _setting(
        "Splits a label cell, for rows with several labels.", min_length=1
    )
    multi_label: bool | None = _setting("Whether a row may have several labels, or none.")
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = _setting(
        "If it is not found rightly."
    )
    header: bool | None = _setting("If the file leaves that unclear.")
    quote: str | None = _setting(
        "What quotes a CSV's cells, if not a double quote.", "CHAR", min_length=1, max_length=1
    )
    sheet: Column | None = _setting("Of a workbook, or a JSON file's key.")

    @property
    def label_columns(self) -> list[str]:
        given = self.label_column or []
        return [given] if isinstance(given, str) else given

    def is_inherited(self, key: str) -> bool:
        """Return whether the setting was given for an earlier run, and so may not fit this file."""
        return False


class RunConfig(Reading):
    """The one declaration of a run's settings, for job files, options and Python.

    None leaves the choice to the data or the method.
    """

    data: Location | None = _setting(f"{FORMATS} By default, a built-in sample.", "DATA")
    validation: Location | None = _setting("By default, a tenth of DATA.", "FILE")
    test: Location | None = _setting("By default, a tenth of DATA.", "FILE")
    corrections: Location | None = _setting(
        "Rows that are always trained on, and overrule DATA's labels.", "FILE"
    )
    rename: Annotated[dict[str, Words], _pairs(str.partition, "OLD=NEW")] = Field(
        default_factory=dict,
        title="OLD=NEW",
        description="A class's new name, which keeps its history. Repeatable.",
    )
    unlabelled: Location | None = _setting(
        "Texts to learn from when labelled rows are few, or there are none.", "FILE"
    )
    labels: ClassNames | None = _setting("The classes of the unlabelled texts.", "A,B,C")
    descriptions: Annotated[dict[str, Words], _pairs(str.partition, "LABEL=WORDS")] = Field(
        default_factory=dict,
        title="LABEL=WORDS",
        description="What a class means, if its name does not say. Repeatable.",
    )
    name: Annotated[str, AfterValidator(check_name)] | None = _setting(
        "By default, from the file's name."
    )
    base: str = _setting(
        "A Hugging Face id or a folder.", "ID[@REVISION]|DIR", default=DEFAULT_BASE, min_length=1
    )
    method: MethodName = _setting(
        "What is trained. With few rows, few-shot replaces the default.", default="readout"
    )
    lr: float | None = _setting("The peak learning rate.", gt=0)
    rank: int | None = _setting("Of the adapters. By default, 16.", gt=0, le=1024)
    modules: Modules | None = _setting(
        f"Those with adapters. By default, {','.join(MODULES)}.", "A,B"
    )
    mix: float | None = _setting(
        f"General instructions for each row, such as {USUAL_MIX}.", gt=0, le=1
    )
    mix_data: Location | None = _setting("Your own prompts and replies to mix.", "FILE")
    epochs: int | None = _setting("By default, by the number of rows.", gt=0)
    batch_size: int | None = _setting("Rows in a training step.", gt=0)
    max_tokens: int | None = _setting("Longer texts are cut.", gt=0)
    target_precision: float | None = _setting(
        "Abstain often enough for this share of answers to be right.", gt=0, le=1
    )
    early_exit: bool = _setting(
        "Let clear texts skip the later blocks. On by default.", default=True
    )
    max_exit_cost: float = _setting(
        "The accuracy that early exits may cost.", default=0.001, gt=0, le=0.1
    )
    seed: int = _setting("For the split and for training.", default=0, ge=0, lt=2**63)
    device: Device = _setting("auto takes CUDA, or else the CPU.", default="auto")
    gpu_wait: float | None = _setting(
        "For a GPU, before falling back to the CPU.", "SECONDS", ge=0, le=86_400
    )
    workers: int = _setting("That share the rows.", default=1, gt=0, le=64)
    suite: File | None = _setting("Regression cases to use in place of the built-in.", "DIR")
    cases: Annotated[list[File], ONE_OR_MANY] = Field(
        default_factory=list, title="FILE|DIR", description="Cases to add to the suite. Repeatable."
    )
    on_forgetting: OnForgetting = _setting(
        "block refuses tuned weights that forgot. route reports it and lets them pass.",
        default="block",
    )
    minimums: Annotated[Minimums, _pairs(str.rpartition, "SCORE=X, such as accuracy=0.9")] = Field(
        default_factory=dict,
        title="SCORE=X",
        description="Such as accuracy=0.9 or recall:spam=0.95. Repeatable.",
    )
    pinned: Location | None = _setting("Labelled rows that must all be right.", "FILE")
    inherit: bool = _setting(
        "Take the live version's settings for those that are not given. On by default.",
        default=True,
    )
    reset: Keys = Field(
        default_factory=list,
        title="KEY",
        description="A setting not to inherit, such as target-precision. Repeatable.",
    )
    examples: bool = _setting("Show your texts in the report. On by default.", default=True)
    promote: bool = _setting("Go live if the gate passes. On by default.", default=True)
    store: str | None = _setting(f"By default $GPTCLF_STORE, or else ./{DEFAULT_STORE}.", "DIR|URI")

    @property
    def wants_few_shot(self) -> bool | None:
        """None leaves that to the number of rows. A setting of another method rules it out."""
        if "method" in self.model_fields_set:
            return self.method == "few-shot"
        return False if any(getattr(self, key) for key in unused_by("few-shot")) else None

    def given(self) -> dict[str, Any]:
        """Return the settings that were given, even at their defaults, as JSON values."""
        return self.model_dump(mode="json", include=set(RunConfig.model_fields), exclude_unset=True)

    @model_validator(mode="after")
    def _held_out_files_need_data(self) -> Self:
        if self.data is None and not self.unlabelled and (self.validation or self.test):
            raise ValueError("a validation or test file needs a training file, DATA")
        return self

    @model_validator(mode="after")
    def _unlabelled_texts_have_classes(self) -> Self:
        if self.labels and not self.unlabelled:
            raise ValueError("labels name the classes of unlabelled texts: give --unlabelled FILE")
        if self.unlabelled and not (self.data or self.labels):
            raise ValueError("unlabelled texts need classes: give --labels A,B,C, or DATA")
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
_ITS_ROWS = {"data", "validation", "test", "unlabelled", "labels"}
_OF_ONE_RUN = _ITS_ROWS | {"name", "inherit", "reset", "promote"}
_OF_ONE_PLACE = {"device", "gpu_wait", "workers", "store"}
INHERITABLE = [key for key in DEFAULTS if key not in _OF_ONE_RUN | _OF_ONE_PLACE]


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
