"""Failures that users can act on. Each carries the command's exit code."""

from collections.abc import Sequence


class GptclfError(Exception):
    """A failure with a known cause, shown as a message and not as a traceback."""

    exit_code = 1


class InputError(GptclfError, ValueError):
    """A file, option or request is wrong."""

    exit_code = 2


class RefusedError(GptclfError):
    """The gate refused, or the evidence that it needs is missing."""

    exit_code = 3


class NotComparedError(RefusedError):
    """A version would replace a live one that the gate did not compare it with."""


class LostWorkerError(GptclfError):
    """Training cannot go on with these workers. It can with new ones, from its checkpoint."""


class DamagedError(GptclfError):
    """Something in the store is missing or is not what its hash says."""


class UnreachableError(GptclfError):
    """S3, Ray or the hub did not answer, or would not. That says nothing of what they hold."""


class NoMemoryError(GptclfError):
    """The work cannot fit in the memory that is free, so it is not begun."""


class CaseError(GptclfError):
    """A case could not be run or checked. That is never a pass."""


class OverloadedError(GptclfError):
    """A queue is full. The same request may succeed later."""


def first_line(error: object) -> str:
    """Return the first line of a library's message, which names the cause."""
    return str(error).strip().partition("\n")[0]


def listed(items: Sequence[str], limit: int = 5) -> str:
    """Join the first few items, so that a message stays short however many there are."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
