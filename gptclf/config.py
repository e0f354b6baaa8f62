"""The settings of a run, from a job file and from options."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gptclf.choices import DEFAULT_BASE, DEFAULT_STORE, Device, MethodName, Module, OnForgetting
from gptclf.data.reading import Location, Reading
from gptclf.errors import InputError
from gptclf.schema import ONE_OR_MANY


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
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()  # Ray's workers start in another folder


File = Annotated[Path, AfterValidator(_absolute)]
Minimums = dict[Annotated[str, AfterValidator(_check_score)], Annotated[float, Field(ge=0, le=1)]]


class RunConfig(Reading):
    """docs/training.md describes each key. None leaves the choice to the data or the method."""

    data: Location | None = None
    validation: Location | None = None
    test: Location | None = None
    name: Annotated[str, AfterValidator(check_name)] | None = None
    base: str = Field(default=DEFAULT_BASE, min_length=1)
    method: MethodName = "readout"
    lr: float | None = Field(default=None, gt=0)
    rank: int | None = Field(default=None, gt=0, le=1024)
    modules: Annotated[list[Module], Field(min_length=1), BeforeValidator(_words)] | None = None
    mix: float | None = Field(default=None, gt=0, le=1)
    mix_data: Location | None = None
    epochs: int | None = Field(default=None, gt=0)
    batch_size: int | None = Field(default=None, gt=0)
    max_tokens: int | None = Field(default=None, gt=0)
    target_precision: float | None = Field(default=None, gt=0, le=1)
    early_exit: bool = True
    max_exit_cost: float = Field(default=0.001, gt=0, le=0.1)
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: Device = "auto"
    gpu_wait: float | None = Field(default=None, ge=0, le=86_400)  # seconds
    workers: int = Field(default=1, gt=0, le=64)
    suite: File | None = None
    cases: Annotated[list[File], ONE_OR_MANY] = Field(default_factory=list)
    on_forgetting: OnForgetting = "block"
    minimums: Minimums = Field(default_factory=dict)
    pinned: Location | None = None
    inherit: bool = True
    examples: bool = True
    promote: bool = True
    store: str | None = None

    @model_validator(mode="after")
    def _held_out_files_need_data(self) -> Self:
        if self.data is None and (self.validation or self.test):
            raise ValueError("a validation or test file needs a training file, DATA")
        return self

    @model_validator(mode="after")
    def _settings_fit_the_method(self) -> Self:
        if (self.rank or self.modules) and self.method not in ("readout", "lora"):
            raise ValueError(f"rank and modules are for adapters, and {self.method} has none")
        if (self.mix or self.mix_data) and self.method in ("readout", "linear"):
            raise ValueError(f"{self.method} cannot forget, so it has no use for a mix")
        return self


def store_location(given: str | None) -> str:
    return given or os.environ.get("GPTCLF_STORE") or DEFAULT_STORE


def load_config(file: Path | RunConfig | None, options: Mapping[str, object]) -> RunConfig:
    """Options that are not None override the file."""
    values: object = {}
    if isinstance(file, RunConfig):
        values, file = file.model_dump(), None
    elif file is not None:
        try:
            values = yaml.safe_load(file.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold keys and values, such as `name: spam`")
    given = {key: value for key, value in options.items() if value is not None}
    return RunConfig.checked(values | given, f"{file} with the options" if file else "options")
