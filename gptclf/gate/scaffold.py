"""Writes cases from a user's own texts: things that a base can do with them besides classify."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from gptclf.errors import InputError
from gptclf.records.data import Row, row_hash

_WORDS = 10  # of a text, so that the suite stays quick
_HINTS = 2


class _Task(NamedTuple):
    name: str
    system: str
    answerer: str
    solve: Callable[[str], str]


_TASKS = (
    _Task("quote", "Repeat the text between square brackets.", "Quoted", lambda t: f"[{t}]"),
    _Task("json", "Put the text in a JSON object, under the key text.", "JSON",
          lambda t: json.dumps({"text": t}, ensure_ascii=False)),
    _Task("opening", "Give the first three words of the text.", "Opening",
          lambda t: " ".join(t.split()[:3])),
    _Task("forward", "Forward the text: write FW: and then the text.", "Forwarded",
          lambda t: f"FW: {t}"),
    _Task("tag", "Wrap the text in <note> tags.", "XML", lambda t: f"<note>{t}</note>"),
)  # fmt: skip


def scaffold(rows: Sequence[Row], count: int) -> Iterator[dict[str, object]]:
    """Up to `count` cases, which take the classes and the tasks in turn."""
    by_class: dict[tuple[str, ...], list[str]] = {}
    seen = set()
    for row in sorted(rows, key=lambda row: row_hash(row.text)):
        text = " ".join(re.findall(r"\S+", row.text)[:_WORDS])[: 10 * _WORDS].strip()
        if (key := row_hash(text)) not in seen:
            seen.add(key)
            by_class.setdefault(row.labels, []).append(text)
    ranked = [(len(t.split()) <= 3, n, t) for own in by_class.values() for n, t in enumerate(own)]
    texts = [text for *_, text in sorted(ranked, key=lambda entry: entry[:2])]
    if len(texts) <= _HINTS:
        raise InputError(f"cases need at least {_HINTS + 1} different texts")
    for at, (text, task) in enumerate(zip(texts[:count], cycle(_TASKS), strict=False)):
        others = [texts[(at + n + 1) % len(texts)] for n in range(_HINTS)]
        answer = task.solve(text)
        check = {"type": "equals", "any": [answer]}
        yield {
            "id": f"{task.name}-{row_hash(' '.join([text, *others]))[:8]}",
            "system": task.system,
            "hints": [{"prompt": other, "reply": task.solve(other)} for other in others],
            "prompt": text,
            "roles": ["Text", task.answerer],
            "max_tokens": min(len(answer.encode()) // (2 if answer.isascii() else 1) + 8, 128),
            "checks": [{"type": "json", "value": {"text": text}} if task.name == "json" else check],
        }
