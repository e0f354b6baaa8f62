"""The requests and responses of OpenAI's completions and chat completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from gptclf.schema import ONE_OR_MANY, Schema
from gptclf.serving.protocols.common import Body, Envelope, ModelName, Usage

MAX_PROMPTS = 16

FinishReason = Literal["stop", "length"] | None


class StreamOptions(Body):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False


class GenerationRequest(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "n": [1],
    }
    IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")

    model: ModelName | None = None
    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=4), ONE_OR_MANY
    ] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    NEUTRAL = GenerationRequest.NEUTRAL | {
        "best_of": [1],
        "echo": [False],
        "logprobs": [],
        "suffix": [""],
    }

    prompt: Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS), ONE_OR_MANY]
    max_tokens: int = Field(default=16, gt=0)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    def plain(self) -> dict[str, str]:
        text = (
            self.content
            if isinstance(self.content, str)
            else "\n".join(p.text for p in self.content)
        )
        return {"role": self.role.replace("developer", "system"), "content": text}


class ChatRequest(GenerationRequest):
    NEUTRAL = GenerationRequest.NEUTRAL | {
        "logprobs": [False],
        "top_logprobs": [0],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "store": [False],
    }

    messages: list[Message] = Field(min_length=1, max_length=1024, fail_fast=True)
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)


class Choice(Schema):
    index: int
    finish_reason: FinishReason
    logprobs: None = None


class TextChoice(Choice):
    text: str


class Said(Schema):
    role: Literal["assistant"] = "assistant"
    content: str


class MessageChoice(Choice):
    message: Said


class DeltaChoice(Choice):
    delta: dict[str, str]


class GenerationResponse(Envelope):
    """With `stream`, server-sent events of this shape, and then `[DONE]`."""

    object: Literal["text_completion", "chat.completion", "chat.completion.chunk"]
    choices: list[TextChoice | MessageChoice | DeltaChoice]
    usage: Usage | None = None
