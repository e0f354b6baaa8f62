"""Commands that look after a store, and the one that serves it."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from gptclf.cli import options
from gptclf.cli.job import open_store
from gptclf.cli.terminal import terminal
from gptclf.config import DEFAULT_BASE


def promote(
    name: options.Name,
    number: options.Number = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Make a version live. Exits with 3 unless the gate passed it."""
    from gptclf.store.live import promote

    opened = open_store(store)
    version = opened.version(name, number)
    promote(opened, version)
    values = {"name": name, "version": version.number, "promoted": True}
    terminal.result([f"Promoted {version}."], values, as_json)


def rollback(
    name: options.Name,
    to: Annotated[int | None, Option(metavar="VERSION", help="One that has been live.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Undo the last promotion."""
    from gptclf.store.live import roll_back

    version = roll_back(open_store(store), name, to)
    terminal.result([f"{version} is live."], {"name": name, "version": version.number}, as_json)


def list_versions(store: options.Store = None, as_json: options.Json = False) -> None:
    """Show every version, its gate result, and what is live."""
    from gptclf.store.live import live

    opened = open_store(store)
    lines, rows = [], []
    for name in opened.names():
        pointer = live(opened, name)
        for version in opened.versions(name):
            report = version.latest_report()
            state = "trained" if version.trained else "prepared"
            if report:
                state = "passed" if report.passed else "refused"
            test = version.manifest().evaluation.test if version.trained else None
            method = version.plan().spec.method
            is_live = pointer is not None and pointer.version == version.number
            rows.append(
                {
                    "name": name,
                    "version": version.number,
                    "method": method,
                    "state": state,
                    "accuracy": test and test.accuracy,
                    "live": is_live,
                }
            )
            accuracy = f"{test.accuracy:.2%}" if test else "-"
            line = f"{name:<20} {version.number:>7}  {method:<10}  {accuracy:>8}  {state}"
            lines.append(line + (", live" if is_live else ""))
    header = f"{'NAME':<20} VERSION  {'METHOD':<10}  ACCURACY  STATE"
    terminal.result([header, *lines], {"versions": rows}, as_json)


def baseline(
    base: options.Base = None,
    suite: options.Suite = None,
    output: Annotated[Path | None, Option(help="Write a file in place of the store.")] = None,
    device: options.WantedDevice = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Record a base's greedy replies to the suite. Later runs are compared with these."""
    from gptclf.gate.suite import BUILT_IN, load_suite
    from gptclf.model.checkpoint import load_base
    from gptclf.model.hub import locate_base
    from gptclf.pipeline.prepare import record

    base = base or DEFAULT_BASE
    cases = load_suite(suite or BUILT_IN)
    recorded = record(base, load_base(locate_base(base)), cases, device or "auto", terminal)
    if output:
        output.write_bytes(recorded.to_bytes())
    else:
        open_store(store, create=True).add_baseline(recorded)
    results: dict[str, list[bool]] = {}
    for key, category in cases.categories.items():
        results.setdefault(category, []).append(recorded.outputs[key].passed)
    lines = [f"{category}: {base} passes {sum(r)} of {len(r)}" for category, r in results.items()]
    passes = {category: sum(passed) for category, passed in results.items()}
    values = {"base": recorded.base.model_dump(), "suite": recorded.suite, "passes": passes}
    terminal.result(lines, values, as_json)


def serve(
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    host: Annotated[str, Option(help="Requests are not authenticated.")] = "127.0.0.1",
    base: Annotated[
        str | None,
        Option(metavar="ID|DIR", help="Completes prompts. By default, the classifiers' base."),
    ] = None,
    device: options.WantedDevice = None,
    store: options.Store = None,
) -> None:
    """Serve the live classifiers beside the untouched base, until Ctrl-C."""
    from gptclf.serving.local import serving

    opened = open_store(store, create=base is not None)
    with serving(opened, base, device or "auto", host, port, terminal), suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
