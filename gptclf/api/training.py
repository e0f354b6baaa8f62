"""Training and gating."""

from collections.abc import Iterable
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptclf.api.rows import Data, located
from gptclf.choices import OnForgetting
from gptclf.data.reader import Labelled
from gptclf.errors import InputError
from gptclf.pipeline import run
from gptclf.progress import Reporter, reporter_for
from gptclf.records.config import STANDARD_INPUT, RunConfig, load_config
from gptclf.records.data import SIDES, Side
from gptclf.stages.inheritance import inherit
from gptclf.stages.inputs import noting_absent, split_columns
from gptclf.store.store import Store

if TYPE_CHECKING:
    from gptclf.records.gate import GateReport

File = str | PathLike[str]


def train(
    data: Data | None = None,
    labels: Iterable[Any] | None = None,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    config: File | RunConfig | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
    **settings: object,
) -> run.Outcome:
    """Prepare, fine-tune, gate and promote, as `gptclf run` does. A refusal is no exception.

    The settings are the fields of RunConfig. They override those of `config`, a job file.
    """
    if labels is not None and data is None:
        raise InputError("there are labels but no texts")
    if labels is not None and isinstance(data, str | PathLike):
        raise InputError("labels go with a list of texts. A file has its own: see label_column")
    values = {k: fspath(v) if isinstance(v, PathLike) else v for k, v in settings.items()}
    in_memory: dict[Side, Data] = {}
    for side, rows in zip(SIDES, (data, validation, test), strict=True):
        key = "data" if side == "train" else side
        if isinstance(rows, str | PathLike):
            values[key] = fspath(rows)
        elif rows is not None:  # like a pipe, they cannot be read again
            values[key], in_memory[side] = STANDARD_INPUT, rows
    wanted = load_config(config if isinstance(config, RunConfig | None) else Path(config), values)
    reporter = reporter_for(progress)
    if in_memory:
        wanted = inherit(wanted, reporter)  # the live version's settings may name their columns
    reading, likely = split_columns(wanted)
    given: dict[Side, Labelled] = {}
    for side, rows in in_memory.items():
        own_labels = labels if side == "train" else None
        found = located(rows, own_labels, reading, f"the {side} data", likely)
        assert isinstance(found, Labelled)
        given[side] = noting_absent(found, likely)
    return run.run(wanted, address, reporter, given)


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
