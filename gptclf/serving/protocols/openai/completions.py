"""POST /v1/completions: prompts as texts or token ids, and their logprobs."""

from dataclasses import dataclass
from itertools import product

from starlette.requests import Request
from starlette.responses import Response

from gptclf.access import ApiError
from gptclf.inference.detokenizer import Detokenizer
from gptclf.inference.engine import Engine
from gptclf.inference.sampling import Logprob, SampledGeneration
from gptclf.serving.protocols import require_known
from gptclf.serving.protocols.openai import running
from gptclf.serving.protocols.openai.requests import CompletionRequest
from gptclf.serving.protocols.openai.responses import TextChoice, TextLogprobs, spelled
from gptclf.serving.router import Call, Router, tokenize

MAX_ECHOED = 2**18  # prompt tokens in a response, each counted once more for every top logprob


async def complete(router: Router, call: Call, body: CompletionRequest, _: Request) -> Response:
    """Complete a prompt with the base."""
    engine, given = router.generator(call, body.model), body.prompts()
    if not (body.max_tokens or body.echo):
        raise ApiError(400, "max_tokens can be 0 only with echo", "max_tokens")
    running.require_room(router, len(given) * body.n)
    samplings = running.samplings(engine, body)
    prompts = await tokenize(
        (one for one in given if isinstance(one, str)),
        lambda: [_encode(engine, one, body.max_tokens) for one in given],
    )
    echoed = sum(map(len, prompts)) * body.n * (1 + (body.logprobs or 0))
    if body.echo and echoed > MAX_ECHOED:
        message = f"With echo, prompt tokens times n times (logprobs + 1) is at most {MAX_ECHOED:,}"
        raise ApiError(400, message, "echo")
    grammar = await running.answer_grammar(engine, body)
    writers = []
    for index, (at, sampling) in enumerate(product(range(len(prompts)), samplings)):
        generation = SampledGeneration(
            Detokenizer(engine.base.tokenizer, body.stop, continuing=bool(given[at])),
            prompts[at],
            body.max_tokens,
            sampling,
            grammar=grammar and grammar.copy(),
            top_logprobs=body.logprobs,
            scores_prompt=body.echo and body.logprobs is not None,
        )
        writers.append(_TextWriter(index, generation, given[at] if body.echo else None))
    return await running.respond(router, call, engine, body, "text_completion", writers)


def _encode(engine: Engine, prompt: str | list[int], max_tokens: int) -> list[int]:
    """Token ids are taken as they are, special ones included, and nothing is put before them."""
    tokenizer = engine.base.tokenizer
    if isinstance(prompt, str):
        tokens = tokenizer.opening + tokenizer.encode_start(prompt, engine.context + 1)[0]
    else:
        require_known(tokens := prompt, engine.base, "prompt")
    tokens = tokens or [tokenizer.start]
    if len(tokens) + max_tokens > engine.context:
        raise running.too_long(engine.context)
    return tokens


@dataclass
class _TextWriter(running.Writer):
    echo: str | list[int] | None  # the prompt as it was given, until it has been sent
    _echoed: int = 0  # characters
    _characters: int = 0  # of the reply that have been sent, as is the next
    _tokens: int = 0

    def news(self) -> TextChoice | None:
        generation = self.generation
        reason, text = generation.finish_reason, generation.stable_text[self._characters :]
        if not (text or reason):
            return None
        self._characters += len(text)
        logprobs = TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        if self.echo is not None:
            text, self.echo = self._echo(self.echo, logprobs) + text, None
        offsets = generation.detokenizer.offsets[self._tokens :]
        for logprob, offset in zip(generation.logprobs[self._tokens :], offsets, strict=False):
            self._add(logprobs, logprob.token, logprob, self._echoed + offset)
            self._tokens += 1
        return TextChoice(
            index=self.index,
            finish_reason=reason,
            logprobs=None if generation.top_logprobs is None else logprobs,
            text=text,
        )

    def _echo(self, given: str | list[int], logprobs: TextLogprobs) -> str:
        """Return the prompt's text, and add its logprobs if they were asked for."""
        tokenizer, prompt = self.generation.tokenizer, self.generation.prompt
        text = given if isinstance(given, str) else tokenizer.decode(given, special=True)
        self._echoed = len(text)
        if self.generation.scores_prompt:
            read = Detokenizer(tokenizer, shown=() if isinstance(given, str) else set(given))
            for token, logprob in zip(
                prompt, [None, *self.generation.prompt_logprobs], strict=True
            ):
                read.add(token)
                self._add(logprobs, token, logprob, read.offsets[-1])
        return text

    def _add(self, to: TextLogprobs, token: int, logprob: Logprob | None, offset: int) -> None:
        """The top logprobs always include the token itself."""
        bytes_of = self.generation.tokenizer.bytes_of
        top: dict[str, float] = {}
        for other, value in [*logprob.top, (token, logprob.logprob)] if logprob else ():
            top.setdefault(spelled(bytes_of(other)), value)  # two tokens can be spelled alike
        to.tokens.append(spelled(bytes_of(token)))
        to.token_logprobs.append(logprob.logprob if logprob else None)
        to.top_logprobs.append(top or None)
        to.text_offset.append(offset)
