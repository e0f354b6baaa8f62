"""Parses JSON, with an error that names the line."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gptclf.errors import InputError

_decode_start = json.JSONDecoder().raw_decode


def json_lines(path: Path, text: str) -> list[tuple[int, dict[str, Any]]]:
    """Return each object, with the number of its line."""
    return list(parse_lines(str(path), io.StringIO(text, newline="")))


def parse_lines(name: str, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(map(str.strip, lines), 1):
        if line:
            if not isinstance(value := parse(name, line, number), dict):
                raise InputError(f"{name}, line {number}: not a JSON object")
            yield number, value


def parse(name: str, text: str, line: int | None = None) -> Any:
    try:
        # For a short line, `loads` spends a third of its time on the spaces around the value.
        value, end = _decode_start(text) if line else (json.loads(text), len(text))
        if end < len(text):
            raise ValueError("Extra data")
    except (ValueError, RecursionError) as error:
        line, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise InputError(f"{name}, line {line}: not JSON, or truncated ({cause})") from None
    return value
