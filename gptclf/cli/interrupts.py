"""Turns Ctrl-C and SIGTERM into a KeyboardInterrupt that cannot get lost on its way up.

Extension modules discard one that is raised while they load, and Python discards one that is
raised in a finalizer. In both cases it is raised a moment later.
"""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_SECONDS_LATER = 0.02


@contextmanager
def interruptible() -> Iterator[None]:
    report = sys.unraisablehook

    def discarded(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            _later()
        else:
            report(unraisable)

    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            # A shell starts background work with Ctrl-C ignored, and means it.
            if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, _interrupt))
        undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        undo.callback(setattr, sys, "unraisablehook", report)
        sys.unraisablehook = discarded
        yield


def _interrupt(number: int, frame: FrameType | None) -> None:
    """A second signal does not wait, in case the import is stuck."""
    second, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    modules = {one.f_globals.get("__name__") for one, _ in traceback.walk_stack(frame)}
    if second or modules.isdisjoint({"importlib._bootstrap", "_frozen_importlib"}):
        raise KeyboardInterrupt
    _later()


def _later() -> None:
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_LATER)
