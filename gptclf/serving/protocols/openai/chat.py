"""POST /v1/chat/completions: a conversation, and a reply that may be JSON or tool calls."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from gptclf.access import ApiError
from gptclf.errors import InputError
from gptclf.inference.detokenizer import Detokenizer
from gptclf.inference.engine import Engine
from gptclf.inference.grammar import Grammar
from gptclf.inference.sampling import SampledGeneration
from gptclf.model.tokenizer import TRANSCRIPT_STOPS
from gptclf.serving.protocols.openai import conversation, running
from gptclf.serving.protocols.openai.requests import ChatRequest
from gptclf.serving.protocols.openai.responses import (
    AssistantMessage,
    AssistantToolCall,
    ChatLogprobs,
    Choice,
    DeltaChoice,
    FinishReason,
    MessageChoice,
    ResponseKind,
    TokenLogprob,
    TopLogprob,
    spelled,
)
from gptclf.serving.protocols.openai.tools import Toolbox
from gptclf.serving.router import Call, Router, tokenize


async def chat(router: Router, call: Call, body: ChatRequest, _: Request) -> Response:
    """Chat with the base."""
    engine = router.generator(call, body.model)
    running.require_room(router, body.n)
    samplings, tokenizer = running.samplings(engine, body), engine.base.tokenizer
    toolbox = Toolbox.of(tokenizer, body)
    prompt = await _prompt(engine, body, toolbox)
    limit = body.max_completion_tokens or body.max_tokens or max(engine.context - len(prompt), 1)
    if len(prompt) + limit > engine.context:
        raise running.too_long(engine.context)
    grammar = await _grammar(engine, body, toolbox)
    stop = body.stop if tokenizer.chat_template else [*body.stop, *TRANSCRIPT_STOPS]
    writers = []
    for index, sampling in enumerate(samplings):
        generation = SampledGeneration(
            Detokenizer(tokenizer, stop, shown=toolbox.special_tokens if toolbox else ()),
            prompt,
            limit,
            sampling,
            grammar=grammar and grammar.copy(),
            top_logprobs=body.top_logprobs if body.logprobs else None,
        )
        writers.append(_MessageWriter(index, generation, toolbox, body.stream))
    kind: ResponseKind = "chat.completion.chunk" if body.stream else "chat.completion"
    response = await running.respond(router, call, engine, body, kind, writers)
    if body.callable_functions() and not toolbox:
        response.headers["X-Tools-Ignored"] = "This base calls a tool only if tool_choice forces it"
    return response


async def _prompt(engine: Engine, body: ChatRequest, toolbox: Toolbox | None) -> list[int]:
    tokenizer, functions = engine.base.tokenizer, toolbox.functions if toolbox else ()
    texts = conversation.texts_of(body.messages) + [one.model_dump_json() for one in functions]
    if sum(map(len, texts)) > engine.context * tokenizer.longest_token:
        raise running.too_long(engine.context)
    encode = partial(conversation.encode, tokenizer, body.messages, functions, engine.context)
    try:
        return await tokenize(texts, encode) or [tokenizer.start]
    except InputError as error:
        raise ApiError(400, str(error), "messages") from None


async def _grammar(engine: Engine, body: ChatRequest, toolbox: Toolbox | None) -> Grammar | None:
    """A reply is an answer or it makes calls, and either can have a grammar."""
    answer = await running.answer_grammar(engine, body)
    if not toolbox:
        return answer
    if not (toolbox.forced or answer or any(one.strict for one in toolbox.functions)):
        return None
    write = partial(toolbox.grammar, or_text=not (toolbox.forced or answer))
    calls = await running.compile_grammar(engine, write, "tools")
    return calls | answer if answer and not toolbox.forced else calls


@dataclass
class _MessageWriter(running.Writer):
    """Tool calls are sent whole, once the reply has ended."""

    toolbox: Toolbox | None
    streams: bool
    _characters: int = 0  # of the content that have been sent
    _tokens: int = 0

    def opening(self) -> list[Choice]:
        delta = {"role": "assistant", "content": ""}
        return [DeltaChoice(index=self.index, delta=delta, finish_reason=None)]

    def news(self) -> Choice | None:
        reason: FinishReason = self.generation.finish_reason
        content = self.generation.stable_text
        calls: list[AssistantToolCall] = []
        if self.toolbox and reason:
            content, calls = self.toolbox.split(content)
            reason = "tool_calls" if calls and reason == "stop" else reason
        elif self.toolbox:
            content = self.toolbox.certain_content(content)
        content = content[self._characters :]
        if not (content or reason):
            return None
        self._characters += len(content)
        shared: dict[str, Any] = {"index": self.index, "finish_reason": reason}
        shared["logprobs"] = None if self.generation.top_logprobs is None else self._logprobs()
        if not self.streams:
            text = content or (None if calls else "")
            return MessageChoice(
                message=AssistantMessage(content=text, tool_calls=calls or None), **shared
            )
        delta: dict[str, Any] = {"content": content}
        if calls:
            delta["tool_calls"] = [
                {"index": at, **one.model_dump()} for at, one in enumerate(calls)
            ]
        return DeltaChoice(delta=delta, **shared)

    def _logprobs(self) -> ChatLogprobs:
        """List those of the new tokens, but for the one that ends the reply."""
        tokenizer, new = self.generation.tokenizer, self.generation.logprobs[self._tokens :]
        self._tokens += len(new)

        def entry(token: int, logprob: float) -> dict[str, Any]:
            piece = tokenizer.bytes_of(token)
            return {"token": spelled(piece), "logprob": logprob, "bytes": list(piece)}

        content = [
            TokenLogprob(
                **entry(token, logprob), top_logprobs=[TopLogprob(**entry(*one)) for one in top]
            )
            for token, logprob, top in new
            if token not in tokenizer.ends
        ]
        return ChatLogprobs(content=content)
