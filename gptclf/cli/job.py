"""The main job, whole and stage by stage."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.terminal import terminal
from gptclf.config import MODULES, USUAL_MIX, Method, RunConfig, load_config, store_location
from gptclf.errors import InputError, RefusedError

if TYPE_CHECKING:
    from gptclf.store.store import Store


def configured(action: Callable[[RunConfig, str | None, bool], None]) -> Callable[..., None]:
    """A command with the options of a run. `run` and `prepare` take the same ones."""

    def command(
        data: Annotated[
            Path | None,
            Argument(metavar="DATA", help=f"{options.FILE} By default, a built-in sample."),
        ] = None,
        name: Annotated[str | None, Option(help="By default, from the file's name.")] = None,
        base: options.Base = None,
        method: Annotated[Method | None, Option(help="By default, readout.")] = None,
        validation: Annotated[Path | None, Option(help="By default, a tenth of DATA.")] = None,
        test: Annotated[Path | None, Option(help="By default, a tenth of DATA.")] = None,
        text_column: options.Column = None,
        label_column: options.Column = None,
        label_separator: Annotated[
            str | None, Option(help="Splits a label cell, for rows with several labels.")
        ] = None,
        encoding: options.Encoding = None,
        lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
        rank: Annotated[int | None, Option(help="Of the adapters. By default, 16.")] = None,
        modules: Annotated[
            str | None, Option(help=f"Those with adapters. By default, {','.join(MODULES)}.")
        ] = None,
        mix: Annotated[
            float | None, Option(help=f"General instructions for each row, such as {USUAL_MIX}.")
        ] = None,
        mix_data: Annotated[
            Path | None, Option(help="Your own prompts and replies to mix.")
        ] = None,
        epochs: Annotated[int | None, Option(help="By default, by the number of rows.")] = None,
        batch_size: Annotated[int | None, Option(help="Rows in a training step.")] = None,
        max_tokens: Annotated[int | None, Option(help="Longer texts keep their start.")] = None,
        target_precision: Annotated[
            float | None, Option(help="Abstain often enough for this share of answers to be right.")
        ] = None,
        seed: Annotated[int | None, Option(help="For the split and for training.")] = None,
        device: options.WantedDevice = None,
        suite: options.Suite = None,
        cases: options.Cases = None,
        on_forgetting: options.Forgetting = None,
        minimum: Annotated[
            list[str] | None,
            Option(metavar="SCORE=X", help="Such as accuracy=0.9 or recall:spam=0.95. Repeatable."),
        ] = None,
        pinned: Annotated[Path | None, Option(help="Labelled rows that must all be right.")] = None,
        no_inherit: Annotated[
            bool,
            Option("--no-inherit", help="Drop the live version's minimums, pinned rows and order."),
        ] = False,
        no_examples: Annotated[
            bool, Option("--no-examples", help="Keep your texts out of the report.")
        ] = False,
        no_promote: Annotated[bool, Option("--no-promote", help="Stop after the gate.")] = False,
        config: Annotated[Path | None, Option(help="A YAML file of these settings.")] = None,
        store: options.Store = None,
        address: options.Address = None,
        as_json: options.Json = False,
    ) -> None:
        given = {key: value for key, value in locals().items() if key in RunConfig.model_fields}
        switches = {"promote": no_promote, "inherit": no_inherit, "examples": no_examples}
        given |= {key: False for key, off in switches.items() if off}
        given["minimums"] = dict(map(_minimum, minimum)) if minimum else None
        action(load_config(config, given), address, as_json)

    command.__doc__ = action.__doc__
    return command


def _minimum(given: str) -> tuple[str, str]:
    score, _, value = given.rpartition("=")
    if not score:
        raise InputError(f"--minimum takes SCORE=X, such as accuracy=0.9, and not {given!r}")
    return score, value


@configured
def run(config: RunConfig, address: str | None, as_json: bool) -> None:
    """Prepare, fine-tune, gate and promote a classifier. Exits with 3 if the gate refuses."""
    from gptclf.cli.summaries import gate_lines, training_lines
    from gptclf.pipeline.run import run
    from gptclf.store.live import live

    done = run(config, address, terminal)
    version = done.version
    lines = ["", *training_lines(done.manifest), *gate_lines(done.report, version.latest_page())]
    if done.promoted:
        lines.append(f"Promoted {version}. {next_command('serve', config.store)}")
    elif done.report.passed:
        if config.promote:
            lines.append(
                f"Not promoted: a rollback holds {version.name} until someone promotes a version "
                f"or runs `gptclf release {version.name}`."
            )
        lines.append(next_command(f"promote {version.name} {version.number}", config.store))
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
    line = f"Prepared {version}. {next_command(f'finetune {version.name}', config.store)}"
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
    from gptclf.pipeline.prepare import reread, with_general
    from gptclf.pipeline.run import on_ray

    opened = open_store(store)
    version = opened.version(name, number)
    version.require_untrained()
    plan = version.plan()
    dataset = with_general(reread(version), plan.config, opened.suite(plan.suite), terminal)
    with on_ray(opened, version, address, terminal) as workers:
        manifest = workers.finetune(dataset)
    values = {"name": name, "version": version.number, **manifest.evaluation.model_dump()}
    lines = [*training_lines(manifest), next_command(f"gate {name} {version.number}", store)]
    terminal.result(lines, values, as_json)


def open_store(given: str | None, *, create: bool = False) -> "Store":
    from gptclf.store.store import Store

    return Store.open(store_location(given), create=create)


def next_command(command: str, store: str | None) -> str:
    return f"Next: gptclf {command}" + (f" --store {shlex.quote(store)}" if store else "")
