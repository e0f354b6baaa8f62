"""The classification routes: vLLM's, text-embeddings-inference's (TEI) and Hugging Face's."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal
from uuid import uuid4

from pydantic import Discriminator, Field, Tag
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor

from gptclf import __version__
from gptclf.access import ApiError
from gptclf.records import Schema
from gptclf.serving.answer import Answer
from gptclf.serving.protocols import (
    Body,
    Content,
    Envelope,
    ModelName,
    Route,
    TokenIds,
    Usage,
    as_json,
    require_known,
    text_of,
)
from gptclf.serving.reading import Options, TextOrFields
from gptclf.serving.router import MAX_TEXTS, Call, Classified, Router

Fields = Annotated[list[str | None], Field(fail_fast=True)]
NamedFields = dict[str, str | None]
Batch = Annotated[list[str | Fields | NamedFields], Field(max_length=MAX_TEXTS, fail_fast=True)]
IdBatch = Annotated[list[TokenIds], Field(max_length=MAX_TEXTS, fail_fast=True)]
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(0),
    "sigmoid": Tensor.sigmoid,
    "none": lambda logits: logits,
}
_NO_LOGIT = -10_000.0  # for a class that the answering version lacks. JSON has no infinity
MAX_TEXTS_IN_HEADERS = 256  # a proxy may refuse a response with over 4 kB of headers


# POST /classify, in vLLM's shape


class UserMessage(Body):
    role: Literal["user"]
    content: Content


class ClassifyRequest(Body):
    """It has either `input`, or `messages` with one message of the user's, which is the text."""

    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {
        "add_special_tokens": [True],
        "priority": [0],
    }
    IGNORED = ("user", "request_id", "cache_salt")

    model: ModelName | Annotated[list[ModelName], Field(min_length=1, max_length=64)] | None = (
        Field(None, description="NAME or NAME@VERSION, or a list of those")
    )
    input: Batch | str | NamedFields | TokenIds | IdBatch | None = None
    messages: list[UserMessage] | None = Field(None, min_length=1, max_length=1, fail_fast=True)
    truncate_prompt_tokens: Annotated[int, Field(gt=0)] | Literal[-1] = -1
    truncation_side: Literal["right"] | None = None
    use_activation: bool = True


class Classification(Schema):
    """A blank text has no `label`, and its `labels` and `probs` are empty."""

    index: int  # of the text
    model: str
    version: int
    label: str | None  # the likeliest
    labels: list[str]  # those chosen: any number if multi-label, and none on abstaining
    probs: list[float]  # or logits, without `use_activation`
    num_classes: int
    truncated: bool
    abstained: bool
    novelty: float | None = Field(
        description="From 0 to 1: how unlike the training rows the text is. Null for a blank "
        "text, and from a version that was trained before novelty was measured"
    )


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
    given = await _given_texts(router, names, body)
    max_tokens = None if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    cut_end = body.truncation_side is not None
    options = Options(is_batch=isinstance(given, list), max_tokens=max_tokens, cut_end=cut_end)
    results = await router.classify(call, names, given if options.is_batch else [given], options)
    versions = {result.name: result.served.version for result in results}
    classes = {result.name: _classes(result) for result in results}
    data = [
        Classification(
            index=index,
            model=result.name,
            version=answer.served.version,
            label=answer.likeliest,
            labels=answer.chosen,
            probs=_in_order(classes[result.name], answer, activated=body.use_activation),
            num_classes=len(classes[result.name]),
            truncated=answer.truncated,
            abstained=answer.abstained,
            novelty=answer.novelty,
        )
        for result in results
        for index, answer in enumerate(result.answers)
    ]
    first = results[0].name
    response = ClassifyResponse(
        id=f"classify-{uuid4().hex}",
        model=",".join(versions),
        version=versions if several else versions[first],
        classes=classes if several else classes[first],
        data=sorted(data, key=lambda one: one.index),
        usage=Usage.of(max(sum(one.tokens for one in result.answers) for result in results)),
    )
    return as_json(response)


def _classes(result: Classified) -> list[str]:
    """If a canary answered some of the texts, its new classes follow the live version's."""
    versions = {one.served.version: one.classes for one in result.answers if one.probs}
    return list(dict.fromkeys(chain(result.served.classifier.spec.labels, *versions.values())))


def _in_order(classes: list[str], answer: Answer, *, activated: bool) -> list[float]:
    scores: list[float] = answer.probs if activated else answer.logits.tolist()
    if not scores or answer.classes == classes:
        return scores
    by_class = dict(zip(answer.classes, scores, strict=True))
    return [by_class.get(label, 0.0 if activated else _NO_LOGIT) for label in classes]


async def _given_texts(router: Router, names: Sequence[str | None], body: ClassifyRequest) -> Any:
    """Return one text or a list of them. Token ids stand for the text that they spell."""
    given: Any = body.input
    if (given is None) == (body.messages is None):
        raise ApiError(400, "Give either `input` or `messages`", "input")
    if body.messages:
        return text_of(body.messages[0].content)
    batch = [given] if _is_ids(given) else given
    if not (isinstance(batch, list) and batch and _is_ids(batch[0])):
        return given
    base, *others = [target.served.engine.base for target in await router.targets(names)]
    if any(other is not base for other in others):
        raise ApiError(400, "Token ids need classifiers that have the same base", "input")
    require_known(chain.from_iterable(batch), base, "input")
    texts = [base.tokenizer.decode(ids) for ids in batch]
    return texts if batch is given else texts[0]


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


# POST /predict and GET /info, in TEI's shape


class PredictRequest(Body):
    """A flat list is one text, or its fields. A batch is a list of those."""

    inputs: (
        str | Fields | NamedFields | Annotated[list[Fields | NamedFields], Field(fail_fast=True)]
    )
    truncate: bool = True
    truncation_direction: Literal["Right", "right"] | None = None
    raw_scores: bool = False


async def predict(router: Router, call: Call, body: PredictRequest, request: Request) -> Response:
    """Classify, as text-embeddings-inference does."""
    inputs, name = body.inputs, request.query_params.get("model")
    nested = [x for x in inputs if isinstance(x, list | dict)] if isinstance(inputs, list) else []
    batch: Sequence[Any] = nested or [inputs]
    if len(batch) > MAX_TEXTS:
        raise ApiError(413, f"A batch has at most {MAX_TEXTS} texts")
    texts = [(one[0] or "") if isinstance(one, list) and len(one) == 1 else one for one in batch]
    cut_end = body.truncation_direction is not None
    options = Options(is_batch=bool(nested), truncate=body.truncate, cut_end=cut_end, any_pair=True)
    try:
        (result,) = await router.classify(call, [name], texts, options)
    except ApiError as error:
        if error.status == 400 and not nested and isinstance(inputs, list):
            raise ApiError(400, f'{error}. A batch looks like [["a"], ["b"]]') from None
        raise
    scores = _ranked(result, "none" if body.raw_scores else None)
    return JSONResponse(scores if nested else scores[0], headers=_as_headers(result))


async def info(router: Router, name: str | None) -> dict[str, object]:
    (target,) = await router.targets([name])
    served = target.served
    spec = served.classifier.spec
    labels = {
        "id2label": {str(at): label for at, label in enumerate(spec.labels)},
        "label2id": {label: at for at, label in enumerate(spec.labels)},
    }
    return {
        "model_id": target.name,
        "served_model_name": target.name,
        "model_sha": None,
        "model_dtype": str(served.engine.dtype).removeprefix("torch."),
        "model_type": {"classifier": labels},
        "max_concurrent_requests": router.scheduler.limits.requests,
        "max_input_length": spec.encoding.max_tokens,
        "max_batch_tokens": served.engine.backend.tokens_per_served_batch,
        "max_batch_requests": None,
        "max_client_batch_size": MAX_TEXTS,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


# POST /models/NAME, in the shape of Hugging Face's text classification


class Parameters(Body):
    IGNORED = ("padding",)

    truncation: bool = True
    max_length: int | None = Field(default=None, gt=0)
    return_all_scores: bool = True  # false gives only the best label, unless `top_k` is given
    top_k: int | None = Field(default=None, gt=0)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class InferenceRequest(Body):
    IGNORED = ("options",)

    inputs: Batch | str | NamedFields
    parameters: Parameters = Parameters()


async def infer(router: Router, call: Call, body: InferenceRequest, request: Request) -> Response:
    """Classify, as Hugging Face inference does."""
    inputs, parameters = body.inputs, body.parameters
    (result,) = await router.classify(
        call,
        [request.path_params.get("name", request.query_params.get("model"))],
        [_from_hub(text) for text in (inputs if isinstance(inputs, list) else [inputs])],
        Options(isinstance(inputs, list), parameters.truncation, parameters.max_length),
    )
    top_k = parameters.top_k or (None if parameters.return_all_scores else 1)
    scores = _ranked(result, parameters.function_to_apply, top_k)
    return JSONResponse(scores, headers=_as_headers(result))


def _from_hub(text: TextOrFields) -> TextOrFields:
    """The hub's own names stand for a classifier's first and second field, whatever theirs are."""
    if isinstance(text, dict) and text.keys() in ({"text"}, {"text", "text_pair"}):
        return [text[name] for name in sorted(text)]
    return text


# POST /, where both of those answer on a server of one model


async def root(
    router: Router, call: Call, body: PredictRequest | InferenceRequest, request: Request
) -> Response:
    """Classify as /models/NAME does if the body has `parameters`, and otherwise as /predict."""
    if isinstance(body, InferenceRequest):
        return await infer(router, call, body, request)
    return await predict(router, call, body, request)


def _protocol_of(body: object) -> str:
    return "hub" if isinstance(body, dict) and "parameters" in body else "tei"


RootRequest = Annotated[
    Annotated[PredictRequest, Tag("tei")] | Annotated[InferenceRequest, Tag("hub")],
    Discriminator(_protocol_of),
]


# What the last three share


class Scored(Schema):
    label: str
    score: float


def _ranked(result: Classified, function: str | None, top_k: int | None = None) -> list[Any]:
    """List each text's labels, best first, scored by a function of the logits if one is named."""
    rows = [
        (one.classes, _FUNCTIONS[function](one.logits).tolist() if function else one.probs)
        for one in result.answers
    ]
    pairs = [zip(labels, row, strict=True) if row else () for labels, row in rows]
    ranked = [sorted(row, key=lambda pair: -pair[1]) for row in pairs]
    return [[{"label": label, "score": score} for label, score in row[:top_k]] for row in ranked]


def _as_headers(result: Classified) -> dict[str, str]:
    """Put into headers what the protocol's body has no room for."""

    def places(flags: Iterable[bool]) -> str:
        return ",".join(str(at) for at, flag in enumerate(flags) if flag)

    answers, version = result.answers, result.served.version
    headers = {
        "X-Classifier": result.served.name,
        "X-Classifier-Version": str(version),
        "X-Truncated": places(one.truncated for one in answers),
        "X-Abstained": places(one.abstained for one in answers),
    }
    if len(answers) <= MAX_TEXTS_IN_HEADERS:
        if any(one.probs and one.served.version != version for one in answers):
            headers["X-Versions"] = ",".join(str(one.served.version) for one in answers)
        if any(novelty := ["" if one.novelty is None else str(one.novelty) for one in answers]):
            headers["X-Novelty"] = ",".join(novelty)
    return {name: value for name, value in headers.items() if value}


ROUTES = (
    Route("/classify", classify, ClassifyRequest, ClassifyResponse),
    Route("/predict", predict, PredictRequest, list[Scored] | list[list[Scored]]),
    Route("/models/{name:path}", infer, InferenceRequest, list[list[Scored]]),
    Route("/", root, RootRequest, list[Scored] | list[list[Scored]]),
)
