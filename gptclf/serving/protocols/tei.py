"""POST /predict, in the shape of text-embeddings-inference."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gptclf.http_errors import ApiError
from gptclf.serving.limits import MAX_TEXTS
from gptclf.serving.protocols.common import Body, as_headers, ranked
from gptclf.serving.router import Call, Router


class PredictRequest(Body):
    """A flat list is one text or one pair. A batch is a list of those."""

    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"truncation_direction": ["Right", "right"]}

    inputs: str | Annotated[list[str] | list[list[str]], Field(min_length=1)]
    truncate: bool = True
    raw_scores: bool = False


async def predict(router: Router, call: Call, body: PredictRequest, request: Request) -> Response:
    inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    nested = [one for one in inputs if isinstance(one, list)]
    batch = nested or [list(map(str, inputs))]
    if len(batch) > MAX_TEXTS:
        raise ApiError(413, f"A batch has at most {MAX_TEXTS} texts")
    if not all(1 <= len(parts) <= 2 for parts in batch):
        raise ApiError(400, 'An input is a text or a pair. A batch looks like [["a"], ["b"]]')
    texts = ["\n".join(parts) for parts in batch]
    (answers,) = await router.classify(
        call, [request.query_params.get("model")], texts, body.truncate
    )
    scores = ranked(answers, (lambda logits: logits) if body.raw_scores else None)
    return JSONResponse(scores if nested else scores[0], headers=as_headers(answers))
