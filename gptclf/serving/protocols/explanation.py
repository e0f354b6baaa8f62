"""POST /explain, which no other server has. Its request and its errors are like /classify's."""

from typing import Literal
from uuid import uuid4

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from gptclf.inference.explain import MAX_WORDS
from gptclf.records import Schema
from gptclf.serving.protocols import Body, Envelope, ModelName, Route, as_json
from gptclf.serving.protocols.classification import NamedFields
from gptclf.serving.router import Call, Router


class ExplainRequest(Body):
    model: ModelName | None = Field(None, description="NAME or NAME@VERSION")
    input: str | NamedFields = Field(description="One text, or its fields by name")
    label: str | None = Field(None, description="The one to explain. By default, the likeliest")


class WeighedWord(Schema):
    text: str = Field(description="With the space before it, so that the words join into the text")
    weight: float = Field(description="How far the label's log odds fall without it")


class ExplainResponse(Envelope):
    object: Literal["explanation"] = "explanation"
    version: int
    label: str
    probability: float
    novelty: float | None
    words: list[WeighedWord] = Field(
        description=f"In order. A text of over {MAX_WORDS} words is weighed in that many phrases"
    )
    truncated: bool


async def explain(router: Router, call: Call, body: ExplainRequest, _: Request) -> Response:
    """Weigh the words of one text, by leaving each out."""
    target, served, found = await router.explain(call, body.model, body.input, body.label)
    about = {"id": f"explain-{uuid4().hex}", "model": target.name, "version": served.version}
    return as_json(ExplainResponse.model_validate(about | found.as_json()))


ROUTES = (Route("/explain", explain, ExplainRequest, ExplainResponse),)
