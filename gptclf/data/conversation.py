"""A short conversation, and how it is put to a base with or without a chat template."""

from collections.abc import Sequence

from pydantic import Field

from gptclf.records import Schema


class Example(Schema):
    prompt: str
    reply: str


class Conversation(Schema):
    system: str = ""
    examples: list[Example] = Field(default_factory=list)  # earlier turns
    prompt: str = Field(min_length=1)
    roles: tuple[str, str] = ("Q", "A")

    def as_plain_text(self, hints: Sequence[Example] = ()) -> str:
        asker, answerer = self.roles
        turns = [f"{asker}: {e.prompt}\n{answerer}: {e.reply}" for e in (*hints, *self.examples)]
        # One newline: GPT-2 spells a blank line as one token or two, depending on what follows.
        return "\n".join(
            filter(None, [self.system, *turns, f"{asker}: {self.prompt}\n{answerer}:"])
        )

    def as_messages(self, hints: Sequence[Example] = ()) -> list[dict[str, str]]:
        turns = [("system", self.system)] if self.system else []
        for example in (*hints, *self.examples):
            turns += [("user", example.prompt), ("assistant", example.reply)]
        return [{"role": role, "content": text} for role, text in [*turns, ("user", self.prompt)]]
