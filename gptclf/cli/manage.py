"""Commands that look after a store."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.job import open_store
from gptclf.terminal import terminal


def promote(
    name: options.Name,
    number: options.Number = None,
    accept: Annotated[
        str | None, Option(metavar="REASON", help="Waive question 3 alone, on the record.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Make a version live. Exits with 3 unless the gate passed it."""
    from gptclf.store.live import promote

    opened = open_store(store)
    version = opened.version(name, number)
    promote(opened, version, accept)
    values = {"name": name, "version": version.number, "promoted": True}
    waiver = f" Question 3 is waived: {accept}" if accept else ""
    terminal.result([f"Promoted {version}.{waiver}"], values, as_json)


def rollback(
    name: options.Name,
    to: Annotated[int | None, Option(metavar="VERSION", help="One that has been live.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Undo the last promotion, and hold automatic ones."""
    from gptclf.store.live import roll_back

    version = roll_back(open_store(store), name, to)
    terminal.result([f"{version} is live."], {"name": name, "version": version.number}, as_json)


def release(name: options.Name, store: options.Store = None, as_json: options.Json = False) -> None:
    """Let runs promote by themselves again after a rollback."""
    from gptclf.store.live import release

    held = release(open_store(store), name)
    line = f"Released {name}." if held else f"{name} is not held."
    terminal.result([line], {"name": name, "released": held}, as_json)


def list_versions(store: options.Store = None, as_json: options.Json = False) -> None:
    """Show every version, its gate result, and what is live."""
    from gptclf.store.live import history

    opened = open_store(store)
    lines, rows = [], []
    for name in opened.names():
        entries = history(opened, name)
        pointer = entries[-1] if entries else None
        accepted = {entry.version: entry.accepted for entry in entries}
        for version in opened.versions(name):
            report = version.latest_report()
            state = "trained" if version.trained else "prepared"
            if report:
                state = "passed" if report.passed else "refused"
            test = version.manifest().evaluation.test if version.trained else None
            method = version.plan().spec.method
            is_live = pointer is not None and pointer.version == version.number
            held = is_live and entries[-1].action == "rollback"
            reason = accepted.get(version.number)
            rows.append(
                {
                    "name": name,
                    "version": version.number,
                    "method": method,
                    "state": state,
                    "accuracy": test and test.accuracy,
                    "live": is_live,
                    "held": held,
                    "accepted": reason,
                }
            )
            accuracy = f"{test.accuracy:.2%}" if test else "-"
            line = f"{name:<20} {version.number:>7}  {method:<10}  {accuracy:>8}  {state}"
            line += f", accepted ({reason})" if reason else ""
            lines.append(line + ", live" * is_live + ", held by a rollback" * held)
    header = f"{'NAME':<20} VERSION  {'METHOD':<10}  ACCURACY  STATE"
    terminal.result([header, *lines], {"versions": rows}, as_json)


def prune(
    name: Annotated[str | None, Argument(metavar="NAME", help="By default, every one.")] = None,
    keep: Annotated[int, Option(min=1, help="How many of the newest versions stay.")] = 5,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Delete old versions for good. The live one and its rollback target always stay."""
    from gptclf.store.pruning import prunable, prune

    opened, act = open_store(store), prunable if dry_run else prune
    gone = [v for own in ([name] if name else opened.names()) for v in act(opened, own, keep)]
    lines = [f"{'Would delete' if dry_run else 'Deleted'} {version}." for version in gone]
    values = {"pruned": [{"name": v.name, "version": v.number} for v in gone], "dry_run": dry_run}
    terminal.result(lines or ["There is nothing to prune."], values, as_json)


def export(
    name: options.Name,
    number: Annotated[
        int | None, Argument(metavar="VERSION", help="By default the live one, else the newest.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="By default, ./NAME-VERSION.")
    ] = None,
    merged: Annotated[
        bool, Option("--merged", help="Write lora as a whole model, and not as an adapter.")
    ] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Write a lora, last-block or full classifier for transformers or PEFT."""
    from gptclf.pipeline.export import export
    from gptclf.store.live import live

    opened = open_store(store)
    if number is None and (pointer := live(opened, name)):
        number = pointer.version
    version = opened.version(name, number)
    output = output or Path(f"{name}-{version.number}")
    kind = export(opened, version, output, merged=merged)
    values = {"name": name, "version": version.number, "format": kind, "output": str(output)}
    terminal.result([f"Wrote {version} to {output}, for {kind}."], values, as_json)
