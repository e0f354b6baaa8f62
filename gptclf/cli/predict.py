"""The commands that inspect a file, or score it, without training."""

import os
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gptclf.choices import FORMATS
from gptclf.cli import options
from gptclf.cli.options import with_reading
from gptclf.errors import InputError, UnreachableError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.stages.predict import Answer

LiveNumber = Annotated[int | None, Option("--version", help="By default, the live one.")]
_MAX_CLASSES = 20


@with_reading
def inspect(
    reading: dict[str, Any],
    data: options.Data,
    base: options.Base = None,
    max_tokens: Annotated[int | None, Option(help="Longer texts are cut.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show how a file will be read, and what it holds."""
    from gptclf.data.profile import profile
    from gptclf.data.reader import read_labelled
    from gptclf.records.config import load_config

    config = load_config(None, reading | {"base": base, "max_tokens": max_tokens})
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
        "text_column": _one_or_all(found.text_columns),
        "label_column": _one_or_all(found.label_columns),
        **asdict(facts),
    }

    from gptclf.stages.inspection import text_lengths  # only now, because it imports torch

    try:
        lengths = text_lengths(found.rows, config)
    except UnreachableError as error:
        lines.append(f"Lengths in tokens are unknown: {error}")
    else:
        lines.append(
            f"Tokens in a text: median {lengths.median_tokens:,}, longest "
            f"{lengths.longest_tokens:,}; {lengths.cut_share:.1%} would be cut to "
            f"{lengths.max_tokens}"
        )
        values |= asdict(lengths)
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
    """Add a label, a confidence and a novelty to each row of a file, or classify a text."""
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
    name = predictor.name
    values = {"name": name, "version": predictor.version}
    for key in reading:
        if text or "label" in key:
            terminal.say(f"--{key.replace('_', '-')} does not apply to what is scored")
    if text:
        answers = predictor.answers(text)
        lines = list(map(_shown, answers))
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
    subject = f"{predictor.name} version {predictor.version}"
    values = {"name": predictor.name, "version": predictor.version, **scores.model_dump()}
    terminal.result(list(score_lines(subject, scores, predictor.multi_label)), values, as_json)


def _one_or_all(columns: list[str | int]) -> object:
    return columns if columns[1:] else columns[0]


def _shown(answer: Answer) -> str:
    label = ", ".join(answer.label) if isinstance(answer.label, list) else answer.label
    figures = [f"{answer.confidence}"] if answer.confidence else []
    if answer.novelty is not None:
        figures.append(f"novelty {answer.novelty:.2f}")
    return (label or "no label") + (f" ({', '.join(figures)})" if figures else "")
