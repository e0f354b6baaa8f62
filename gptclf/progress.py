"""How long-running work tells whoever started it what is going on."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class Reporter:
    """This one discards everything. The terminal and Ray workers have subclasses."""

    def say(self, message: str) -> None:
        """Show a message on a line of its own."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Move the bar named `task`."""


class Terminal(Reporter):
    """Shows one bar at a time. With no terminal, a bar is printed once, when it is full."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def say(self, message: str) -> None:
        self.close()
        print(printable(message), file=sys.stderr, flush=True)

    def progress(self, task: str, done: int, total: int) -> None:
        if self._bar is None or self._bar.tasks[0].description != task:
            self.close()
            self._bar = _new_bar()
            self._bar.add_task(task, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def result(self, lines: Iterable[str], values: Mapping[str, object], as_json: bool) -> None:
        """With `as_json`, the lines for people join the progress on standard error."""
        self.close()
        print("\n".join(map(printable, lines)), file=sys.stderr if as_json else sys.stdout)
        if as_json:
            print(json.dumps(values))


SILENT = Reporter()
terminal = Terminal()


def reporter_for(progress: bool | Reporter) -> Reporter:
    """True shows the progress on standard error, as the commands do."""
    if isinstance(progress, Reporter):
        return progress
    return Terminal() if progress else SILENT


def printable(line: str) -> str:
    """Labels and replies are text, and must not act as the terminal's control codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def _new_bar() -> Progress:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description:<21}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    )
