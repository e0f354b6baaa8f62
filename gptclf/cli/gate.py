"""The gate's commands: judging, recording baselines, and writing cases."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gptclf.choices import DEFAULT_BASE, FORMATS
from gptclf.cli import options
from gptclf.cli.job import next_command, open_store
from gptclf.cli.options import with_reading
from gptclf.errors import InputError, RefusedError
from gptclf.progress import terminal

DEFAULT_OUTPUT = Path("gptclf-report")


def gate(
    name: Annotated[str | None, Argument(metavar="NAME", help="The classifier.")] = None,
    number: options.Number = None,
    on_forgetting: options.Forgetting = None,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="DIR", help="In place of NAME: a Hugging Face model or PEFT LoRA adapter."),
    ] = None,
    base: Annotated[
        str | None, Option(metavar="ID|DIR", help="What the checkpoint was tuned from.")
    ] = None,
    suite: options.Suite = None,
    cases: options.Cases = None,
    device: options.WantedDevice = None,
    output: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Gets junit.xml, report.json and report.html. "
            f"For a checkpoint, by default ./{DEFAULT_OUTPUT}.",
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

    output = output or (DEFAULT_OUTPUT if checkpoint else None)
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
    from gptclf.gate.suite import load_suite
    from gptclf.inference.engine import Engine
    from gptclf.model.checkpoint import load_base, locate_base

    base, chosen = base or DEFAULT_BASE, load_suite(suite, cases or [])
    engine = Engine(load_base(locate_base(base)), choose_device(device or "auto", strict=True))
    recorded = record_baseline(engine, base, chosen, terminal)
    if output:
        output.write_bytes(recorded.to_bytes())
    else:
        open_store(store, create=True).add_baseline(recorded)
    lines, passes = [], {}
    for category in dict.fromkeys(chosen.categories.values()):
        own = [o for key, o in recorded.outputs.items() if chosen.categories[key] == category]
        passes[category] = sum(o.passed for o in own)
        hinted = sum(o.passed and o.hinted for o in own)
        lines.append(
            f"{category}: {base} passes {passes[category]} of {len(own)}, {hinted} by hints"
        )
    values = {"base": recorded.base.model_dump(), "suite": recorded.suite, "passes": passes}
    terminal.result(lines, values, as_json)


@with_reading
def scaffold(
    reading: dict[str, Any],
    data: Annotated[str, Argument(metavar="DATA", help=FORMATS)],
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
