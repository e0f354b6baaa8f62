"""POST /v1/completions and /v1/chat/completions, which only ever reach the untouched base."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from functools import partial
from uuid import uuid4

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gptclf.errors import InputError
from gptclf.http_errors import ApiError
from gptclf.inference.engine import Engine
from gptclf.model.chat import TRANSCRIPT_STOPS, as_transcript
from gptclf.model.generation import Generation, SampledGeneration
from gptclf.model.packing import Tokens
from gptclf.serving.limits import MAX_CONTEXT
from gptclf.serving.protocols import openai_shapes as shapes
from gptclf.serving.protocols.common import Usage, as_json
from gptclf.serving.router import Call, Router, tokenized

# Each event costs Ray Serve as much as a tenth of a token, so those in between are sent together.
SECONDS_BETWEEN_EVENTS = 0.05


async def complete(
    router: Router, call: Call, body: shapes.CompletionRequest, _: Request
) -> Response:
    engine = router.generator(call, body.model)
    router.scheduler.require_room(generations=len(body.prompt))
    tokenizer, context = engine.base.tokenizer, _context(engine)

    def encode(text: str) -> Tokens:
        return (tokenizer.opening + tokenizer.encode_start(text, context)[0]) or [tokenizer.start]

    prompts = await tokenized(body.prompt, lambda: list(map(encode, body.prompt)))
    generations = [_generation(engine, one, body.max_tokens, body.stop, body) for one in prompts]
    return await _respond(router, call, engine, generations, body)


async def chat(router: Router, call: Call, body: shapes.ChatRequest, _: Request) -> Response:
    engine = router.generator(call, body.model)
    router.scheduler.require_room(generations=1)
    tokenizer, context = engine.base.tokenizer, _context(engine)
    messages = [message.plain() for message in body.messages]
    texts = [message["content"] for message in messages]
    if sum(map(len, texts)) > context * tokenizer.longest_token:
        raise _too_long(context)

    def encode() -> Tokens:
        if tokenizer.chat_template:
            return tokenizer.encode_chat(messages)
        return tokenizer.opening + tokenizer.encode(as_transcript(messages))

    try:
        prompt = await tokenized(texts, encode)
    except InputError as error:
        raise ApiError(400, str(error), "messages") from None
    most = body.max_completion_tokens or body.max_tokens or max(context - len(prompt), 1)
    stop = body.stop if tokenizer.chat_template else [*body.stop, *TRANSCRIPT_STOPS]
    generation = _generation(engine, prompt or [tokenizer.start], most, stop, body)
    return await _respond(router, call, engine, [generation], body)


def _context(engine: Engine) -> int:
    return min(engine.base.model.shape.context, MAX_CONTEXT)


def _too_long(context: int) -> ApiError:
    return ApiError(400, f"The prompt and max_tokens exceed {context} tokens", "max_tokens")


def _generation(
    engine: Engine, prompt: Tokens, most: int, stop: Sequence[str], body: shapes.GenerationRequest
) -> Generation:
    if len(prompt) + most > _context(engine):
        raise _too_long(_context(engine))
    if body.temperature == 0:
        return Generation(engine.base.tokenizer, prompt, most, stop)
    seed = secrets.randbits(63) if body.seed is None else body.seed
    return SampledGeneration(
        engine.base.tokenizer, prompt, most, stop, body.temperature, body.top_p, seed
    )


async def _respond(
    router: Router,
    call: Call,
    engine: Engine,
    generations: Sequence[Generation],
    body: shapes.GenerationRequest,
) -> Response:
    is_chat = isinstance(body, shapes.ChatRequest)
    envelope = shapes.GenerationResponse(
        id=f"{'chat' * is_chat}cmpl-{uuid4().hex}",
        object=("chat.completion.chunk" if body.stream else "chat.completion")
        if is_chat
        else "text_completion",
        model=call.models[0],
        choices=[],
    )
    if body.stream:
        stepped = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, stepped.set)
        futures = router.generate(call, engine, generations, lambda: stepped.is_set() or wake())
        events = _events(envelope, generations, futures, stepped, body.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    await asyncio.gather(*map(asyncio.wrap_future, router.generate(call, engine, generations)))
    choices = [
        _choice(envelope, index, one.text, one.finish_reason)
        for index, one in enumerate(generations)
    ]
    return as_json(envelope.model_copy(update={"choices": choices, "usage": _usage(generations)}))


async def _events(
    envelope: shapes.GenerationResponse,
    generations: Sequence[Generation],
    futures: Sequence[Future[Generation]],
    stepped: asyncio.Event,
    with_usage: bool,
) -> AsyncIterator[str]:
    def event(**values: object) -> str:
        return f"data: {envelope.model_copy(update=values).model_dump_json()}\n\n"

    if envelope.object == "chat.completion.chunk":
        opening = {"role": "assistant", "content": ""}
        yield event(choices=[shapes.DeltaChoice(index=0, delta=opening, finish_reason=None)])
    sent = dict.fromkeys(range(len(generations)), 0)  # characters, of those that have not ended
    while sent:
        await stepped.wait()
        stepped.clear()
        if any(future.done() and future.exception() for future in futures):
            yield f"data: {json.dumps(ApiError(500, 'Generation failed').for_openai())}\n\n"
            return
        events = []
        for index in list(sent):
            reason, text = generations[index].finish_reason, generations[index].certain
            if reason or text[sent[index] :]:
                events.append(
                    event(choices=[_choice(envelope, index, text[sent[index] :], reason)])
                )
                sent[index] = len(text)
            if reason:
                del sent[index]
        if events:
            yield "".join(events)
            await asyncio.sleep(SECONDS_BETWEEN_EVENTS if sent else 0)
    yield event(usage=_usage(generations)) * with_usage + "data: [DONE]\n\n"


def _choice(
    envelope: shapes.GenerationResponse, index: int, text: str, reason: shapes.FinishReason
) -> shapes.Choice:
    if envelope.object == "text_completion":
        return shapes.TextChoice(index=index, text=text, finish_reason=reason)
    if envelope.object == "chat.completion":
        return shapes.MessageChoice(
            index=index, message=shapes.Said(content=text), finish_reason=reason
        )
    return shapes.DeltaChoice(index=index, delta={"content": text}, finish_reason=reason)


def _usage(generations: Sequence[Generation]) -> Usage:
    prompts = sum(len(one.prompt) for one in generations)
    return Usage.of(prompts, sum(len(one.tokens) for one in generations))
