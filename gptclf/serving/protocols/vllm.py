"""POST /classify, in vLLM's shape."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal
from uuid import uuid4

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from gptclf.schema import Schema
from gptclf.serving.protocols.common import Body, Envelope, ModelName, Texts, Usage, as_json
from gptclf.serving.router import Call, Router


class ClassifyRequest(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {
        "use_activation": [True],
        "add_special_tokens": [True],
        "truncate_prompt_tokens": [-1],
        "priority": [0],
    }
    IGNORED = ("user", "request_id")

    model: ModelName | Annotated[list[ModelName], Field(min_length=1, max_length=64)] | None = None
    input: Texts


class Classification(Schema):
    index: int  # of the text
    model: str
    version: int
    label: str  # the likeliest
    labels: list[str]  # those chosen: any number if multi-label, and none on abstaining
    probs: list[float]
    num_classes: int
    truncated: bool
    abstained: bool


class ClassifyResponse(Envelope):
    """If `model` was a list, `version` and `classes` are by classifier."""

    object: Literal["list"] = "list"
    version: int | dict[str, int]
    classes: list[str] | dict[str, list[str]]  # the order of `probs`
    data: list[Classification]
    usage: Usage


async def classify(router: Router, call: Call, body: ClassifyRequest, _: Request) -> Response:
    several = isinstance(body.model, list)
    names = body.model if isinstance(body.model, list) else [body.model]
    found = await router.classify(call, names, body.input)
    versions = {own.served.name: own.served.pointer.version for own in found}
    classes = {own.served.name: own.served.classifier.spec.labels for own in found}
    data = [
        Classification(
            index=index,
            model=own.served.name,
            version=own.served.pointer.version,
            label=classes[own.served.name][probs.index(max(probs))],
            labels=own.chosen[index],
            probs=probs,
            num_classes=len(probs),
            truncated=own.truncated[index],
            abstained=abstained,
        )
        for own in found
        for index, (probs, abstained) in enumerate(zip(own.probs, own.abstained, strict=True))
    ]
    first = found[0].served.name
    response = ClassifyResponse(
        id=f"classify-{uuid4().hex}",
        model=",".join(versions),
        version=versions if several else versions[first],
        classes=classes if several else classes[first],
        data=sorted(data, key=lambda one: one.index),
        usage=Usage.of(max(own.tokens for own in found)),
    )
    return as_json(response)
