"""Reads general instruction data for `--mix`, and keeps the suite's own cases out of it."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from pydantic import ConfigDict, Field, ValidationError

from gptclf.data.cells import is_blank
from gptclf.data.conversation import Conversation
from gptclf.data.formats import open_table
from gptclf.errors import InputError
from gptclf.progress import Reporter
from gptclf.records import describe
from gptclf.records.config import Reading
from gptclf.records.data import row_hash

BUILT_IN = Path(__file__).with_name("general.jsonl")

_COLUMNS = {
    "system": ("system",),
    "examples": ("examples",),
    "roles": ("roles",),
    "prompt": ("prompt", "instruction", "question"),
    "reply": ("reply", "response", "output", "completion", "answer"),
}


class Exchange(Conversation):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    reply: str = Field(min_length=1)

    @property
    def prompts(self) -> list[str]:
        return [*(example.prompt for example in self.examples), self.prompt]


def read_general(
    path: str | Path | None, encoding: str | None, cases: Sequence[Conversation], reporter: Reporter
) -> list[Exchange]:
    """Training on a case would teach the model to pass the gate, so such rows are set aside."""
    reading = Reading(encoding=encoding if path else None)
    usual, rows = [name for names in _COLUMNS.values() for name in names], []
    with open_table(path or BUILT_IN, reading, usual) as table:
        names = [name.strip().casefold() for name in table.names]
        for number, cells in table.records():
            values = {n: cell for n, cell in zip(names, cells, strict=True) if not is_blank(cell)}
            try:
                rows += [Exchange.model_validate(_fields(values))] if values else []
            except (InputError, ValidationError) as error:
                cause = describe(error.errors()) if isinstance(error, ValidationError) else error
                raise InputError(f"{table.place(number)}: {cause}") from None
    name = PurePath(table.name).name
    if table.notes:
        reporter.say(f"{name}: {'; '.join(table.notes)}")
    asked = {row_hash(case.prompt) for case in cases}
    kept = [row for row in rows if asked.isdisjoint(map(row_hash, row.prompts))]
    if not kept:
        raise InputError(f"{table.name} has no row{' but cases of the suite' * bool(rows)}")
    if len(kept) < len(rows):
        reporter.say(f"{name}: set aside {len(rows) - len(kept):,} cases of the suite")
    return kept


def _fields(values: dict[str, object]) -> dict[str, object]:
    if "messages" in values:
        return _from_messages(values["messages"])
    fields = {
        field: values[found]
        for field, names in _COLUMNS.items()
        if (found := next((name for name in names if name in values), None))
    }
    if material := values.get("input") or values.get("context"):
        fields["prompt"] = f"{fields.get('prompt', '')}\n{material}".strip()
    if not {"prompt", "reply"} <= fields.keys():
        raise InputError("a row needs a prompt and a reply, or chat `messages`")
    return fields


def _from_messages(messages: object) -> dict[str, object]:
    turns = [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
    system = turns.pop(0).get("content") if turns and turns[0].get("role") == "system" else ""
    if not turns or [turn.get("role") for turn in turns] != ["user", "assistant"] * (
        len(turns) // 2
    ):
        raise InputError("`messages` must alternate between user and assistant")
    *examples, last = (
        {"prompt": asked.get("content"), "reply": answered.get("content")}
        for asked, answered in zip(turns[::2], turns[1::2], strict=True)
    )
    return {"system": system, "examples": examples, **last}
