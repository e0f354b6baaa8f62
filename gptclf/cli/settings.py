"""The options of a run, which `run`, `prepare` and `submit` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gptclf.choices import MODULES, USUAL_MIX, MethodName
from gptclf.cli import options
from gptclf.errors import InputError

if TYPE_CHECKING:
    from gptclf.config import RunConfig


@options.read
def _settings(
    reading: dict[str, Any],
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help=f"{options.FILE} By default, a built-in sample."),
    ] = None,
    name: Annotated[str | None, Option(help="By default, from the file's name.")] = None,
    base: options.Base = None,
    method: Annotated[MethodName | None, Option(help="By default, readout.")] = None,
    validation: Annotated[str | None, Option(help="By default, a tenth of DATA.")] = None,
    test: Annotated[str | None, Option(help="By default, a tenth of DATA.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    rank: Annotated[int | None, Option(help="Of the adapters. By default, 16.")] = None,
    modules: Annotated[
        str | None, Option(help=f"Those with adapters. By default, {','.join(MODULES)}.")
    ] = None,
    mix: Annotated[
        float | None, Option(help=f"General instructions for each row, such as {USUAL_MIX}.")
    ] = None,
    mix_data: Annotated[str | None, Option(help="Your own prompts and replies to mix.")] = None,
    epochs: Annotated[int | None, Option(help="By default, by the number of rows.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a training step.")] = None,
    max_tokens: Annotated[int | None, Option(help="Longer texts keep their start.")] = None,
    target_precision: Annotated[
        float | None, Option(help="Abstain often enough for this share of answers to be right.")
    ] = None,
    no_early_exit: Annotated[
        bool, Option("--no-early-exit", help="Send even the clearest texts through every block.")
    ] = False,
    seed: Annotated[int | None, Option(help="For the split and for training.")] = None,
    device: options.WantedDevice = None,
    gpu_wait: Annotated[
        float | None, Option(metavar="SECONDS", help="For a GPU, before falling back to the CPU.")
    ] = None,
    workers: Annotated[int | None, Option(help="That share the rows. By default, 1.")] = None,
    suite: options.Suite = None,
    cases: options.Cases = None,
    on_forgetting: options.Forgetting = None,
    minimum: Annotated[
        list[str] | None,
        Option(metavar="SCORE=X", help="Such as accuracy=0.9 or recall:spam=0.95. Repeatable."),
    ] = None,
    pinned: Annotated[str | None, Option(help="Labelled rows that must all be right.")] = None,
    no_inherit: Annotated[
        bool,
        Option("--no-inherit", help="Drop the live version's minimums, pinned rows and order."),
    ] = False,
    no_examples: Annotated[
        bool, Option("--no-examples", help="Keep your texts out of the report.")
    ] = False,
    no_promote: Annotated[bool, Option("--no-promote", help="Stop after the gate.")] = False,
    config: Annotated[Path | None, Option(help="A YAML file of these settings.")] = None,
    store: options.Store = None,
) -> "RunConfig":
    typed = reading | locals()
    from gptclf.config import RunConfig, load_config

    given = {key: value for key, value in typed.items() if key in RunConfig.model_fields}
    switches = {"promote": no_promote, "inherit": no_inherit, "examples": no_examples}
    switches["early_exit"] = no_early_exit
    given |= {key: False for key, off in switches.items() if off}
    given["minimums"] = dict(map(_minimum, minimum)) if minimum else None
    return load_config(config, given)


def _minimum(given: str) -> tuple[str, str]:
    score, _, value = given.rpartition("=")
    if not score:
        raise InputError(f"--minimum takes SCORE=X, such as accuracy=0.9, and not {given!r}")
    return score, value


configured = options.group(_settings)
