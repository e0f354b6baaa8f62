"""POST /models/NAME, in the shape of Hugging Face's text classification."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor

from gptclf.serving.protocols.common import Body, Texts, as_headers, ranked
from gptclf.serving.router import Call, Router, Text

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(0),
    "sigmoid": Tensor.sigmoid,
    "none": lambda logits: logits,
}


class Parameters(Body):
    top_k: int | None = Field(default=None, gt=0)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class InferenceRequest(Body):
    IGNORED = ("options",)

    inputs: Texts
    parameters: Parameters = Parameters()


def _from_hub(text: Text) -> Text:
    """The hub's own names stand for a classifier's first and second field, whatever theirs are."""
    if isinstance(text, dict) and text.keys() in ({"text"}, {"text", "text_pair"}):
        return [text[name] for name in sorted(text)]
    return text


async def infer(router: Router, call: Call, body: InferenceRequest, request: Request) -> Response:
    texts = [_from_hub(text) for text in body.inputs]
    (answers,) = await router.classify(call, [request.path_params["name"]], texts)
    apply = _FUNCTIONS.get(body.parameters.function_to_apply)
    return JSONResponse(ranked(answers, apply, body.parameters.top_k), headers=as_headers(answers))
