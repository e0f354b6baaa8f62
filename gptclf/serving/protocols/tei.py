"""POST /predict, in the shape of text-embeddings-inference."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gptclf.serving.errors import ApiError
from gptclf.serving.protocols.common import Body, Fields, NamedFields, as_headers, ranked
from gptclf.serving.router import MAX_TEXTS, Call, Router


class PredictRequest(Body):
    """A flat list is one text, or its fields. A batch is a list of those."""

    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"truncation_direction": ["Right", "right"]}

    inputs: (
        str | Fields | NamedFields | Annotated[list[Fields | NamedFields], Field(fail_fast=True)]
    )
    truncate: bool = True
    raw_scores: bool = False


async def predict(router: Router, call: Call, body: PredictRequest, request: Request) -> Response:
    inputs, name = body.inputs, request.query_params.get("model")
    nested = [x for x in inputs if isinstance(x, list | dict)] if isinstance(inputs, list) else []
    batch: Sequence[Any] = nested or [inputs]
    if len(batch) > MAX_TEXTS:
        raise ApiError(413, f"A batch has at most {MAX_TEXTS} texts")
    texts = [(one[0] or "") if isinstance(one, list) and len(one) == 1 else one for one in batch]
    try:
        (answers,) = await router.classify(call, [name], texts, body.truncate, any_pair=True)
    except ApiError as error:
        if error.status == 400 and not nested and isinstance(inputs, list):
            raise ApiError(400, f'{error}. A batch looks like [["a"], ["b"]]') from None
        raise
    scores = ranked(answers, (lambda logits: logits) if body.raw_scores else None)
    return JSONResponse(scores if nested else scores[0], headers=as_headers(answers))
