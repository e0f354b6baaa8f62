"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gptclf.choices import DEFAULT_BASE, DEFAULT_STORE, Device, OnForgetting, Precision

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
