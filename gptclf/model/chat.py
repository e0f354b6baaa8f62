"""Renders chat templates as transformers does, except that users' text stays plain text."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, Undefined, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gptclf.errors import InputError

# A role and a content, which may be None. It may also have a name, tool_calls or a tool_call_id.
Message = Mapping[str, Any]
Tool = Mapping[str, Any]  # as in OpenAI's API

TRANSCRIPT_STOPS = ("\nUser:", "\nAssistant:")
FIXED_DATE = datetime(2025, 1, 1, tzinfo=UTC)

_BREAK = "\udfff"  # half a surrogate pair, which no valid text holds
_TESTS_FOR_NONE = re.compile(r"""content(['"]\])? is (not )?none""")


def as_transcript(messages: Sequence[Message]) -> str:
    """For a base that has no template. Its reply ends at one of TRANSCRIPT_STOPS."""
    labels = {"system": "", "user": "User: ", "assistant": "Assistant: ", "tool": "Tool: "}
    lines = [f"{labels[message['role']]}{message.get('content') or ''}\n" for message in messages]
    return "".join(lines) + "Assistant:"


class Markers:
    """The spellings of the special tokens, which only a template may write."""

    def __init__(self, spellings: Sequence[str]) -> None:
        either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        self._whole = re.compile(f"({either})")
        self._first_character = re.compile(f"(?=(?:{either}))(.)", re.DOTALL)
        self._beginnings = {one[:end] for one in spellings for end in range(1, len(one))}
        self._longest = max(map(len, spellings))

    def broken(self, value: Any) -> Any:
        """Copy a JSON value, with a break inside every marker that its strings spell or begin."""
        if isinstance(value, Mapping):
            return {self.broken(key): self.broken(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.broken(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._first_character.sub(rf"\1{_BREAK}", value)
        # Whatever the template writes next could complete a marker that this text only begins.
        end = len(text.rstrip())
        if any(text[at:end] in self._beginnings for at in range(max(end - self._longest, 0), end)):
            return text[:end] + _BREAK + text[end:]
        return text

    def split(self, text: str) -> list[str]:
        """Return plain texts and markers in turn. The first and the last are plain texts."""
        return [part.replace(_BREAK, "") for part in self._whole.split(text)]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: Mapping[str, Any]  # bos_token and the like
    markers: Markers

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        now: datetime | None = None,
    ) -> list[str]:
        """Return the prompt as `Markers.split` does."""
        if not _TESTS_FOR_NONE.search(self.source):  # it would write "None", or fail
            messages = [{**one, "content": one.get("content") or ""} for one in messages]
        failures = []
        for attempt in _with_and_without_system_role(messages):
            try:
                return self.markers.split(self._text(attempt, tools, now))
            except Exception as error:  # a template is code, so it can raise anything
                failures.append(str(error).replace(_BREAK, ""))
        raise InputError(f"the base's chat template failed: {failures[-1]}")

    @cached_property
    def renders_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": "probe_for_tools", "description": "A probe.", "parameters": parameters}
        try:
            parts = self.render(
                [{"role": "user", "content": "Hi"}], [{"type": "function", "function": function}]
            )
        except InputError:
            return False
        return "probe_for_tools" in "".join(parts)

    def _text(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, now: datetime | None
    ) -> str:
        return _compiled(self.source).render(
            self.variables,
            messages=self.markers.broken(list(messages)),
            tools=self.markers.broken(list(tools)) if tools else None,
            documents=None,
            add_generation_prompt=True,
            enable_thinking=False,
            raise_exception=_refuse,
            strftime_now=now.strftime if now else _StoppedClock(),
        )


def _with_and_without_system_role(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """A template that refuses the system role gets its text at the start of the first turn."""
    yield messages
    if [message["role"] for message in messages[:2]] == ["system", "user"]:
        system, user, *later = messages
        content = "\n\n".join(filter(None, [system.get("content"), user.get("content")]))
        yield [{**user, "content": content}, *later]


class _StoppedClock(Undefined):
    """A prompt that held today's date would depart from its baseline tomorrow.

    A template that asks whether there is a clock finds none, and one that just reads it gets a
    date that never changes.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name)  # the sandbox looks for marks on whatever it calls

    def __call__(self, pattern: str) -> str:  # type: ignore[override]
        return FIXED_DATE.strftime(pattern)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds nothing to a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
    # A template is code from the checkpoint, hence the sandbox.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    jinja.filters["tojson"] = _to_json
    return jinja.from_string(source)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if ensure_ascii:  # here and not by `dumps`, which would spell out the breaks as well
        return re.sub(f"[^\0-~{_BREAK}]", lambda found: json.dumps(found[0])[1:-1], text)
    return text


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
