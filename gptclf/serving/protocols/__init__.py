"""Translates each client's requests to and from the router. These parts are shared."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, model_validator
from starlette.responses import Response

from gptclf.records import Schema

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


class Usage(Schema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, prompt: int, completion: int = 0) -> "Usage":
        return cls(
            prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
        )


class Envelope(Schema):
    id: str
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str


def as_json(body: Schema) -> Response:
    return Response(body.model_dump_json(), media_type="application/json")
