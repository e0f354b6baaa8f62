"""The commands that inspect a file, or score it, without training."""

import os
import re
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from gptclf.choices import DEFAULT_BASE, FORMATS, MethodName
from gptclf.cli import options
from gptclf.cli.options import with_reading
from gptclf.errors import InputError, UnreachableError
from gptclf.progress import terminal

LiveNumber = Annotated[int | None, Option("--version", help="By default, the live one.")]
_MAX_CLASSES = 20


@with_reading
def inspect(
    reading: dict[str, Any],
    data: options.Data,
    base: options.Base = None,
    method: Annotated[MethodName | None, Option(help="To estimate. By default, readout.")] = None,
    max_tokens: Annotated[int | None, Option(help="Longer texts keep their start.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show how a file will be read, what it holds, and about how long training would take."""
    from gptclf.data.few_rows import is_few_shot
    from gptclf.data.profile import profile
    from gptclf.data.reader import read_labelled
    from gptclf.records.config import load_config

    config = load_config(None, reading | {"base": base, "method": method, "max_tokens": max_tokens})
    found = read_labelled(data, config)
    facts, rows = profile(found), len(found.rows)
    lines = [found.summary, f"Columns: {', '.join(map(repr, found.columns))}"]
    lines.append(f"{len(facts.labels):,} classes{', multi-label' if facts.multi_label else ''}:")
    for label, count in list(facts.labels.items())[:_MAX_CLASSES]:
        lines.append(f"  {count:>9,} {count / rows:>6.1%}  {label}")
    if len(facts.labels) > _MAX_CLASSES:
        lines.append(f"  and so on, down to {min(facts.labels.values()):,} (--json has them all)")
    for typed, usual in facts.respelled.items():
        lines.append(f"The label {typed!r} is read as {usual!r}")
    lines.append(
        f"{facts.repeats:,} rows repeat an earlier text; "
        f"{facts.conflicts:,} texts recur with different labels"
    )
    values = {
        "rows": found.records,
        "usable_rows": rows,
        "set_aside": found.set_aside,
        "columns": found.columns,
        "text_column": found.text_columns if found.text_columns[1:] else found.text_columns[0],
        "label_column": found.label_column,
        **asdict(facts),
    }

    from gptclf.stages.inspection import estimate  # only now, because it imports torch

    if is_few_shot(found.rows, facts.labels, facts.multi_label, config.wants_few_shot):
        config = config.model_copy(update={"method": "few-shot"})
    try:
        cost = estimate(found.rows, config)
    except UnreachableError as error:
        lines.append(f"Lengths and time are unknown: {error}")
    else:
        seconds = cost.seconds
        time = f"{round(seconds, -1)} s" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
        lines += [
            f"Tokens in a text: median {cost.median_tokens:,}, longest {cost.longest_tokens:,}; "
            f"{cost.cut_share:.1%} would be cut to {cost.max_tokens}",
            f"Training {config.method} on {base or DEFAULT_BASE}: roughly {time} on {cost.device}",
        ]
        values |= asdict(cost)
    terminal.result(lines, values, as_json)


@with_reading
def predict(
    reading: dict[str, Any],
    name: options.Name,
    file: Annotated[
        str | None, Argument(metavar="FILE", help=f"{FORMATS} By default, standard input.")
    ] = None,
    text: Annotated[list[str] | None, Option(help="In place of a file. Repeatable.")] = None,
    output: Annotated[
        str | None,
        Option(metavar="FILE", help="Its extension names the format. By default, CSV is printed."),
    ] = None,
    number: LiveNumber = None,
    device: options.WantedDevice = None,
    precision: options.Lowest = "int8",
    store: options.Store = None,
    address: Annotated[
        str | None, Option(metavar="HOST:PORT|auto", help="Use Ray Data on this cluster.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="On a cluster. By default, one for each GPU or node.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Add a label and a confidence to each row of a file or a pipe, or classify a text."""
    from gptclf.api import load

    if file and file != "-" and not (text or "://" in file or os.path.lexists(file)):
        if " " not in file or re.search(r"^[./~]|\.[A-Za-z]\w{1,6}$", file):
            raise InputError(f"cannot read {file}: there is no such file. For a text, give --text")
        text, file = [file], None
    if text and (file or output or address):
        raise InputError("a text takes no FILE, --output or --address")
    if not text and file is None and sys.stdin.isatty():
        raise InputError("give a FILE, a pipe or --text")
    if as_json and not text and output in (None, "-"):
        raise InputError("with --json, standard output is taken: give --output, such as out.jsonl")
    predictor = load(name, number, store=store, device=device or "auto", precision=precision)
    values = {"name": name, "version": predictor.version}
    if text:
        answers = predictor.answers(text)
        lines = [f"{_shown(one)} ({sure})" if sure else _shown(one) for one, sure, _ in answers]
        terminal.result(lines, values | {"answers": [one._asdict() for one in answers]}, as_json)
        return
    rows = predictor.predict_file(
        file or "-", output, address=address, workers=workers, progress=terminal, **reading
    )
    if output not in (None, "-"):
        line = f"Wrote {rows:,} rows to {output}, scored by {name} version {predictor.version}."
        terminal.result([line], values | {"rows": rows, "output": output}, as_json)


@with_reading
def evaluate(
    reading: dict[str, Any],
    name: options.Name,
    file: Annotated[str, Argument(metavar="FILE", help=FORMATS)],
    number: LiveNumber = None,
    device: options.WantedDevice = None,
    precision: options.Lowest = "int8",
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Score a classifier on any labelled file, with the metrics of a run."""
    from gptclf.api import load
    from gptclf.gate.report.words import score_lines

    predictor = load(name, number, store=store, device=device or "auto", precision=precision)
    scores = predictor.evaluate(file, progress=terminal, **reading)
    subject = f"{name} version {predictor.version}"
    values = {"name": name, "version": predictor.version, **scores.model_dump()}
    terminal.result(list(score_lines(subject, scores, predictor.multi_label)), values, as_json)


def _shown(label: str | list[str] | None) -> str:
    return (", ".join(label) if isinstance(label, list) else label) or "no label"
