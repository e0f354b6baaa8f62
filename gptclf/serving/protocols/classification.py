"""The classification routes: vLLM's, text-embeddings-inference's (TEI) and Hugging Face's."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal
from uuid import uuid4

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor

from gptclf.access import ApiError
from gptclf.records import Schema
from gptclf.serving.protocols import Body, Envelope, ModelName, Route, Usage, as_json
from gptclf.serving.router import MAX_TEXTS, Call, Classified, Router, TextOrFields

Fields = Annotated[list[str | None], Field(fail_fast=True)]
NamedFields = dict[str, str | None]
Inputs = Annotated[
    list[str | Fields | NamedFields],
    Field(max_length=MAX_TEXTS, fail_fast=True),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str | dict) else value,
        json_schema_input_type=str | NamedFields | list[str | Fields | NamedFields],
    ),
]
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(0),
    "sigmoid": Tensor.sigmoid,
    "none": lambda logits: logits,
}


# POST /classify, in vLLM's shape


class ClassifyRequest(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {
        "use_activation": [True],
        "add_special_tokens": [True],
        "truncate_prompt_tokens": [-1],
        "priority": [0],
    }
    IGNORED = ("user", "request_id")

    model: ModelName | Annotated[list[ModelName], Field(min_length=1, max_length=64)] | None = None
    input: Inputs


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
    """Classify, as vLLM does."""
    several = isinstance(body.model, list)
    names = body.model if isinstance(body.model, list) else [body.model]
    results = await router.classify(call, names, body.input)
    versions = {result.served.name: result.served.pointer.version for result in results}
    classes = {result.served.name: result.served.classifier.spec.labels for result in results}
    data = [
        Classification(
            index=index,
            model=result.served.name,
            version=result.served.pointer.version,
            label=classes[result.served.name][probs.index(max(probs))],
            labels=result.chosen[index],
            probs=probs,
            num_classes=len(probs),
            truncated=result.truncated[index],
            abstained=result.abstained[index],
        )
        for result in results
        for index, probs in enumerate(result.probs)
    ]
    first = results[0].served.name
    response = ClassifyResponse(
        id=f"classify-{uuid4().hex}",
        model=",".join(versions),
        version=versions if several else versions[first],
        classes=classes if several else classes[first],
        data=sorted(data, key=lambda one: one.index),
        usage=Usage.of(max(result.tokens for result in results)),
    )
    return as_json(response)


# POST /predict, in TEI's shape


class PredictRequest(Body):
    """A flat list is one text, or its fields. A batch is a list of those."""

    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"truncation_direction": ["Right", "right"]}

    inputs: (
        str | Fields | NamedFields | Annotated[list[Fields | NamedFields], Field(fail_fast=True)]
    )
    truncate: bool = True
    raw_scores: bool = False


async def predict(router: Router, call: Call, body: PredictRequest, request: Request) -> Response:
    """Classify, as text-embeddings-inference does."""
    inputs, name = body.inputs, request.query_params.get("model")
    nested = [x for x in inputs if isinstance(x, list | dict)] if isinstance(inputs, list) else []
    batch: Sequence[Any] = nested or [inputs]
    if len(batch) > MAX_TEXTS:
        raise ApiError(413, f"A batch has at most {MAX_TEXTS} texts")
    texts = [(one[0] or "") if isinstance(one, list) and len(one) == 1 else one for one in batch]
    try:
        (result,) = await router.classify(call, [name], texts, body.truncate, any_pair=True)
    except ApiError as error:
        if error.status == 400 and not nested and isinstance(inputs, list):
            raise ApiError(400, f'{error}. A batch looks like [["a"], ["b"]]') from None
        raise
    scores = _ranked(result, "none" if body.raw_scores else None)
    return JSONResponse(scores if nested else scores[0], headers=_as_headers(result))


# POST /models/NAME, in the shape of Hugging Face's text classification


class Parameters(Body):
    top_k: int | None = Field(default=None, gt=0)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class InferenceRequest(Body):
    IGNORED = ("options",)

    inputs: Inputs
    parameters: Parameters = Parameters()


async def infer(router: Router, call: Call, body: InferenceRequest, request: Request) -> Response:
    """Classify, as Hugging Face inference does."""
    texts = [_from_hub(text) for text in body.inputs]
    (result,) = await router.classify(call, [request.path_params["name"]], texts)
    scores = _ranked(result, body.parameters.function_to_apply, body.parameters.top_k)
    return JSONResponse(scores, headers=_as_headers(result))


def _from_hub(text: TextOrFields) -> TextOrFields:
    """The hub's own names stand for a classifier's first and second field, whatever theirs are."""
    if isinstance(text, dict) and text.keys() in ({"text"}, {"text", "text_pair"}):
        return [text[name] for name in sorted(text)]
    return text


# What the last two share


class Scored(Schema):
    label: str
    score: float


def _ranked(result: Classified, function: str | None, top_k: int | None = None) -> list[Any]:
    """List each text's labels, best first, scored by a function of the logits if one is named."""
    labels = result.served.classifier.spec.labels
    rows = [_FUNCTIONS[function](x).tolist() for x in result.logits] if function else result.probs
    ranked = [sorted(zip(labels, row, strict=True), key=lambda pair: -pair[1]) for row in rows]
    return [[{"label": label, "score": score} for label, score in row[:top_k]] for row in ranked]


def _as_headers(result: Classified) -> dict[str, str]:
    """Put into headers what the protocol's body has no room for."""

    def places(flags: Sequence[bool]) -> str:
        return ",".join(str(at) for at, flag in enumerate(flags) if flag)

    headers = {
        "X-Classifier": result.served.name,
        "X-Classifier-Version": str(result.served.pointer.version),
        "X-Truncated": places(result.truncated),
        "X-Abstained": places(result.abstained),
    }
    return {name: value for name, value in headers.items() if value}


ROUTES = (
    Route("/classify", classify, ClassifyRequest, ClassifyResponse),
    Route("/predict", predict, PredictRequest, list[Scored] | list[list[Scored]]),
    Route("/models/{name:path}", infer, InferenceRequest, list[list[Scored]]),
)
