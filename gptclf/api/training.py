"""Training and gating."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from gptclf.api.rows import Data, located
from gptclf.choices import Device, MethodName, Module, OnForgetting
from gptclf.config import RunConfig, load_config
from gptclf.data.reader import Labelled
from gptclf.data.reading import STANDARD_INPUT, Reading
from gptclf.data.splits import SIDES, Side
from gptclf.errors import InputError
from gptclf.pipeline import run
from gptclf.progress import Reporter, reporter_for
from gptclf.store.store import Store

if TYPE_CHECKING:
    from gptclf.gate.report import GateReport

File = str | PathLike[str]


class ReadingOptions(TypedDict, total=False):
    text_column: str | int | list[str] | list[int] | None
    label_column: str | int | None
    label_separator: str | None
    encoding: str | None
    header: bool | None
    sheet: str | int | None


class Settings(ReadingOptions, total=False):
    """The keys of a job file: see docs/training.md."""

    name: str
    base: File
    method: MethodName
    lr: float
    rank: int
    modules: list[Module]
    mix: float
    mix_data: File
    epochs: int
    batch_size: int
    max_tokens: int
    target_precision: float
    early_exit: bool
    seed: int
    device: Device
    gpu_wait: float
    workers: int
    suite: File
    cases: list[File]
    on_forgetting: OnForgetting
    minimums: dict[str, float]
    pinned: File
    inherit: bool
    examples: bool
    promote: bool
    store: File


def train(
    data: Data | None = None,
    labels: Iterable[Any] | None = None,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    config: File | RunConfig | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
    **settings: Unpack[Settings],
) -> run.Outcome:
    """Prepare, fine-tune, gate and promote, as `gptclf run` does. A refusal is no exception.

    `config` is a job file, which the other arguments override.
    """
    if labels is not None and data is None:
        raise InputError("there are labels but no texts")
    values = {k: str(v) if isinstance(v, PathLike) else v for k, v in settings.items()}
    base = config if isinstance(config, RunConfig | None) else Path(config)
    reading = {key: value for key, value in values.items() if key in Reading.model_fields}
    how = load_config(base, reading | {"data": STANDARD_INPUT})
    given: dict[Side, Labelled] = {}
    for side, rows in zip(SIDES, (data, validation, test), strict=True):
        if rows is not None:
            found = located(rows, labels if side == "train" else None, how, f"the {side} data")
            if isinstance(found, Labelled):
                given[side], found = found, STANDARD_INPUT  # as it is: it cannot be read again
            values["data" if side == "train" else side] = found
    return run.run(load_config(base, values), address, reporter_for(progress), given)


def run_gate(
    name: str,
    version: int | None = None,
    *,
    on_forgetting: OnForgetting | None = None,
    store: File | Store | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
) -> "GateReport":
    """Judge a trained version again, by default the newest, as `gptclf gate` does."""
    RunConfig.checked({"on_forgetting": on_forgetting or "block"}, "run_gate")
    opened = Store.of(store)
    found = opened.version(name, version)
    return run.run_gate(opened, found, on_forgetting, address, reporter_for(progress))
