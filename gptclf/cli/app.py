"""The command line: its commands, and how each kind of failure ends."""

import io
import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gptclf import __version__
from gptclf.cli import audit, explain, job, manage, predict, serve
from gptclf.cli.options import Action, WithSettings
from gptclf.errors import GptclfError
from gptclf.process import configure_command, interruptible
from gptclf.progress import terminal

COMMANDS: tuple[tuple[str, Action | WithSettings, str], ...] = (
    ("run", job.run, "tickets.xlsx --name tickets"),
    ("inspect", predict.inspect, "tickets.xlsx"),
    ("audit", audit.audit, "tickets.xlsx --output audit.xlsx"),
    ("predict", predict.predict, "tickets new.csv --output scored.xlsx"),
    ("evaluate", predict.evaluate, "tickets checked.csv"),
    ("explain", explain.explain, "tickets --text 'My card has not arrived'"),
    ("serve", serve.serve, "--port 8000"),
    ("list", manage.list_versions, "--store s3://bucket/store"),
    ("promote", manage.promote, "tickets 3"),
    ("rollback", manage.rollback, "tickets --to 2"),
    ("release", manage.release, "tickets"),
    ("prune", manage.prune, "tickets --keep 3"),
    ("export", manage.export, "tickets --output tickets-lora"),
    ("prepare", job.prepare, "tickets.xlsx --name tickets"),
    ("finetune", job.finetune, "tickets"),
    ("gate", job.gate, "--checkpoint my-fine-tune --base gpt2"),
    ("baseline", job.baseline, "--base gpt2-medium"),
    ("scaffold", job.scaffold, "tickets.xlsx"),
    ("submit", job.submit, "tickets.xlsx --address http://ray:8265 --store s3://bucket/store"),
    ("attach", job.attach, "gptclf-tickets-1a2b3c4d --address http://ray:8265"),
    ("exporter", serve.exporter, "--port 9108"),
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 if done, 2 for bad input, 3 if the gate refused, 130 if stopped, or else 1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not fail a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    configure_command()
    try:
        with interruptible():
            _app(arguments)(arguments, prog_name="gptclf")
    except (GptclfError, OSError) as error:
        terminal.say(f"gptclf: {error}")
        if "--json" in arguments:
            print(json.dumps({"error": str(error)}))
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        terminal.close()


def _app(arguments: Sequence[str]) -> typer.Typer:
    """Only a command that the arguments name gets its options, which keeps `--help` quick."""
    app = typer.Typer(
        callback=_top_options,
        epilog="\b\nExamples:\n  gptclf run tickets.xlsx --name tickets\n"
        "  gptclf predict tickets new.csv --output scored.csv\n  gptclf serve",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they would print local variables, which hold users' text
        rich_markup_mode=None,
    )
    for name, command, example in COMMANDS:
        action = command.action if isinstance(command, WithSettings) else command
        epilog = f"\b\nExample:\n  gptclf {name} {example}"
        add = app.command(name, help=action.__doc__, epilog=epilog)
        if name not in arguments:
            add(lambda: None)
        else:
            add(command.command() if isinstance(command, WithSettings) else command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gptclf {__version__}")
        raise typer.Exit


def _top_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn a pretrained GPT into text classifiers, and prove that the GPT still works."""
