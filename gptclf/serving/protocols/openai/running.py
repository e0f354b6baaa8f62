"""What both routes do with their prompts: start the generations, and send what they produce."""

import asyncio
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from starlette.responses import Response, StreamingResponse

from gptclf.access import ApiError
from gptclf.errors import InputError, OverloadedError
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.grammar import Grammar, json_grammar
from gptclf.inference.sampling import SampledGeneration, Sampling
from gptclf.serving.protocols import as_json, openai_error, require_known
from gptclf.serving.protocols.openai.requests import MAX_CHOICES, GenerationRequest
from gptclf.serving.protocols.openai.responses import (
    Choice,
    GenerationResponse,
    GenerationUsage,
    PromptDetails,
    ResponseKind,
)
from gptclf.serving.router import Call, Router

# Each event costs Ray Serve as much as a tenth of a token, so those in between are sent together.
SECONDS_BETWEEN_EVENTS = 0.05


_STATUSES: dict[type, int] = {InputError: 400, OverloadedError: 429}
# One thread, so that costly schemas keep waiting only the requests that have a schema too.
_COMPILER = ThreadPoolExecutor(1, "grammar")


@dataclass
class Writer(ABC):
    """Puts one generation into the route's shape, while the scheduler's thread advances it."""

    index: int
    generation: SampledGeneration

    def opening(self) -> list[Choice]:
        """Return what a stream sends before the first token."""
        return []

    @abstractmethod
    def news(self) -> Choice | None:
        """Return what has come since the last call. The last part has a `finish_reason`."""


def require_room(router: Router, choices: int) -> None:
    most = min(MAX_CHOICES, router.scheduler.limits.generations)
    if choices > most:
        raise ApiError(400, f"A request's prompts times n can be at most {most}", "n")
    router.scheduler.require_capacity(generations=choices)


def too_long(context: int) -> ApiError:
    return ApiError(400, f"The prompt and max_tokens exceed {context} tokens", "max_tokens")


def samplings(engine: Engine, body: GenerationRequest) -> list[Sampling]:
    """Return one for each of a prompt's `n` choices. They differ in their seeds."""
    logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    require_known(logit_bias, engine.base, "logit_bias")
    return [
        Sampling(
            logit_bias=logit_bias,
            repetition_penalty=body.repetition_penalty,
            frequency_penalty=body.frequency_penalty,
            presence_penalty=body.presence_penalty,
            temperature=body.temperature,
            top_k=max(body.top_k, 0),
            top_p=body.top_p,
            min_p=body.min_p,
            seed=secrets.randbits(63) if body.seed is None else body.seed + choice,
        )
        for choice in range(body.n)
    ]


async def compile_grammar(engine: Engine, write: Callable[[], str], param: str) -> Grammar:
    """Write a grammar and compile it, off the event loop and off the scheduler's thread."""
    compiled = _COMPILER.submit(lambda: Grammar.compile(engine.base.tokenizer, write()))
    try:
        return await asyncio.wrap_future(compiled)
    except InputError as error:
        raise ApiError(400, f"{param}: {error}", param) from None


async def answer_grammar(engine: Engine, body: GenerationRequest) -> Grammar | None:
    schema = body.response_format.required_schema()
    if schema is None:
        return None
    return await compile_grammar(engine, partial(json_grammar, schema), "response_format")


async def respond(
    router: Router,
    call: Call,
    engine: Engine,
    body: GenerationRequest,
    kind: ResponseKind,
    writers: Sequence[Writer],
) -> Response:
    generations = [writer.generation for writer in writers]
    for generation in generations:
        # A cached prefix is answered sooner, which would tell one caller what another has sent.
        generation.cache_scope = call.caller, body.cache_salt
    prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
    envelope = GenerationResponse(
        id=f"{prefix}-{uuid4().hex}", object=kind, model=call.models[0], choices=[]
    )
    if body.stream:
        stepped = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, stepped.set)
        futures = router.generate(call, engine, generations, lambda: stepped.is_set() or wake())
        events = _events(envelope, body, writers, futures, stepped)
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    try:
        await asyncio.gather(*map(asyncio.wrap_future, router.generate(call, engine, generations)))
    except InputError as error:  # a schema can turn out too complex in the middle of a reply
        raise ApiError(400, str(error)) from None

    def whole() -> Response:
        choices, usage = [writer.news() for writer in writers], _usage(generations, body.n)
        return as_json(envelope.model_copy(update={"choices": choices, "usage": usage}))

    return await _write(writers, whole)


async def _events(
    envelope: GenerationResponse,
    body: GenerationRequest,
    writers: Sequence[Writer],
    futures: Sequence[Future[Generation]],
    stepped: asyncio.Event,
) -> AsyncIterator[str]:
    unfinished = {writer.index: writer for writer in writers}

    def event(**values: object) -> str:
        return f"data: {envelope.model_copy(update=values).model_dump_json()}\n\n"

    def new_events() -> str:
        parts = [part for writer in unfinished.values() if (part := writer.news())]
        for part in parts:
            if part.finish_reason:
                del unfinished[part.index]
        return "".join(event(choices=[part]) for part in parts)

    if opening := [part for writer in writers for part in writer.opening()]:
        yield "".join(event(choices=[part]) for part in opening)
    while unfinished:
        await stepped.wait()
        stepped.clear()
        if error := next(filter(None, (one.exception() for one in futures if one.done())), None):
            status = _STATUSES.get(type(error), 500)
            failure = ApiError(status, "Generation failed" if status == 500 else str(error))
            yield f"data: {json.dumps(openai_error(failure))}\n\n"
            return
        if events := await _write(writers, new_events):
            yield events
            await asyncio.sleep(SECONDS_BETWEEN_EVENTS if unfinished else 0)
    usage = _usage([writer.generation for writer in writers], body.n)
    yield f"{event(usage=usage) if body.stream_options.include_usage else ''}data: [DONE]\n\n"


async def _write[Result](writers: Sequence[Writer], write: Callable[[], Result]) -> Result:
    """Logprobs can run to megabytes, so they are written in a thread."""
    if writers[0].generation.top_logprobs is None:
        return write()
    return await asyncio.to_thread(write)


def _usage(generations: Sequence[Generation], n: int) -> GenerationUsage:
    """A prompt counts once, however many choices it has."""
    prompt = sum(len(one.prompt) for one in generations[::n])
    completion = sum(len(one.tokens) for one in generations)
    return GenerationUsage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        prompt_tokens_details=PromptDetails(cached_tokens=sum(g.reused for g in generations[::n])),
    )
