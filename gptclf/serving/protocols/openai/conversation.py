"""Turns a chat's messages and tools into the tokens of its prompt."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from gptclf.errors import InputError
from gptclf.model.tokenizer import Tokenizer, as_transcript
from gptclf.records import hash_bytes
from gptclf.serving.protocols import text_of
from gptclf.serving.protocols.openai.requests import Function, JsonObject, Message, ToolCall
from gptclf.serving.protocols.openai.tools import (
    ID_LENGTH,
    MISTRAL,
    PLAIN,
    CallFormat,
    call_format,
    template_of,
)

_HOW_TO_CALL = 'Call one of these functions, as {"name": NAME, "arguments": {...}}:'


def texts_of(messages: Sequence[Message]) -> list[str]:
    """List the texts whose length decides what the prompt costs."""
    arguments = [str(call.function.arguments) for one in messages for call in one.tool_calls]
    return [*(text_of(message.content or "") for message in messages), *arguments]


def encode(
    tokenizer: Tokenizer, messages: Sequence[Message], functions: Sequence[Function], limit: int
) -> list[int]:
    """Return the prompt's tokens, or their first `limit`."""
    known = call_format(tokenizer)
    turns = [_turn(message, short_ids=known == MISTRAL) for message in messages]
    tools = [{"type": "function", "function": _described(function)} for function in functions]
    if not tokenizer.renders_tools or "tool_calls" not in template_of(tokenizer):
        turns = [_with_calls_in_content(turn, known or PLAIN) for turn in turns]
    if not tokenizer.renders_tools:
        turns, tools = _in_plain_words(turns, tools), []
    if tokenizer.chat_template:
        return tokenizer.encode_chat(turns, limit, tools or None, datetime.now().astimezone())
    return tokenizer.opening + tokenizer.encode_start(as_transcript(turns), limit)[0]


def _described(function: Function) -> JsonObject:
    """Templates take it for granted that a function has a description and parameters."""
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or {"type": "object", "properties": {}},
    }


def _turn(message: Message, short_ids: bool) -> dict[str, Any]:
    """Give a message the shape that templates expect."""

    def call_id(given: str) -> str:
        fits = not short_ids or (len(given) == ID_LENGTH and given.isalnum())
        return given if fits else hash_bytes(given.encode())[:ID_LENGTH]

    turn: dict[str, Any] = {
        "role": message.role.replace("developer", "system"),
        "content": None if message.content is None else text_of(message.content),
    }
    if message.name:
        turn["name"] = message.name
    if message.tool_call_id is not None:
        turn["tool_call_id"] = call_id(message.tool_call_id)
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call_id(call.id), "type": "function", "function": _called(call)}
            for call in message.tool_calls
        ]
    return turn


def _called(call: ToolCall) -> JsonObject:
    arguments: object = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments or "{}")
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        raise InputError("the arguments of a tool call must be a JSON object")
    return {"name": call.function.name, "arguments": arguments}


def _with_calls_in_content(turn: JsonObject, format: CallFormat) -> JsonObject:
    """Write a turn's calls as the model would have, for a template that would drop them."""
    calls = [format.written(**call["function"]) for call in turn.get("tool_calls", ())]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _in_plain_words(turns: Sequence[JsonObject], tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Let the user tell of the tools and their results, for a template that knows of neither."""
    plain: list[JsonObject] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        told = {"role": "user", "content": f"The function returned: {turn['content']}"}
        own = told if is_result else dict(turn)
        if own["role"] == "user" and after_result:  # many templates refuse two turns of the user's
            plain[-1]["content"] += f"\n{own['content']}"
        else:
            plain.append(own)
        after_result = is_result
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        plain[0]["content"] = f"{_HOW_TO_CALL}\n{listed}\n\n{plain[0]['content']}"
    return plain
