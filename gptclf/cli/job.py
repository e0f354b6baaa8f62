"""The main job's commands: whole, stage by stage, on a cluster, and those that set up its gate."""

import json
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gptclf.choices import DEFAULT_BASE
from gptclf.cli import options
from gptclf.cli.options import next_command, open_store, with_config, with_reading
from gptclf.errors import InputError, RefusedError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.cluster.submit import Cluster
    from gptclf.records.config import RunConfig

DEFAULT_REPORT = Path("gptclf-report")
Url = Annotated[str, Option(metavar="URL", help="Ray's API, such as http://HOST:8265.")]


@with_config
def run(
    config: RunConfig,
    address: options.Address = None,
    to_label: Annotated[
        Path | None,
        Option(metavar="FILE", help="Gets the unlabelled rows that are most worth labelling."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Prepare, fine-tune, gate and promote a classifier. Exits with 3 if the gate refuses."""
    from gptclf.api import train
    from gptclf.gate.report.words import gate_lines, to_label_lines, training_lines
    from gptclf.stages.inputs import sheet_to_label
    from gptclf.store.live import live

    with sheet_to_label(to_label, config) if to_label else nullcontext() as write:
        done = train(config=config, address=address, progress=terminal)
        written = write(done.to_label) if write else 0
    version = done.version
    lines = ["", *training_lines(done.manifest), *gate_lines(done.report, version.latest_page())]
    if done.promoted:
        lines.append(f"Promoted {version}. {next_command('serve', config.store)}")
        lines.append(next_command(f"predict {version.name} FILE --output FILE", config.store, "Or"))
    elif done.report.passed:
        pointer = live(done.store, version.name)
        if config.promote and pointer and (trial := pointer.candidate):
            lines.append(f"Not promoted: version {trial.version} is on trial as a {trial.role}.")
        elif config.promote:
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
    if to_label:
        lines.append(f"Wrote the {written:,} rows that are most worth labelling to {to_label}.")
    elif done.to_label:
        lines += to_label_lines(done.to_label, version.plan().config.examples)
    values = {
        "name": version.name,
        "version": version.number,
        "promoted": done.promoted,
        "gate": done.report.model_dump(mode="json"),
        "training": done.manifest.training.model_dump(),
        "to_label": done.to_label if version.plan().config.examples else [],
        "exits": [one.model_dump() for one in done.manifest.spec.exits],
        **done.manifest.evaluation.model_dump(),
    }
    terminal.result(lines, values, as_json)
    if not done.report.passed:
        raise typer.Exit(RefusedError.exit_code)


@with_config
def prepare(
    config: RunConfig,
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
    name, manifest = version.name, run_finetune(opened, version, address, terminal)
    values = {"name": name, "version": version.number, **manifest.evaluation.model_dump()}
    lines = [*training_lines(manifest), next_command(f"gate {name} {version.number}", store)]
    terminal.result(lines, values, as_json)


def gate(
    name: Annotated[str | None, Argument(metavar="NAME", help="The classifier.")] = None,
    number: options.Number = None,
    on_forgetting: options.Forgetting = None,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="DIR", help="In place of NAME: a Hugging Face model or PEFT LoRA adapter."),
    ] = None,
    base: Annotated[
        str | None, Option(metavar="ID[@REVISION]|DIR", help="What the checkpoint was tuned from.")
    ] = None,
    suite: options.Suite = None,
    cases: options.Cases = None,
    device: options.WantedDevice = None,
    output: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Gets junit.xml, report.json and report.html. "
            f"For a checkpoint, by default ./{DEFAULT_REPORT}.",
        ),
    ] = None,
    store: options.Store = None,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Judge a trained version, or anyone's fine-tune. Exits with 3 if the gate refuses."""
    if checkpoint and (name or on_forgetting or address or not base):
        raise InputError("--checkpoint needs --base, and no NAME, --on-forgetting or --address")
    if not checkpoint and (not name or base or suite or cases or device):
        raise InputError(
            "give a NAME, or --checkpoint DIR --base ID. A NAME keeps the base, cases and device "
            "that it was prepared with"
        )
    from gptclf.api import run_gate
    from gptclf.gate.report import clear_report, write_report
    from gptclf.gate.report.page import as_page
    from gptclf.gate.report.words import gate_lines
    from gptclf.gate.suite import load_suite
    from gptclf.records.config import store_location
    from gptclf.records.gate import AnyReport
    from gptclf.store.files import MARKER, files_at

    output = output or (DEFAULT_REPORT if checkpoint else None)
    if output:
        clear_report(output)
    report: AnyReport
    if checkpoint and base:
        from gptclf.stages.gate import gate_checkpoint

        has_store = store or files_at(store_location(store)).exists(MARKER)
        stored = open_store(store).baselines() if has_store else []
        chosen = load_suite(suite, cases or [])
        report = gate_checkpoint(checkpoint, base, chosen, stored, device or "auto", terminal)
        page, after = as_page(report), []
    else:
        assert name
        opened = open_store(store)
        version = opened.version(name, number)
        name = version.name
        report = run_gate(
            name,
            version.number,
            on_forgetting=on_forgetting,
            store=opened,
            address=address,
            progress=terminal,
        )
        path, page = version.latest_page(), version.page(version.reports()[-1]).decode()
        after = [next_command(f"promote {name} {report.version}", store)] if report.passed else []
    if output:
        path = str(write_report(output, report, page))
    terminal.result([*gate_lines(report, path), *after], report.model_dump(mode="json"), as_json)
    if not report.passed:
        raise typer.Exit(RefusedError.exit_code)


@with_config
def submit(
    config: RunConfig,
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


def baseline(
    base: options.Base = None,
    suite: options.Suite = None,
    cases: options.Cases = None,
    output: Annotated[Path | None, Option(help="Write a file in place of the store.")] = None,
    device: options.WantedDevice = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Record a base's greedy replies to the suite. Later runs are compared with these."""
    from gptclf.backends import choose_device
    from gptclf.gate.baseline import record_baseline
    from gptclf.gate.noise import with_noise
    from gptclf.gate.suite import load_suite
    from gptclf.inference.engine import Engine
    from gptclf.model.checkpoint import load_base
    from gptclf.model.hub import locate_base

    base, chosen = base or DEFAULT_BASE, load_suite(suite, cases or [])
    where = choose_device(device or "auto", strict=True)
    engine = Engine(load_base(locate_base(base), where), where)
    chosen = chosen.widened(chat=bool(engine.base.tokenizer.chat_template))
    recorded = record_baseline(engine, base, chosen, terminal)
    recorded = with_noise(engine.base, chosen, recorded, terminal)
    if output:
        output.write_bytes(recorded.to_bytes())
    else:
        open_store(store, create=True).add_baseline(recorded)
    lines, passes = [], {}
    for category in dict.fromkeys(chosen.categories[case.id] for case in chosen.cases):
        own = [o for key, o in recorded.outputs.items() if chosen.categories[key] == category]
        passes[category] = sum(o.passed for o in own)
        hinted = sum(o.passed and o.hinted for o in own)
        firm = sum(o.firm for o in own)
        share = f"{passes[category]} of {len(own)}"
        lines.append(f"{category}: {base} passes {share}, {hinted} by hints, {firm} firmly")
    values = {"base": recorded.base.model_dump(), "suite": recorded.suite, "passes": passes}
    terminal.result(lines, values, as_json)


@with_reading
def scaffold(
    reading: dict[str, Any],
    data: options.Data,
    output: Annotated[Path, Option(help="Its name is the category.")] = Path("own-task.jsonl"),
    count: Annotated[int, Option(min=1, max=1000)] = 20,
    as_json: options.Json = False,
) -> None:
    """Write adjacent cases from your own texts, to edit and then give to --cases."""
    from gptclf.data.reader import read_labelled
    from gptclf.gate.suite import scaffold
    from gptclf.records.config import Reading

    written = list(scaffold(read_labelled(data, Reading.checked(reading, "options")).rows, count))
    try:
        with output.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(case, ensure_ascii=False) + "\n" for case in written)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
    lines = [
        f"Wrote {len(written)} cases to {output}. They quote your texts, and a run stores them.",
        f"Edit them, add your own, and give `gptclf run` the option --cases {output}",
    ]
    terminal.result(lines, {"cases": len(written), "output": str(output)}, as_json)


def _follow(cluster: Cluster, job: str, as_json: bool) -> None:
    code, result = cluster.follow(job)
    ending = {0: "finished", 3: "was refused by the gate"}.get(code, "failed")
    terminal.result([f"The job {job} {ending}."], result | {"job": job}, as_json)
    raise typer.Exit(code)
