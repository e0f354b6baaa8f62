"""Requests, responses and errors, in the shapes of vLLM's /classify and OpenAI's completions."""

import time
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import ConfigDict, Field, field_validator, model_validator

from gptclf.schema import ONE_OR_MANY, Schema

MAX_BODY_BYTES = 4 * 2**20
MAX_TEXTS = 1024
MAX_PROMPTS = 16

# OpenAI parameters that are not built, with the value at which each changes nothing.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": None,
    "n": 1,
    "presence_penalty": 0,
    "stream": False,
    "stream_options": None,
    "suffix": "",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> dict[str, object]:
        kind = "NotFoundError" if self.status == 404 else "BadRequestError"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": error}


class _Request(Schema):
    model_config = ConfigDict(strict=True)

    model: str | None = Field(default=None, max_length=1024)
    user: str | None = None


class ClassifyRequest(_Request):
    input: Annotated[list[str], Field(max_length=MAX_TEXTS), ONE_OR_MANY]

    @field_validator("input")
    @classmethod
    def _no_blank_text(cls, texts: list[str]) -> list[str]:
        for index, text in enumerate(texts):
            if not text.strip():
                raise ValueError(f"text {index} is empty")
        return texts


class CompletionRequest(_Request):
    prompt: Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS), ONE_OR_MANY]
    max_tokens: int = Field(default=16, gt=0)
    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=4), ONE_OR_MANY] = (
        Field(default_factory=list)
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, neutral in _NEUTRAL.items():
            if values.get(key) not in (None, neutral):
                raise ValueError(f"{key} is not supported")
        return {k: value for k, value in values.items() if k not in _NEUTRAL and value is not None}


class Usage(Schema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, prompt: int, completion: int = 0) -> "Usage":
        return cls(
            prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
        )


class _Response(Schema):
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: Usage


class Classification(Schema):
    index: int
    label: str  # the likeliest
    labels: list[str]  # those chosen: any number if multi-label, and none on abstaining
    probs: list[float]
    num_classes: int
    truncated: bool


class ClassifyResponse(_Response):
    id: str = Field(default_factory=lambda: f"classify-{uuid4().hex}")
    object: Literal["list"] = "list"
    version: int
    classes: list[str]  # the order of `probs`
    data: list[Classification]


class Choice(Schema):
    index: int
    text: str
    finish_reason: Literal["stop", "length"] | None
    logprobs: None = None


class CompletionResponse(_Response):
    id: str = Field(default_factory=lambda: f"cmpl-{uuid4().hex}")
    object: Literal["text_completion"] = "text_completion"
    choices: list[Choice]
