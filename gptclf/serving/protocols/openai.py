"""POST /v1/completions and /v1/chat/completions, which only ever reach the untouched base."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Annotated, ClassVar, Literal
from uuid import uuid4

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gptclf.access import ApiError
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation, SampledGeneration
from gptclf.model.batch import Tokens
from gptclf.model.tokenizer import TRANSCRIPT_STOPS, as_transcript
from gptclf.records import ONE_OR_MANY, Schema
from gptclf.serving.protocols import Body, Envelope, ModelName, Route, Usage, as_json, openai_error
from gptclf.serving.router import Call, Router, tokenize

MAX_PROMPTS = 16
MAX_CONTEXT = 8192  # tokens of a prompt and its reply, if the base has room for them
# Each event costs Ray Serve as much as a tenth of a token, so those in between are sent together.
SECONDS_BETWEEN_EVENTS = 0.05

FinishReason = Literal["stop", "length"] | None
ResponseKind = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class StreamOptions(Body):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False


class GenerationRequest(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "n": [1],
    }
    IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")

    model: ModelName | None = None
    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=4), ONE_OR_MANY
    ] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    NEUTRAL = GenerationRequest.NEUTRAL | {
        "best_of": [1],
        "echo": [False],
        "logprobs": [],
        "suffix": [""],
    }

    prompt: Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS), ONE_OR_MANY]
    max_tokens: int = Field(default=16, gt=0)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": self.role.replace("developer", "system"), "content": text}


class ChatRequest(GenerationRequest):
    NEUTRAL = GenerationRequest.NEUTRAL | {
        "logprobs": [False],
        "top_logprobs": [0],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "store": [False],
    }

    messages: list[Message] = Field(min_length=1, max_length=1024, fail_fast=True)
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)


class Choice(Schema):
    index: int
    finish_reason: FinishReason
    logprobs: None = None


class TextChoice(Choice):
    text: str


class AssistantMessage(Schema):
    role: Literal["assistant"] = "assistant"
    content: str


class MessageChoice(Choice):
    message: AssistantMessage


class DeltaChoice(Choice):
    delta: dict[str, str]


class GenerationResponse(Envelope):
    """With `stream`, server-sent events of this shape, and then `[DONE]`."""

    object: ResponseKind
    choices: list[TextChoice | MessageChoice | DeltaChoice]
    usage: Usage | None = None


async def complete(router: Router, call: Call, body: CompletionRequest, _: Request) -> Response:
    """Complete a prompt with the base."""
    engine = router.generator(call, body.model)
    router.scheduler.require_capacity(generations=len(body.prompt))
    tokenizer, context = engine.base.tokenizer, _context(engine)

    def encode(text: str) -> Tokens:
        tokens, cut = tokenizer.encode_start(text, context)
        if cut:  # now, so that the other prompts are not tokenized in vain
            raise _too_long(context)
        return (tokenizer.opening + tokens) or [tokenizer.start]

    prompts = await tokenize(body.prompt, lambda: list(map(encode, body.prompt)))
    generations = [_generation(engine, one, body.max_tokens, body.stop, body) for one in prompts]
    return await _respond(router, call, engine, generations, body)


async def chat(router: Router, call: Call, body: ChatRequest, _: Request) -> Response:
    """Chat with the base."""
    engine = router.generator(call, body.model)
    router.scheduler.require_capacity(generations=1)
    tokenizer, context = engine.base.tokenizer, _context(engine)
    messages = [message.plain() for message in body.messages]
    texts = [message["content"] for message in messages]
    if sum(map(len, texts)) > context * tokenizer.longest_token:
        raise _too_long(context)

    def encode() -> Tokens:
        if tokenizer.chat_template:
            return tokenizer.encode_chat(messages, context)
        return tokenizer.opening + tokenizer.encode_start(as_transcript(messages), context)[0]

    try:
        prompt = await tokenize(texts, encode)
    except InputError as error:
        raise ApiError(400, str(error), "messages") from None
    limit = body.max_completion_tokens or body.max_tokens or max(context - len(prompt), 1)
    stop = body.stop if tokenizer.chat_template else [*body.stop, *TRANSCRIPT_STOPS]
    generation = _generation(engine, prompt or [tokenizer.start], limit, stop, body)
    return await _respond(router, call, engine, [generation], body)


ROUTES = (
    Route("/v1/completions", complete, CompletionRequest, GenerationResponse),
    Route("/v1/chat/completions", chat, ChatRequest, GenerationResponse),
)


def _context(engine: Engine) -> int:
    return min(engine.base.model.config.context, MAX_CONTEXT)


def _too_long(context: int) -> ApiError:
    return ApiError(400, f"The prompt and max_tokens exceed {context} tokens", "max_tokens")


def _generation(
    engine: Engine, prompt: Tokens, limit: int, stop: Sequence[str], body: GenerationRequest
) -> Generation:
    tokenizer, context = engine.base.tokenizer, _context(engine)
    if len(prompt) + limit > context:
        raise _too_long(context)
    if body.temperature == 0:
        return Generation(tokenizer, prompt, limit, stop)
    seed = secrets.randbits(63) if body.seed is None else body.seed
    return SampledGeneration(tokenizer, prompt, limit, stop, body.temperature, body.top_p, seed)


async def _respond(
    router: Router,
    call: Call,
    engine: Engine,
    generations: Sequence[Generation],
    body: GenerationRequest,
) -> Response:
    kind: ResponseKind = "text_completion"
    prefix = "cmpl"
    if isinstance(body, ChatRequest):
        kind, prefix = "chat.completion.chunk" if body.stream else "chat.completion", "chatcmpl"
    envelope = GenerationResponse(
        id=f"{prefix}-{uuid4().hex}", object=kind, model=call.models[0], choices=[]
    )
    if body.stream:
        stepped = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, stepped.set)
        futures = router.generate(call, engine, generations, lambda: stepped.is_set() or wake())
        events = _events(envelope, generations, futures, stepped, body.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    await asyncio.gather(*map(asyncio.wrap_future, router.generate(call, engine, generations)))
    choices = [_choice(kind, at, one.text, one.finish_reason) for at, one in enumerate(generations)]
    return as_json(envelope.model_copy(update={"choices": choices, "usage": _usage(generations)}))


async def _events(
    envelope: GenerationResponse,
    generations: Sequence[Generation],
    futures: Sequence[Future[Generation]],
    stepped: asyncio.Event,
    with_usage: bool,
) -> AsyncIterator[str]:
    def event(**values: object) -> str:
        return f"data: {envelope.model_copy(update=values).model_dump_json()}\n\n"

    if envelope.object == "chat.completion.chunk":
        opening = {"role": "assistant", "content": ""}
        yield event(choices=[DeltaChoice(index=0, delta=opening, finish_reason=None)])
    sent = dict.fromkeys(range(len(generations)), 0)  # characters, of those that have not ended
    while sent:
        await stepped.wait()
        stepped.clear()
        if any(future.done() and future.exception() for future in futures):
            yield f"data: {json.dumps(openai_error(ApiError(500, 'Generation failed')))}\n\n"
            return
        events = []
        for index in list(sent):
            reason, text = generations[index].finish_reason, generations[index].stable_text
            if (new := text[sent[index] :]) or reason:
                events.append(event(choices=[_choice(envelope.object, index, new, reason)]))
                sent[index] = len(text)
            if reason:
                del sent[index]
        if events:
            yield "".join(events)
            await asyncio.sleep(SECONDS_BETWEEN_EVENTS if sent else 0)
    usage = event(usage=_usage(generations)) if with_usage else ""
    yield f"{usage}data: [DONE]\n\n"


def _choice(kind: ResponseKind, index: int, text: str, reason: FinishReason) -> Choice:
    if kind == "text_completion":
        return TextChoice(index=index, text=text, finish_reason=reason)
    if kind == "chat.completion":
        return MessageChoice(
            index=index, message=AssistantMessage(content=text), finish_reason=reason
        )
    return DeltaChoice(index=index, delta={"content": text}, finish_reason=reason)


def _usage(generations: Sequence[Generation]) -> Usage:
    prompts = sum(len(one.prompt) for one in generations)
    return Usage.of(prompts, sum(len(one.tokens) for one in generations))
