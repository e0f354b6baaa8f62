"""A checkpoint's chat template. Its special tokens are real, and those in a message are text."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gptclf.errors import InputError

Message = Mapping[str, str]  # role and content

TRANSCRIPT_STOPS = ("\nUser:", "\nAssistant:")

_BREAK = "\udfff"  # half a surrogate pair, which no valid text holds


def as_transcript(messages: Sequence[Message]) -> str:
    """For a base that has no template. Its reply ends at one of TRANSCRIPT_STOPS."""
    labels = {"system": "", "user": "User: ", "assistant": "Assistant: "}
    return "".join(f"{labels[m['role']]}{m['content']}\n" for m in messages) + "Assistant:"


def render_chat(
    template: str,
    messages: Sequence[Message],
    named: Mapping[str, str],
    special: Mapping[str, int],
) -> Iterator[int | str]:
    """Yield the prompt's special tokens and the texts between them.

    `named` has `bos_token` and the like.
    """
    markers = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
    inside_marker = re.compile(f"(?=(?:{markers}))(.)")
    broken = [
        {**message, "content": inside_marker.sub(rf"\1{_BREAK}", message["content"])}
        for message in messages
    ]
    try:
        text = _compiled(template).render(
            messages=broken,
            add_generation_prompt=True,
            enable_thinking=False,
            raise_exception=_refuse,
            **named,
        )
    except TemplateError as error:
        raise InputError(f"the base's chat template failed: {error}") from None
    for part in re.split(f"({markers})", text):
        yield special[part] if part in special else part.replace(_BREAK, "")


@lru_cache(maxsize=16)
def _compiled(template: str) -> Template:
    # A template is code from the checkpoint, hence the sandbox. It gets no clock: a prompt that
    # held today's date would depart from its baseline tomorrow.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    return jinja.from_string(template)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
