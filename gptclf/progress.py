"""How long-running work tells whoever started it what is going on."""


class Reporter:
    """Discards everything. The terminal and Ray workers have subclasses."""

    def say(self, message: str) -> None:
        """A fact worth a line of its own."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Move the bar named `task`."""


SILENT = Reporter()
