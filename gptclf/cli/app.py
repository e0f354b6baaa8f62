"""The command line: its commands, and how each kind of failure ends."""

import io
import json
import signal
import sys
from collections.abc import Sequence

import typer

from gptclf.cli import exporter, gate, job, manage, serve, submit
from gptclf.cli.terminal import terminal
from gptclf.errors import GptclfError

app = typer.Typer(
    help="Turn a pretrained GPT into text classifiers, and prove that the GPT still works.",
    epilog="Try: gptclf run messages.csv --name spam, and then: gptclf serve",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, which hold users' text
    rich_markup_mode=None,
)
app.command("run")(job.run)
app.command("submit")(submit.submit)
app.command("attach")(submit.attach)
app.command("prepare")(job.prepare)
app.command("finetune")(job.finetune)
app.command("gate")(gate.gate)
app.command("promote")(manage.promote)
app.command("rollback")(manage.rollback)
app.command("release")(manage.release)
app.command("list")(manage.list_versions)
app.command("baseline")(gate.baseline)
app.command("scaffold")(gate.scaffold)
app.command("export")(manage.export)
app.command("serve")(serve.serve)
app.command("exporter")(exporter.exporter)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 if done, 2 for bad input, 3 if the gate refused, 130 if stopped, or else 1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the same clean-up as Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not fail a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="gptclf")
    except (GptclfError, OSError) as error:
        terminal.say(f"gptclf: {error}")
        if "--json" in arguments:
            print(json.dumps({"error": str(error)}))
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        terminal.close()
