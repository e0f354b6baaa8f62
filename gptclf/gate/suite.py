"""The cases of a regression suite: one JSONL file for each category."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from gptclf.data.table import json_lines, read_text
from gptclf.errors import InputError
from gptclf.gate.checks import Check, Phrases
from gptclf.hashing import hash_json
from gptclf.schema import Schema

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout keeps it at the top.
BUILT_IN = next(p for p in (_PACKAGE / "regression", _PACKAGE.parent / "regression") if p.is_dir())


class Example(Schema):
    prompt: str
    reply: str


class Case(Schema):
    """A short conversation, and the checks on the model's next reply."""

    id: str = Field(pattern=r"^[\w.-]+$")
    system: str = ""
    examples: list[Example] = Field(default_factory=list)
    prompt: str = Field(min_length=1)
    roles: tuple[str, str] = ("Q", "A")
    stop: Phrases = Field(default=["\n"])
    max_tokens: int = Field(gt=0, le=256)
    checks: list[Check] = Field(min_length=1)

    def as_plain_text(self) -> str:
        """The conversation as a transcript for a model with no chat template to continue."""
        asker, answerer = self.roles
        turns = [f"{asker}: {e.prompt}\n{answerer}: {e.reply}" for e in self.examples]
        # One newline: GPT-2 spells a blank line as one token or two, depending on what follows.
        return "\n".join(
            filter(None, [self.system, *turns, f"{asker}: {self.prompt}\n{answerer}:"])
        )

    def as_messages(self) -> list[dict[str, str]]:
        """The conversation for a chat template."""
        turns = [("system", self.system)] if self.system else []
        for example in self.examples:
            turns += [("user", example.prompt), ("assistant", example.reply)]
        return [{"role": role, "content": text} for role, text in [*turns, ("user", self.prompt)]]

    def faults(self, reply: str) -> list[str]:
        """Why the reply fails this case. Empty if it passes."""
        reply = reply.strip()
        if not reply:
            return ["is empty"]
        return [fault for check in self.checks if (fault := check.fault(reply))]


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    categories: dict[str, str]  # by case id
    files: list[Path]
    hash: str


def load_suite(folder: Path = BUILT_IN) -> Suite:
    """Read every `CATEGORY.jsonl` in a folder. Line ends and spacing do not affect the hash."""
    files = sorted(folder.glob("*.jsonl"))
    cases: list[Case] = []
    categories: dict[str, str] = {}
    written = []
    for file in files:
        for number, values in json_lines(file, read_text(file)):
            place = f"{file}, line {number}"
            case = Case.checked(values, place)
            if case.id in categories:
                raise InputError(f"{place}: the id {case.id!r} is already taken")
            cases.append(case)
            categories[case.id] = file.stem
            written.append([file.stem, values])
    if not cases:
        raise InputError(f"{folder} holds no cases: a suite is a folder of CATEGORY.jsonl files")
    return Suite(cases, categories, files, hash_json(written))
