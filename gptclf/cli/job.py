"""The main job, whole and stage by stage."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.terminal import terminal
from gptclf.config import Method, RunConfig, load_config, store_location
from gptclf.errors import RefusedError

if TYPE_CHECKING:
    from gptclf.store.store import Store

_FILE = "CSV, TSV or JSONL."
_COLUMN = "A name, or a position from 0."


def configured(action: Callable[[RunConfig, str | None, bool], None]) -> Callable[..., None]:
    """A command with the options of a run. `run` and `prepare` take the same ones."""

    def command(
        data: Annotated[
            Path | None, Argument(metavar="DATA", help=f"{_FILE} By default, a built-in sample.")
        ] = None,
        name: Annotated[str | None, Option(help="By default, from the file's name.")] = None,
        base: options.Base = None,
        method: Annotated[Method | None, Option(help="By default, readout.")] = None,
        validation: Annotated[Path | None, Option(help="By default, a tenth of DATA.")] = None,
        test: Annotated[Path | None, Option(help="By default, a tenth of DATA.")] = None,
        text_column: Annotated[str | None, Option(help=_COLUMN)] = None,
        label_column: Annotated[str | None, Option(help=_COLUMN)] = None,
        label_separator: Annotated[
            str | None, Option(help="Splits a label cell, for rows with several labels.")
        ] = None,
        encoding: Annotated[str | None, Option(help="Of files that are not Unicode.")] = None,
        lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
        epochs: Annotated[int | None, Option(help="By default, by the number of rows.")] = None,
        batch_size: Annotated[int | None, Option(help="Rows in a training step.")] = None,
        max_tokens: Annotated[int | None, Option(help="Longer texts keep their start.")] = None,
        target_precision: Annotated[
            float | None, Option(help="Abstain often enough for this share of answers to be right.")
        ] = None,
        seed: Annotated[int | None, Option(help="For the split and for training.")] = None,
        device: options.WantedDevice = None,
        suite: options.Suite = None,
        on_forgetting: options.Forgetting = None,
        no_promote: Annotated[bool, Option("--no-promote", help="Stop after the gate.")] = False,
        config: Annotated[Path | None, Option(help="A YAML file of these settings.")] = None,
        store: options.Store = None,
        address: options.Address = None,
        as_json: options.Json = False,
    ) -> None:
        given = {key: value for key, value in locals().items() if key in RunConfig.model_fields}
        given["promote"] = False if no_promote else None
        action(load_config(config, given), address, as_json)

    command.__doc__ = action.__doc__
    return command


@configured
def run(config: RunConfig, address: str | None, as_json: bool) -> None:
    """Prepare, fine-tune, gate and promote a classifier. Exits with 3 if the gate refuses."""
    from gptclf.cli.summaries import gate_lines, training_lines
    from gptclf.pipeline.run import run
    from gptclf.store.live import live

    done = run(config, address, terminal)
    version = done.version
    lines = ["", *training_lines(done.manifest), *gate_lines(version, done.report)]
    if done.promoted:
        lines.append(f"Promoted {version}. {_next('serve', config.store)}")
    elif done.report.passed:
        lines.append(_next(f"promote {version.name} {version.number}", config.store))
    else:
        pointer = live(done.store, version.name)
        stays = f" Version {pointer.version} stays live." if pointer else ""
        lines.append(f"Nothing was promoted.{stays}")
    values = {
        "name": version.name,
        "version": version.number,
        "promoted": done.promoted,
        "gate": done.report.model_dump(mode="json"),
        "training": done.manifest.training.model_dump(),
        **done.manifest.evaluation.model_dump(),
    }
    terminal.result(lines, values, as_json)
    if not done.report.passed:
        raise typer.Exit(RefusedError.exit_code)


@configured
def prepare(config: RunConfig, address: str | None, as_json: bool) -> None:
    """Start a new version: split the data, and store the base, suite and baseline."""
    from gptclf.pipeline.prepare import prepare

    _, version, dataset = prepare(config, terminal)
    values = {
        "name": version.name,
        "version": version.number,
        "labels": dataset.labels,
        "rows": {side: len(rows) for side, rows in dataset.sides.items()},
    }
    line = f"Prepared {version}. {_next(f'finetune {version.name}', config.store)}"
    terminal.result([line], values, as_json)


def finetune(
    name: options.Name,
    number: options.Number = None,
    store: options.Store = None,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Train a prepared version. Its data files must be where they were, unchanged."""
    from gptclf.cli.summaries import training_lines
    from gptclf.pipeline.prepare import reread
    from gptclf.pipeline.run import on_ray

    opened = open_store(store)
    version = opened.version(name, number)
    version.require_untrained()
    dataset = reread(version)
    with on_ray(opened, version, address, terminal) as workers:
        manifest = workers.finetune(dataset)
    values = {"name": name, "version": version.number, **manifest.evaluation.model_dump()}
    lines = [*training_lines(manifest), _next(f"gate {name} {version.number}", store)]
    terminal.result(lines, values, as_json)


def gate(
    name: options.Name,
    number: options.Number = None,
    on_forgetting: options.Forgetting = None,
    store: options.Store = None,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Run the regression suite on a trained version. Exits with 3 if the gate refuses."""
    from gptclf.cli.summaries import gate_lines
    from gptclf.pipeline.run import on_ray

    opened = open_store(store)
    version = opened.version(name, number)
    version.artifact_hash()  # an untrained version is refused before Ray starts
    with on_ray(opened, version, address, terminal) as workers:
        report = workers.gate(on_forgetting)
    lines = list(gate_lines(version, report))
    if report.passed:
        lines.append(_next(f"promote {name} {version.number}", store))
    terminal.result(lines, report.model_dump(mode="json"), as_json)
    if not report.passed:
        raise typer.Exit(RefusedError.exit_code)


def open_store(given: str | None, *, create: bool = False) -> "Store":
    from gptclf.store.store import Store

    return Store.open(store_location(given), create=create)


def _next(command: str, store: str | None) -> str:
    return f"Next: gptclf {command}" + (f" --store {shlex.quote(store)}" if store else "")
