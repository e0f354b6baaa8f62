"""Options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gptclf.choices import DEFAULT_BASE, DEFAULT_STORE, Device, OnForgetting, Precision

FILE = "CSV, TSV, JSON, JSONL, Parquet, xlsx, fastText, a folder for each class, s3://..., or -."

Name = Annotated[str, Argument(metavar="NAME", help="The classifier.")]
Number = Annotated[int | None, Argument(metavar="VERSION", help="By default, the newest.")]
Store = Annotated[
    str | None,
    Option(metavar="DIR|URI", help=f"By default $GPTCLF_STORE, or else ./{DEFAULT_STORE}."),
]
Base = Annotated[
    str | None,
    Option(metavar="ID|DIR", help=f"A Hugging Face id or a folder. By default, {DEFAULT_BASE}."),
]
Suite = Annotated[
    Path | None, Option(metavar="DIR", help="Regression cases to use in place of the built-in.")
]
Cases = Annotated[
    list[Path] | None, Option(metavar="FILE|DIR", help="Cases to add to the suite. Repeatable.")
]
WantedDevice = Annotated[Device | None, Option(help="By default auto: CUDA, or else the CPU.")]
Lowest = Annotated[
    Precision, Option(help="The lowest to use, if the gate approved it and the hardware has it.")
]
Forgetting = Annotated[
    OnForgetting | None,
    Option(help="block refuses tuned weights that forgot. route reports it and lets them pass."),
]
Address = Annotated[
    str | None,
    Option(
        metavar="local|auto|HOST:PORT",
        help="Work on a private Ray (local) or on a Ray cluster. By default, in this process.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

Command = Callable[..., None]


def group(build: Callable[..., object]) -> Callable[[Callable[..., Any]], Command]:
    """A decorator that adds the options of `build`, and passes what it makes of them first."""
    shared = inspect.signature(build).parameters

    def decorate(action: Callable[..., Any]) -> Command:
        def command(**given: Any) -> Any:
            return action(build(**{name: given.pop(name) for name in shared}), **given)

        _, *own = inspect.signature(action).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        command.__doc__ = action.__doc__
        return command

    return decorate


def reading(
    text_column: Annotated[
        list[str] | None, Option(help="A name, or a position from 0. Repeat it to join several.")
    ] = None,
    label_column: Annotated[str | None, Option(help="A name, or a position from 0.")] = None,
    label_separator: Annotated[
        str | None, Option(help="Splits a label cell, for rows with several labels.")
    ] = None,
    encoding: Annotated[str | None, Option(help="If it is not found rightly.")] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="If the file leaves that unclear.")
    ] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook, or a JSON file's key.")] = None,
) -> dict[str, Any]:
    return {
        "text_column": text_column,
        "label_column": label_column,
        "label_separator": label_separator,
        "encoding": encoding,
        "header": header,
        "sheet": sheet,
    }


read = group(reading)
