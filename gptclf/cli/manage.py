"""The commands that look after a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.options import next_command, open_store
from gptclf.errors import GptclfError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.store.store import Version

BareName = Annotated[str, Argument(metavar="NAME", help="The classifier.")]


def promote(
    name: options.Name,
    number: options.Number = None,
    accept: Annotated[
        str | None, Option(metavar="REASON", help="Waive question 3 alone, on the record.")
    ] = None,
    shadow: Annotated[
        bool, Option("--shadow", help="Only score it beside the live version, which answers.")
    ] = False,
    canary: Annotated[
        float | None, Option(metavar="PERCENT", help="Let it answer this share of the texts.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Make a version live, or try it first. Exits with 3 unless the gate passed it."""
    from gptclf.store.live import promote, to_promote

    opened = open_store(store)
    version = to_promote(opened, name, number)
    promote(opened, version, accept, shadow=shadow, canary=canary)
    name, on_trial = version.name, shadow or canary is not None
    values = {"name": name, "version": version.number, "promoted": not on_trial}
    waiver = f" Question 3 is waived: {accept}" if accept else ""
    lines = [f"Promoted {version}.{waiver}"]
    if on_trial:
        role = f"answers {canary:g}% of the texts" if canary else "shadows the live version"
        lines = [
            f"{version} {role}.{waiver}",
            next_command(f"promote {name}@{version.number}", store, "To make it live"),
            next_command(f"rollback {name}", store, "To end the trial"),
        ]
    terminal.result(lines, values | {"shadow": shadow, "canary": canary}, as_json)


def rollback(
    name: BareName,
    to: Annotated[int | None, Option(metavar="VERSION", help="One that has been live.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """End a trial, or else undo the last promotion. Automatic promotions are then held."""
    from gptclf.store.live import roll_back

    version = roll_back(open_store(store), name, to)
    terminal.result([f"{version} is live."], {"name": name, "version": version.number}, as_json)


def release(name: BareName, store: options.Store = None, as_json: options.Json = False) -> None:
    """Let runs promote by themselves again after a rollback."""
    from gptclf.store.live import release

    held = release(open_store(store), name)
    line = f"Released {name}." if held else f"{name} is not held."
    terminal.result([line], {"name": name, "released": held}, as_json)


def list_versions(store: options.Store = None, as_json: options.Json = False) -> None:
    """Show every version, its gate result, and what is live or on trial."""
    from gptclf.store.live import read_log

    opened = open_store(store)
    table, rows = [(f"{'NAME':<20} VERSION  {'METHOD':<10}", "BASE", "ACCURACY  STATE")], []
    for name in opened.names():
        log = read_log(opened, name)
        accepted, candidate = log.waivers(), log.recent[-1].candidate if log.recent else None
        for version in opened.versions(name):
            method, base, state, accuracy = _describe(version)
            trial = candidate if candidate and candidate.version == version.number else None
            is_live = bool(log.recent) and log.recent[-1].version == version.number
            held = is_live and log.recent[-1].action == "rollback"
            reason = accepted.get(version.number)
            rows.append(
                {
                    "name": name,
                    "version": version.number,
                    "method": method,
                    "base": base,
                    "state": state,
                    "accuracy": accuracy,
                    "live": is_live,
                    "held": held,
                    "accepted": reason,
                    "shadow": bool(trial and trial.role == "shadow"),
                    "canary": trial.percent if trial else None,
                }
            )
            score = "-" if accuracy is None else f"{accuracy:.2%}"
            state += f", accepted ({reason})" if reason else ""
            state += ", live" if is_live else ""
            state += ", held by a rollback" if held else ""
            state += f", {trial}" if trial else ""
            start = f"{name:<20} {version.number:>7}  {method or '-':<10}"
            table.append((start, base or "-", f"{score:>8}  {state}"))
    width = max(len(base) for _, base, _ in table)
    lines = [f"{start}  {base:<{width}}  {end}" for start, base, end in table]
    terminal.result(lines, {"versions": rows, "skipped": opened.folder.skipped}, as_json)


def prune(
    name: Annotated[str | None, Argument(metavar="NAME", help="By default, every one.")] = None,
    keep: Annotated[int, Option(min=1, help="How many of the newest versions stay.")] = 5,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Delete old versions for good. The live one, its rollback target and one on trial stay."""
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
    from gptclf.records.version import split_version
    from gptclf.stages.export import export
    from gptclf.store.live import live

    opened = open_store(store)
    name, number = split_version(name, number)
    if number is None and (pointer := live(opened, name)):
        number = pointer.version
    version = opened.version(name, number)
    output = output or Path(f"{name}-{version.number}")
    kind = export(opened, version, output, merged=merged)
    values = {"name": name, "version": version.number, "format": kind, "output": str(output)}
    terminal.result([f"Wrote {version} to {output}, for {kind}."], values, as_json)


def _describe(version: Version) -> tuple[str | None, str | None, str, float | None]:
    """Return a version's method, base, state and accuracy, as far as its records can be read."""
    files, method, base, accuracy = version.folder, None, None, None
    skipped = len(files.skipped)
    state = "trained" if version.trained else "prepared"
    with files.skipping():
        plan = version.plan()
        method, base = plan.spec.method, plan.base.id
    with files.skipping():
        if state == "trained" and (test := version.manifest().evaluation.test):
            accuracy = test.accuracy
    with files.skipping():
        if report := version.latest_report():
            state = "passed" if report.passed else "refused"
    return method, base, "damaged" if len(files.skipped) > skipped else state, accuracy
