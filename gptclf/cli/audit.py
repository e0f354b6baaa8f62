"""The command that finds wrong labels, and writes a sheet on which to correct them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gptclf.cli import options
from gptclf.cli.options import with_reading
from gptclf.errors import InputError
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.data.reader import Labelled
    from gptclf.stages.audit import AuditedRow

_MAX_SHOWN = 5


@with_reading
def audit(
    reading: dict[str, Any],
    data: options.Data,
    output: Annotated[
        Path, Option(metavar="FILE", help="A new file, whose extension names the format.")
    ] = Path("audit.csv"),
    base: options.Base = None,
    max_tokens: Annotated[int | None, Option(help="Longer texts are cut.")] = None,
    device: options.WantedDevice = None,
    as_json: options.Json = False,
) -> None:
    """Rank a file's rows by the chance that their labels are wrong, and suggest others."""
    from gptclf.data.reader import read_labelled
    from gptclf.data.writers import write_table
    from gptclf.records.config import load_config

    if output.exists():
        raise InputError(f"{output} exists, and may hold corrections. Give --output a new file")
    config = load_config(None, reading | {"base": base, "max_tokens": max_tokens, "device": device})
    file = read_labelled(data, config)
    terminal.say(file.summary)
    columns = _columns(file)
    write_table(output, columns, [])  # so that a bad name is refused before the work
    output.unlink()

    from gptclf.stages.audit import audit_rows  # only now, because it imports torch

    rows = audit_rows(file, config, terminal)
    write_table(output, columns, map(_cells, rows))
    doubtful = [row for row in rows if row.doubtful]
    lines = [
        f"{len(doubtful):,} of {len(rows):,} labels are doubtful.",
        *_examples(doubtful[:_MAX_SHOWN]),
        f"Wrote every row to {output}, the most doubtful first.",
        f"Next: fill in its last column where you correct a row, and give `gptclf run` the option "
        f"--corrections {output}",
    ]
    values = {"rows": len(rows), "doubtful": len(doubtful), "output": str(output)}
    terminal.result(lines, values, as_json)


def _columns(file: Labelled) -> dict[str, type]:
    """The text and the empty last column are named as in the file, so that a run can read them."""
    texts = [name if isinstance(name, str) else f"text {name}" for name in file.text_columns]
    if len(texts) == 1 and not isinstance(file.text_columns[0], str):
        texts = ["text"]
    label, *others = file.label_columns
    label = label if isinstance(label, str) and not others else "label"
    kind = list if file.multi_label else str
    added = {"row": int, "current_label": kind, "suggested_label": kind, "chance_wrong": float}
    number, *after = ((f"{k}_" if k in (*texts, label) else k, own) for k, own in added.items())
    return dict([number, *((name, str) for name in texts), *after, (label, kind)])


def _cells(row: AuditedRow) -> list[object]:
    chance = round(row.chance_wrong, 4)
    return [row.row, *_fields(row), row.label, row.suggested_label, chance, None]


def _fields(row: AuditedRow) -> Sequence[str]:
    return [row.text] if isinstance(row.text, str) else row.text


def _examples(rows: Sequence[AuditedRow]) -> Iterator[str]:
    from gptclf.gate.report.words import short

    for row in rows:
        yield f"  row {row.row}: {short(' / '.join(_fields(row)))}"
        yield f"    label: {row.label}, suggested: {row.suggested_label} ({row.chance_wrong:.0%})"
