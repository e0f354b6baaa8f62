"""The main job's commands: whole, stage by stage, and submitted to a cluster."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.options import configured
from gptclf.errors import RefusedError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.cluster.submit import Cluster
    from gptclf.records.config import RunConfig
    from gptclf.store.store import Store


@configured
def run(
    config: "RunConfig", address: options.Address = None, as_json: options.Json = False
) -> None:
    """Prepare, fine-tune, gate and promote a classifier. Exits with 3 if the gate refuses."""
    from gptclf.api import train
    from gptclf.gate.report.words import gate_lines, training_lines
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
    from gptclf.job import run_prepare

    _, version, dataset, _ = run_prepare(config, terminal)
    values = {
        "name": version.name,
        "version": version.number,
        "labels": dataset.labels,
        "rows": {split: len(rows) for split, rows in dataset.splits.items()},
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
    from gptclf.gate.report.words import training_lines
    from gptclf.job import run_finetune

    opened = open_store(store)
    version = opened.version(name, number)
    manifest = run_finetune(opened, version, address, terminal)
    values = {"name": name, "version": version.number, **manifest.evaluation.model_dump()}
    lines = [*training_lines(manifest), next_command(f"gate {name} {version.number}", store)]
    terminal.result(lines, values, as_json)


def open_store(given: str | None, *, create: bool = False) -> "Store":
    from gptclf.store.store import Store

    return Store.of(given, create=create)


def next_command(command: str, store: str | None, lead: str = "Next") -> str:
    return f"{lead}: gptclf {command}" + (f" --store {shlex.quote(store)}" if store else "")


Url = Annotated[str, Option(metavar="URL", help="Ray's API, such as http://HOST:8265.")]


@configured
def submit(
    config: "RunConfig",
    address: Url,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
    as_json: options.Json = False,
) -> None:
    """`run` as a job on a Ray cluster, with your files uploaded. Exits with the job's code.

    The token comes from $RAY_AUTH_TOKEN. Ctrl-C stops the job.
    """
    from gptclf.cluster.submit import Cluster

    cluster = Cluster(address, terminal)
    job = cluster.submit(config)
    if detach:
        line = f"Submitted {job}. Next: gptclf attach {job} --address {shlex.quote(address)}"
        terminal.result([line], {"job": job}, as_json)
        return
    try:
        terminal.say(f"Submitted {job}")
        _follow(cluster, job, as_json)
    except KeyboardInterrupt:
        cluster.stop(job)
        terminal.say(f"Stopped {job}. The same command resumes its training")
        raise


def attach(
    job: Annotated[str, Argument(metavar="JOB", help="The id that `submit` printed.")],
    address: Url,
    as_json: options.Json = False,
) -> None:
    """Show a submitted job's log, and exit with its code. Ctrl-C leaves it running."""
    from gptclf.cluster.submit import Cluster

    _follow(Cluster(address, terminal), job, as_json)


def _follow(cluster: "Cluster", job: str, as_json: bool) -> None:
    code, result = cluster.follow(job)
    ending = {0: "finished", 3: "was refused by the gate"}.get(code, "failed")
    terminal.result([f"The job {job} {ending}."], result | {"job": job}, as_json)
    raise typer.Exit(code)
