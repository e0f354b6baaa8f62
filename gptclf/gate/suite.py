"""A regression suite, with a file for each category or slice, and writing new cases."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

from pydantic import Field

from gptclf.data.conversation import Conversation, Example
from gptclf.data.formats.json import json_lines
from gptclf.data.source import read_text
from gptclf.errors import InputError
from gptclf.gate.checks import Check
from gptclf.records import Schema, hash_json
from gptclf.records.data import Row, row_hash
from gptclf.store.store import Store

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout keeps it at the top.
BUILT_IN = next(p for p in (_PACKAGE / "regression", _PACKAGE.parent / "regression") if p.is_dir())
_WORDS = 10  # of a text in a scaffolded case, so that the suite stays quick
_HINTS = 2


class Case(Conversation):
    """A conversation, and the checks on the model's next reply."""

    id: str = Field(pattern=r"^[\w.-]+$")
    hints: list[Example] = Field(default_factory=list)  # only for a base that fails without them
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=["\n"])
    max_tokens: int = Field(gt=0, le=256)
    must_end: bool = False  # whether the reply has to end before `max_tokens`
    replayed: bool = True  # whether question 2 and the server run it too, and not only question 1
    checks: list[Check] = Field(min_length=1)

    def faults(self, reply: str, tokens: int = 0) -> list[str]:
        """List why a reply of so many tokens fails this case. The list is empty if it passes."""
        reply = reply.strip()
        if not reply:
            return ["is empty"]
        is_cut = self.must_end and tokens >= self.max_tokens
        found = [f"does not end within {self.max_tokens} tokens"] if is_cut else []
        return found + [fault for check in self.checks if (fault := check.fault(reply))]


class Passage(Schema):
    """A text whose loss must not rise."""

    context: str = ""  # which comes before it, and is not scored
    text: str = Field(min_length=1)

    @cached_property
    def id(self) -> str:
        return f"text-{hash_json([self.context, self.text])[:16]}"


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    categories: dict[str, str]  # or a passage's slice. By id, as is the next
    written: dict[str, dict[str, object]]  # each line's own keys and values
    passages: list[Passage] = field(default_factory=list)
    widens: bool = field(default=False, compare=False)  # whether `widened` adds to it

    @cached_property
    def hash(self) -> str:
        """Line ends and spacing do not affect the hash."""
        return hash_json([[self.categories[key], line] for key, line in self.written.items()])

    @cached_property
    def case_hashes(self) -> dict[str, str]:
        return {key: hash_json(line)[:16] for key, line in self.written.items()}

    def widened(self, *, chat: bool) -> Suite:
        """Add what is built in for judging tuned weights: the corpus, and the cases for chat.

        A suite that replaces the built-in one gets neither.
        """
        if not self.widens:
            return self
        folders = [BUILT_IN / "corpus", *([BUILT_IN / "chat"] if chat else [])]
        own = [_Line(self.categories[key], key, line) for key, line in self.written.items()]
        return _suite_of([*own, *(line for folder in folders for line in _lines_in(folder))])

    def save(self, folder: Path) -> list[Path]:
        """Write files from which `load_suite` reads this suite again, and list them."""
        lines: dict[Path, str] = {}
        for key, line in self.written.items():
            file = folder / f"{self.categories[key]}.jsonl"
            lines[file] = lines.get(file, "") + json.dumps(line) + "\n"
        for file, content in lines.items():
            file.write_bytes(content.encode())
        return list(lines)


class _Line(NamedTuple):
    category: str
    place: str  # for messages
    values: dict[str, object]


def load_suite(folder: Path | None = None, added: Sequence[Path] = ()) -> Suite:
    """Read every `CATEGORY.jsonl` of a folder, by default the built-in one, and of `added`."""
    lines = [line for source in (folder or BUILT_IN, *added) for line in _lines_in(source)]
    return replace(_suite_of(lines), widens=folder is None)


def _lines_in(source: Path) -> list[_Line]:
    """Each line of a .txt file is a passage."""
    found = []
    for file in [source] if source.is_file() else sorted(source.glob("*.jsonl")):
        text = read_text(file)
        lines: list[tuple[int, dict[str, object]]]
        if file.suffix.lower() == ".txt":
            passages = enumerate(map(str.strip, text.splitlines()), 1)
            lines = [(number, {"text": line}) for number, line in passages if line]
        else:
            lines = json_lines(file, text)
        found += [_Line(file.stem, f"{file}, line {number}", values) for number, values in lines]
    if not found:
        raise InputError(f"{source} holds no cases: give a CATEGORY.jsonl, or a folder of them")
    return found


def _suite_of(lines: Sequence[_Line]) -> Suite:
    suite = Suite([], {}, {})
    for category, place, values in sorted(lines, key=lambda line: f"{line.category}.jsonl"):
        is_passage = "text" in values and "prompt" not in values
        entry = Passage.checked(values, place) if is_passage else Case.checked(values, place)
        if entry.id in suite.categories:
            if is_passage:  # real prompts recur
                continue
            raise InputError(f"{place}: the id {entry.id!r} is already taken")
        if isinstance(entry, Passage):
            suite.passages.append(entry)
        else:
            suite.cases.append(entry)
        suite.categories[entry.id], suite.written[entry.id] = category, values
    return suite


def store_suite(store: Store, suite: Suite) -> None:
    with TemporaryDirectory() as folder:
        store.folder.create_copies(f"suites/{suite.hash}", suite.save(Path(folder)))


def stored_suite(store: Store, key: str) -> Suite:
    return store.load_verified(f"suites/{key}", load_suite)


class _CaseTemplate(NamedTuple):
    name: str
    system: str
    answerer: str
    solve: Callable[[str], str]


_TEMPLATES = (
    _CaseTemplate("quote", "Repeat the text between square brackets.", "Quoted", "[{}]".format),
    _CaseTemplate("json", "Put the text in a JSON object, under the key text.", "JSON",
                  lambda text: json.dumps({"text": text}, ensure_ascii=False)),
    _CaseTemplate("opening", "Give the first three words of the text.", "Opening",
                  lambda text: " ".join(text.split()[:3])),
    _CaseTemplate("forward", "Forward the text: write FW: and then the text.", "Forwarded",
                  "FW: {}".format),
    _CaseTemplate("tag", "Wrap the text in <note> tags.", "XML", "<note>{}</note>".format),
)  # fmt: skip


def scaffold(rows: Sequence[Row], count: int) -> Iterator[dict[str, object]]:
    """Write up to `count` cases, which take the classes and the templates in turn."""
    by_class: dict[tuple[str, ...], list[str]] = {}
    seen = set()
    for row in sorted(rows, key=lambda row: row_hash(row.text)):
        text = " ".join(re.findall(r"\S+", row.text)[:_WORDS])[: 10 * _WORDS].strip()
        if (key := row_hash(text)) not in seen:
            seen.add(key)
            by_class.setdefault(row.labels, []).append(text)
    # Texts of over three words come first, since the opening of a shorter one is all of it.
    ranked = [(len(t.split()) <= 3, n, t) for own in by_class.values() for n, t in enumerate(own)]
    texts = [text for *_, text in sorted(ranked, key=lambda entry: entry[:2])]
    if len(texts) <= _HINTS:
        raise InputError(f"cases need at least {_HINTS + 1} different texts")
    for at, (text, kind) in enumerate(zip(texts[:count], cycle(_TEMPLATES), strict=False)):
        others = [texts[(at + n + 1) % len(texts)] for n in range(_HINTS)]
        answer = kind.solve(text)
        check = {"type": "equals", "any": [answer]}
        yield {
            "id": f"{kind.name}-{row_hash(' '.join([text, *others]))[:8]}",
            "system": kind.system,
            "hints": [{"prompt": other, "reply": kind.solve(other)} for other in others],
            "prompt": text,
            "roles": ["Text", kind.answerer],
            "max_tokens": min(len(answer.encode()) // (2 if answer.isascii() else 1) + 8, 128),
            "checks": [{"type": "json", "value": {"text": text}} if kind.name == "json" else check],
        }
