"""The commands that look after a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.options import open_store
from gptclf.errors import GptclfError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.store.store import Version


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
    from gptclf.store.live import read_log

    opened = open_store(store)
    lines, rows = [f"{'NAME':<20} VERSION  {'METHOD':<10}  ACCURACY  STATE"], []
    for name in opened.names():
        log = read_log(opened, name)
        accepted = {entry.version: entry.accepted for entry in log.entries}
        for version in opened.versions(name):
            method, state, accuracy = _describe(version)
            is_live = bool(log.recent) and log.recent[-1].version == version.number
            held = is_live and log.recent[-1].action == "rollback"
            reason = accepted.get(version.number)
            rows.append(
                {
                    "name": name,
                    "version": version.number,
                    "method": method,
                    "state": state,
                    "accuracy": accuracy,
                    "live": is_live,
                    "held": held,
                    "accepted": reason,
                }
            )
            score = "-" if accuracy is None else f"{accuracy:.2%}"
            line = f"{name:<20} {version.number:>7}  {method or '-':<10}  {score:>8}  {state}"
            line += f", accepted ({reason})" if reason else ""
            line += ", live" if is_live else ""
            lines.append(line + (", held by a rollback" if held else ""))
    terminal.result(lines, {"versions": rows, "skipped": opened.folder.skipped}, as_json)


def prune(
    name: Annotated[str | None, Argument(metavar="NAME", help="By default, every one.")] = None,
    keep: Annotated[int, Option(min=1, help="How many of the newest versions stay.")] = 5,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Delete old versions for good. The live one and its rollback target always stay."""
    from gptclf.store.live import prunable, prune

    opened, act = open_store(store), prunable if dry_run else prune
    gone = [v for own in ([name] if name else opened.names()) for v in act(opened, own, keep)]
    lines = [f"{'Would delete' if dry_run else 'Deleted'} {version}." for version in gone]
    if not dry_run:
        try:
            lines += [f"Removed the unfinished {place}." for place in opened.folder.clean_up()]
        except GptclfError as error:
            opened.folder.skip(f"unfinished writes were not looked for: {error}")
    pruned = [{"name": version.name, "version": version.number} for version in gone]
    values = {"pruned": pruned, "dry_run": dry_run, "skipped": opened.folder.skipped}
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
    from gptclf.stages.export import export
    from gptclf.store.live import live

    opened = open_store(store)
    if number is None and (pointer := live(opened, name)):
        number = pointer.version
    version = opened.version(name, number)
    output = output or Path(f"{name}-{version.number}")
    kind = export(opened, version, output, merged=merged)
    values = {"name": name, "version": version.number, "format": kind, "output": str(output)}
    terminal.result([f"Wrote {version} to {output}, for {kind}."], values, as_json)


def _describe(version: Version) -> tuple[str | None, str, float | None]:
    """Return a version's method, state and accuracy, as far as its records can be read."""
    files, method, accuracy = version.folder, None, None
    skipped = len(files.skipped)
    state = "trained" if version.trained else "prepared"
    with files.skipping():
        method = version.plan().spec.method
    with files.skipping():
        if state == "trained" and (test := version.manifest().evaluation.test):
            accuracy = test.accuracy
    with files.skipping():
        if report := version.latest_report():
            state = "passed" if report.passed else "refused"
    return method, "damaged" if len(files.skipped) > skipped else state, accuracy
