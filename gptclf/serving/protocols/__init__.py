"""Translates each client's requests to and from the router. These parts are shared."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field, model_validator
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gptclf.access import ApiError
from gptclf.model.checkpoint import Base
from gptclf.records import Schema
from gptclf.serving.router import Call, Router

_OPENAI_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
}
_TEI_TYPES = {429: "Overloaded", 500: "Backend"}

ModelName = Annotated[str, Field(max_length=1024)]


class Body(Schema):
    """Null is the same as leaving a key out."""

    model_config = ConfigDict(strict=True)

    # The protocol's parameters that are not built, with the values at which each changes nothing.
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {}
    IGNORED: ClassVar[Sequence[str]] = ()  # those that never change the result

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {k: v for k, v in values.items() if v is not None and k not in cls.IGNORED}
        for key in values.keys() & cls.NEUTRAL.keys():
            if values.pop(key) not in cls.NEUTRAL[key]:
                raise ValueError(f"{key} is not supported")
        return values


class TextPart(Body):
    type: Literal["text"]
    text: str


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]


def require_known(tokens: Iterable[int], base: Base, param: str) -> None:
    size = min(base.tokenizer.size, base.model.config.vocab_size)
    if not all(0 <= token < size for token in tokens):
        raise ApiError(400, f"{param}: a token id must be from 0 to {size - 1}", param)


class Route(NamedTuple):
    """A POST route. The OpenAPI document shows its types and its handler's docstring."""

    path: str
    handle: Callable[[Router, Call, Any, Request], Awaitable[Response]]
    body: Any  # a `Body`, or a union of them
    response: Any


class Usage(Schema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, prompt: int, completion: int = 0) -> Usage:
        total = prompt + completion
        return cls(prompt_tokens=prompt, completion_tokens=completion, total_tokens=total)


class Envelope(Schema):
    id: str
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str


def as_json(body: Schema) -> Response:
    return Response(body.model_dump_json(), media_type="application/json")


def error_response(path: str, error: ApiError) -> Response:
    """Give an error the shape that the clients of this path expect."""
    body: dict[str, object]
    if path in ("/", "/info") or path.startswith("/predict"):
        body = {"error": str(error), "error_type": _TEI_TYPES.get(error.status, "Validation")}
    elif path.startswith("/models/"):
        body = {"error": str(error)}
    else:
        body = openai_error(error)
    return JSONResponse(body, error.status, error.headers)


def openai_error(error: ApiError) -> dict[str, object]:
    kind = _OPENAI_TYPES.get(error.status, "BadRequestError")
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    return {"error": details}
