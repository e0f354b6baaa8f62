"""Options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gptclf.config import DEFAULT_BASE, DEFAULT_STORE, Device, OnForgetting

FILE = "CSV, TSV or JSONL."

Column = Annotated[str | None, Option(help="A name, or a position from 0.")]
TextColumns = Annotated[
    list[str] | None, Option(help="A name, or a position from 0. Repeat it to join several.")
]
Encoding = Annotated[str | None, Option(help="Of files that are not Unicode.")]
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
Forgetting = Annotated[
    OnForgetting | None,
    Option(help="block refuses tuned weights that forgot. route reports it and lets them pass."),
]
Address = Annotated[
    str | None,
    Option(metavar="HOST:PORT|auto", help="Use this Ray cluster in place of an embedded Ray."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

Command = Callable[..., None]


def group(build: Callable[..., object]) -> Callable[[Command], Command]:
    """A decorator that adds the options of `build`, and passes what it makes of them first."""
    shared = inspect.signature(build).parameters

    def decorate(action: Command) -> Command:
        def command(**given: Any) -> None:
            action(build(**{name: given.pop(name) for name in shared}), **given)

        _, *own = inspect.signature(action).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        command.__doc__ = action.__doc__
        return command

    return decorate
