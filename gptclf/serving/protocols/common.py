"""What several protocols share."""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from starlette.responses import Response
from torch import Tensor

from gptclf.schema import Schema
from gptclf.serving.router import MAX_TEXTS, Answers

ModelName = Annotated[str, Field(max_length=1024)]
Fields = Annotated[list[str | None], Field(fail_fast=True)]
NamedFields = dict[str, str | None]
Texts = Annotated[
    list[str | Fields | NamedFields],
    Field(max_length=MAX_TEXTS, fail_fast=True),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str | dict) else value,
        json_schema_input_type=str | NamedFields | list[str | Fields | NamedFields],
    ),
]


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


class Scored(Schema):
    label: str
    score: float


def ranked(
    answers: Answers, apply: Callable[[Tensor], Tensor] | None, top: int | None = None
) -> list[list[dict[str, object]]]:
    """Each text's labels, best first. With `apply`, the scores are that function of the logits."""
    labels = answers.served.classifier.spec.labels
    return [
        [
            {"label": label, "score": score}
            for label, score in sorted(zip(labels, row, strict=True), key=lambda x: -x[1])[:top]
        ]
        for row in ([apply(row).tolist() for row in answers.logits] if apply else answers.probs)
    ]


def as_headers(answers: Answers) -> dict[str, str]:
    """For a protocol whose body has no room for these."""

    def places(flags: Sequence[bool]) -> str:
        return ",".join(str(at) for at, flag in enumerate(flags) if flag)

    headers = {
        "X-Classifier": answers.served.name,
        "X-Classifier-Version": str(answers.served.pointer.version),
        "X-Truncated": places(answers.truncated),
        "X-Abstained": places(answers.abstained),
    }
    return {name: value for name, value in headers.items() if value}


def as_json(body: Schema) -> Response:
    return Response(body.model_dump_json(), media_type="application/json")
