"""How long-running work tells whoever started it what is going on."""


class Reporter:
    """Discards everything. The terminal and Ray workers have subclasses."""

    def say(self, message: str) -> None:
        """A fact worth a line of its own."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Move the bar named `task`."""


SILENT = Reporter()


def reporter_for(progress: bool | Reporter) -> Reporter:
    """True shows it on standard error, as the commands do."""
    if isinstance(progress, Reporter):
        return progress
    from gptclf.terminal import Terminal

    return Terminal() if progress else SILENT
