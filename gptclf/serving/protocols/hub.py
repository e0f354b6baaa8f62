"""POST /models/NAME, in the shape of Hugging Face's text classification."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor

from gptclf.schema import ONE_OR_MANY
from gptclf.serving.limits import MAX_TEXTS
from gptclf.serving.protocols.common import Body, as_headers, ranked
from gptclf.serving.router import Call, Router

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

    inputs: Annotated[list[str], Field(max_length=MAX_TEXTS), ONE_OR_MANY]
    parameters: Parameters = Parameters()


async def infer(router: Router, call: Call, body: InferenceRequest, request: Request) -> Response:
    (answers,) = await router.classify(call, [request.path_params["name"]], body.inputs)
    apply = _FUNCTIONS.get(body.parameters.function_to_apply)
    return JSONResponse(ranked(answers, apply, body.parameters.top_k), headers=as_headers(answers))
