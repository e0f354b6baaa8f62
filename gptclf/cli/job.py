"""The main job, whole and stage by stage."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gptclf.cli import options
from gptclf.cli.settings import configured
from gptclf.errors import RefusedError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.records.config import RunConfig
    from gptclf.store.store import Store

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@configured
def run(
    config: "RunConfig", address: options.Address = None, as_json: options.Json = False
) -> None:
    """Prepare, fine-tune, gate and promote a classifier. Exits with 3 if the gate refuses."""
    configure_torch()
    from gptclf.api.training import train
    from gptclf.cli.summaries import gate_lines, training_lines
    from gptclf.store.live import live

    done = train(config=config, address=address, progress=terminal)
    version = done.version
    lines = ["", *training_lines(done.manifest), *gate_lines(done.report, version.latest_page())]
    if done.promoted:
        lines.append(f"Promoted {version}. {next_command('serve', config.store)}")
        lines.append(next_command(f"predict {version.name} FILE --output FILE", config.store, "Or"))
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
        lines.append("Next: the same command, with a remedy or a reason from above dealt with")
    values = {
        "name": version.name,
        "version": version.number,
        "promoted": done.promoted,
        "gate": done.report.model_dump(mode="json"),
        "training": done.manifest.training.model_dump(),
        "exits": [one.model_dump() for one in done.manifest.spec.exits],
        **done.manifest.evaluation.model_dump(),
    }
    terminal.result(lines, values, as_json)
    if not done.report.passed:
        raise typer.Exit(RefusedError.exit_code)


@configured
def prepare(
    config: "RunConfig",
    address: Annotated[str | None, Option(hidden=True)] = None,  # it needs no Ray
    as_json: options.Json = False,
) -> None:
    """Start a new version: split the data, and store the base, suite and baseline."""
    from gptclf.pipeline.run import run_prepare

    _, version, dataset = run_prepare(config, terminal)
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
    configure_torch()
    from gptclf.cli.summaries import training_lines
    from gptclf.pipeline.run import run_finetune

    opened = open_store(store)
    version = opened.version(name, number)
    manifest = run_finetune(opened, version, address, terminal)
    values = {"name": name, "version": version.number, **manifest.evaluation.model_dump()}
    lines = [*training_lines(manifest), next_command(f"gate {name} {version.number}", store)]
    terminal.result(lines, values, as_json)


def configure_torch() -> None:
    """Set what torch reads as it loads. A command owns its process, as the library does not."""
    import psutil

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, and far fewer page faults
    # In a container with a CPU limit, torch would start a thread for each of the host's cores.
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        if (cores := max(1, quota // period)) < (psutil.cpu_count(logical=False) or 1):
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def open_store(given: str | None, *, create: bool = False) -> "Store":
    from gptclf.store.store import Store

    return Store.of(given, create=create)


def next_command(command: str, store: str | None, lead: str = "Next") -> str:
    return f"{lead}: gptclf {command}" + (f" --store {shlex.quote(store)}" if store else "")
