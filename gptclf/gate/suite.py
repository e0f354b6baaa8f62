"""The cases of a regression suite: one JSONL file for each category."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field

from gptclf.data.conversation import Conversation, Example
from gptclf.data.decoding import read_text
from gptclf.data.objects import json_lines
from gptclf.errors import InputError
from gptclf.gate.checks import Check, Phrases
from gptclf.records.schema import hash_json
from gptclf.store.store import Store

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout keeps it at the top.
BUILT_IN = next(p for p in (_PACKAGE / "regression", _PACKAGE.parent / "regression") if p.is_dir())


class Case(Conversation):
    """A conversation, and the checks on the model's next reply."""

    id: str = Field(pattern=r"^[\w.-]+$")
    hints: list[Example] = Field(default_factory=list)  # only for a base that fails without them
    stop: Phrases = Field(default=["\n"])
    max_tokens: int = Field(gt=0, le=256)
    checks: list[Check] = Field(min_length=1)

    def faults(self, reply: str) -> list[str]:
        """Why the reply fails this case. Empty if it passes."""
        reply = reply.strip()
        if not reply:
            return ["is empty"]
        return [fault for check in self.checks if (fault := check.fault(reply))]


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    categories: dict[str, str]  # by case id, as is the next
    written: dict[str, dict[str, object]]  # each line's own keys and values

    @cached_property
    def hash(self) -> str:
        """Line ends and spacing do not affect it."""
        return hash_json([[self.categories[key], line] for key, line in self.written.items()])

    @cached_property
    def case_hashes(self) -> dict[str, str]:
        return {key: hash_json(line)[:16] for key, line in self.written.items()}

    def save(self, folder: Path) -> list[Path]:
        """Files from which `load_suite` reads this suite again."""
        lines: dict[Path, str] = {}
        for key, line in self.written.items():
            file = folder / f"{self.categories[key]}.jsonl"
            lines[file] = lines.get(file, "") + json.dumps(line) + "\n"
        for file, content in lines.items():
            file.write_bytes(content.encode())
        return list(lines)


def load_suite(folder: Path | None = None, added: Sequence[Path] = ()) -> Suite:
    """Every `CATEGORY.jsonl` in a folder, by default the built-in one, and in what is `added`."""
    files = [file for source in (folder or BUILT_IN, *added) for file in _files(source)]
    suite = Suite([], {}, {})
    for file in sorted(files, key=lambda file: f"{file.stem}.jsonl"):
        lines = json_lines(file, read_text(file))
        if not lines and file in added:
            raise InputError(f"{file} holds no cases")
        for number, values in lines:
            place = f"{file}, line {number}"
            case = Case.checked(values, place)
            if case.id in suite.categories:
                raise InputError(f"{place}: the id {case.id!r} is already taken")
            suite.cases.append(case)
            suite.categories[case.id], suite.written[case.id] = file.stem, values
    if not suite.cases:
        raise InputError(f"{folder} holds no cases")
    return suite


def store_suite(store: Store, suite: Suite) -> None:
    with TemporaryDirectory() as folder:
        store.folder.create_copies(f"suites/{suite.hash}", suite.save(Path(folder)))


def stored_suite(store: Store, key: str) -> Suite:
    return store.load_verified(f"suites/{key}", load_suite)


def _files(source: Path) -> list[Path]:
    files = [source] if source.is_file() else list(source.glob("*.jsonl"))
    if not files:
        raise InputError(f"{source} holds no cases: give a CATEGORY.jsonl, or a folder of them")
    return files
