"""The shapes of OpenAI's responses."""

from typing import Any, Literal

from gptclf.records import Schema
from gptclf.serving.protocols import Envelope, Usage

FinishReason = Literal["stop", "length", "tool_calls"] | None
ResponseKind = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class TextLogprobs(Schema):
    """Each list has an item for each token. The first token of a prompt has no logprob."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TopLogprob(Schema):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Schema):
    content: list[TokenLogprob]


class FunctionCall(Schema):
    name: str
    arguments: str  # a JSON object


class AssistantToolCall(Schema):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class AssistantMessage(Schema):
    role: Literal["assistant"] = "assistant"
    content: str | None
    tool_calls: list[AssistantToolCall] | None = None


class Choice(Schema):
    index: int
    finish_reason: FinishReason


class TextChoice(Choice):
    logprobs: TextLogprobs | None = None
    text: str


class MessageChoice(Choice):
    logprobs: ChatLogprobs | None = None
    message: AssistantMessage


class DeltaChoice(Choice):
    logprobs: ChatLogprobs | None = None
    delta: dict[str, Any]


class PromptDetails(Schema):
    cached_tokens: int


class GenerationUsage(Usage):
    prompt_tokens_details: PromptDetails


class GenerationResponse(Envelope):
    """With `stream`, server-sent events of this shape, and then `[DONE]`."""

    object: ResponseKind
    choices: list[TextChoice | MessageChoice | DeltaChoice]
    usage: GenerationUsage | None = None


def spelled(piece: bytes) -> str:
    """Spell a token. One that holds part of a character is written as OpenAI writes it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
