"""Applies users' regular expressions and JSON Schemas in a process that has a time limit.

Either can take exponential time, and nothing can stop `re` in a thread. The limit is on that
process's own CPU time, so a busy machine does not use it up. The process runs this file as a
script, and imports nothing of gptclf.
"""

import atexit
import json
import pickle
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Literal

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

CPU_SECONDS = 2.0  # for one check of one reply

Kind = Literal["pattern", "schema"]

_lock = threading.Lock()
_process: subprocess.Popen[bytes] | None = None


class MatchError(Exception):
    """The rule gave no verdict. The message continues "its pattern" or "its schema"."""


def run(kind: Kind, rule: object, reply: str) -> str | None:
    """Return why the reply breaks the rule, or None. One process serves until it is stopped."""
    global _process
    with _lock:
        if _process is None or _process.poll() is not None:
            _stop()
            _process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # where Ctrl-C does not reach it
            )
        answer: tuple[str | None, str | None] = _ask(_process, (kind, rule, reply, CPU_SECONDS))
    fault, error = answer
    if error:
        raise MatchError(error)
    return fault


def _ask(process: subprocess.Popen[bytes], request: object) -> Any:
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(pickle.dumps(request))
        process.stdin.flush()
        return pickle.load(process.stdout)
    except EOFError, BrokenPipeError, pickle.UnpicklingError:
        if process.wait() == -signal.SIGPROF:
            raise MatchError(f"took over {CPU_SECONDS:g} s on one reply: simplify it") from None
        raise MatchError(f"ended the process that checks it, code {process.returncode}") from None
    except BaseException:  # such as Ctrl-C, after which the next request would get this answer
        _stop()
        raise


@atexit.register
def _stop() -> None:
    if _process is not None:
        with suppress(BrokenPipeError), _process:
            _process.kill()


def _pattern_fault(pattern: re.Pattern[str], reply: str) -> str | None:
    return None if pattern.fullmatch(reply) else f"does not match {pattern.pattern}"


def _schema_fault(schema: dict[str, Any], reply: str) -> str | None:
    # With a registry of its own, the validator fetches no $ref from the network.
    validator = Draft202012Validator(schema, registry=Registry())
    broken = best_match(validator.iter_errors(json.loads(reply)))
    return f"breaks the schema: {broken.message}" if broken else None


def _answer_requests() -> None:
    # The timer's signal ends the process, even if the parent ignored or blocked it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    while True:
        kind, rule, reply, seconds = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        fault = error = None
        try:
            fault = _pattern_fault(rule, reply) if kind == "pattern" else _schema_fault(rule, reply)
        except Unresolvable, RecursionError:
            error = "has a $ref that does not resolve within it"
        except Exception as failure:  # such as a $ref to something that is not a schema
            error = f"cannot be applied: {type(failure).__name__}: {failure}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump((fault, error), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the parent has ended
        _answer_requests()
