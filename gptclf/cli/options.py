"""What the commands share. The options of a run are made from the fields of RunConfig."""

import inspect
import shlex
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from typer import Argument, Option

from gptclf.choices import DEFAULT_BASE, DEFAULT_STORE, FORMATS, Device, OnForgetting, Precision
from gptclf.errors import InputError

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from gptclf.store import store

Name = Annotated[str, Argument(metavar="NAME[@VERSION]", help="The classifier.")]
Data = Annotated[str, Argument(metavar="DATA", help=FORMATS)]
Number = Annotated[int | None, Argument(metavar="VERSION", help="By default, the newest.")]
Store = Annotated[
    str | None,
    Option(metavar="DIR|URI", help=f"By default $GPTCLF_STORE, or else ./{DEFAULT_STORE}."),
]
Base = Annotated[
    str | None,
    Option(
        metavar="ID[@REVISION]|DIR",
        help=f"A Hugging Face id or a folder. By default, {DEFAULT_BASE}.",
    ),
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
_JobFile = Annotated[Path | None, Option(metavar="FILE", help="A YAML file of these settings.")]

Action = Callable[..., None]


@dataclass(frozen=True)
class WithSettings:
    """An action whose first argument is made of settings.

    Its options are built only for the command in use, because RunConfig is slow to import.
    """

    action: Action
    only_reading: bool

    def command(self) -> Action:
        """Return a function whose signature, which Typer reads, has an option for each setting."""
        from gptclf.records.config import Reading, RunConfig, load_config

        fields = (Reading if self.only_reading else RunConfig).model_fields

        def command(**arguments: Any) -> None:
            typed = {key: arguments.pop(key) for key in fields}
            given = {
                key: _only(key, value) if _is_single(key, fields[key]) else value
                for key, value in typed.items()
                if value is not None
            }
            first = given if self.only_reading else load_config(arguments.pop("config"), given)
            self.action(first, **arguments)

        keys = sorted(fields, key=lambda key: key in Reading.model_fields)  # those come last
        options = {key: _option(key, fields[key]) for key in keys}
        if not self.only_reading:
            options["config"] = _JobFile
        keyword = inspect.Parameter.KEYWORD_ONLY
        # The first argument's type is imported only for type checkers.
        signature = inspect.signature(self.action, annotation_format=Format.FORWARDREF)
        _, *own = signature.parameters.values()
        parameters = [parameter.replace(kind=keyword) for parameter in own]
        for key, annotation in options.items():
            parameters.append(inspect.Parameter(key, keyword, default=None, annotation=annotation))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command


def with_config(action: Action) -> WithSettings:
    """The action gets a RunConfig, from the options of a run and from `--config`."""
    return WithSettings(action, only_reading=False)


def with_reading(action: Action) -> WithSettings:
    """The action gets a dict of the options that were given about how to read a file."""
    return WithSettings(action, only_reading=True)


def open_store(given: str | None, *, create: bool = False) -> store.Store:
    from gptclf.store import store

    return store.Store.of(given, create=create)


def next_command(command: str, store: str | None, lead: str = "Next") -> str:
    return f"{lead}: gptclf {command}" + (f" --store {shlex.quote(store)}" if store else "")


def _option(key: str, field: FieldInfo) -> object:
    """Its default is None, so that a setting that was left out differs from one that was given."""
    kind, name = _typed_as(field.annotation), key.replace("_", "-")
    words = field.description
    if kind is not bool and field.default is not None and not field.default_factory:
        words = f"{words} By default, {field.default}."
    if key == "data":
        return Annotated[kind | None, Argument(metavar=field.title, help=words)]
    flag = f"--{name.removesuffix('s')}" if key in ("minimums", "descriptions") else f"--{name}"
    if kind is bool:
        flag = f"--{name}/--no-{name}"
    if _is_single(key, field):  # Typer would keep the last of several, and say nothing
        return Annotated[list[str] | None, Option(flag, metavar=field.title, help=words)]
    return Annotated[kind | None, Option(flag, metavar=field.title, help=words)]


def _is_single(key: str, field: FieldInfo) -> bool:
    """Return whether someone might repeat the option to add a value, which it cannot take."""
    return field.title == "FILE" or key in ("sheet", "label_separator", "encoding", "quote")


def _only(key: str, given: list[str]) -> str:
    first, *others = dict.fromkeys(given)
    if others:
        raise InputError(f"--{key.replace('_', '-')} takes one value, and was given several")
    return first


def _typed_as(annotation: Any) -> Any:
    """Return the type that Typer parses. RunConfig converts and checks the result."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    if get_origin(annotation) in (list, dict):
        return list[str]
    is_parsed = annotation in (bool, int, float) or get_origin(annotation) is Literal
    return annotation if is_parsed else str
