"""Runs a model for any set of generations, which take their next step together."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gptclf.backends import backend_for
from gptclf.errors import InputError, OverloadedError
from gptclf.inference.generation import Generation
from gptclf.inference.kv_pool import BLOCK_TOKENS, BlockTable, KVPool
from gptclf.inference.step import Chunk, StepInputs, forward, lay_out
from gptclf.model.gpt import GPT, Adapters

OnError = Callable[[Generation, Exception], None]

MAX_SCORED_TOKENS = 256  # of one prompt in a step, since each gets a row of logits


@dataclass
class _Sequence:
    """A generation that has a place in the pool."""

    generation: Generation
    table: BlockTable
    is_long: bool  # whether its keys were turned by LongRoPE's other frequencies


def _raise(generation: Generation, error: Exception) -> None:
    raise error


class ModelRunner:
    """Admits generations while the KV pool has room for their prompts. The others wait.

    If the pool fills up, the newest gives up its place, and later reads its tokens again. Only one
    thread may use a runner.
    """

    def __init__(
        self, model: GPT, budget: int | None = None, adapters: Sequence[Adapters] = ()
    ) -> None:
        """The pool's `budget` is half of the free memory, unless given. The gate has `adapters`."""
        self.model, self.adapters = model, adapters
        self.backend = backend_for(model.device)
        self.pool = KVPool(model.config, model.device, budget or self.backend.free_memory() // 2)
        self._sequences: dict[Generation, _Sequence] = {}  # the oldest first
        self._next_in_line: Generation | None = None
        self._graphed: Callable[[StepInputs], Tensor] | None = None
        self._graphed_size = 0  # of the pool whose tensors those graphs point at

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have."""
        return min(self.model.config.context, self.pool.max_tokens)

    @torch.inference_mode()
    def step(
        self,
        running: Sequence[Generation],
        max_prompt_tokens: int = sys.maxsize,
        before_layer: Callable[[], None] = lambda: None,
        on_error: OnError = _raise,
    ) -> bool:
        """Advance each generation: a new one by its prompt and its draft, the others by one token.

        Prompts are read in order up to `max_prompt_tokens`, and the rest is left for later steps.
        A generation that fails goes to `on_error`, and spares the others. Return whether any ran.
        """
        chunks = self._schedule(running, max_prompt_tokens, on_error)
        if chunks:
            self._run(chunks, before_layer, on_error)
        return bool(chunks)

    def release(self, generation: Generation) -> None:
        """Give up its place in the pool. One that ends or fails does so by itself."""
        if sequence := self._sequences.pop(generation, None):
            self.pool.release(sequence.table)
        if generation is self._next_in_line:
            self._next_in_line = None

    def _schedule(
        self, running: Sequence[Generation], room: int, on_error: OnError
    ) -> dict[Generation, Chunk]:
        failed: set[Generation] = set()

        def fail(generation: Generation, error: Exception) -> None:
            failed.add(generation)
            on_error(generation, error)

        for one in [one for one in self._sequences if one in running]:
            with self._alone(one, fail):
                self._make_room(one)
        # One that found the pool full goes first, or shorter prompts could pass it for ever.
        first = [one for one in running if one is self._next_in_line]
        chunks, is_open = {}, True
        for one in dict.fromkeys([*first, *running]):
            if room and is_open and one not in self._sequences and one not in failed:
                with self._alone(one, fail):
                    is_open = self._admit(one)
                    self._next_in_line = None if is_open else one
            if (sequence := self._sequences.get(one)) and (chunk := _chunk(sequence, room)):
                chunks[one] = chunk
                if not _is_decoding(sequence):
                    room -= min(len(chunk.tokens), _length(one) - sequence.table.length)
        return chunks

    def _admit(self, generation: Generation) -> bool:
        known, short = _known(generation), self.model.config.long_rope_after
        if len(known) > self.context:
            raise InputError(f"the prompt and its reply exceed {self.context} tokens")
        is_long = self._is_long(generation)
        limit = self.context if is_long or not short else min(short, self.context)
        generation.draft = generation.draft[: limit - len(known)]
        scope = generation.cache_scope
        sequence = _Sequence(
            generation, BlockTable(scope if scope is None else (scope, is_long)), is_long
        )
        others, self._sequences[generation] = len(self._sequences), sequence
        if generation.tokens or not generation.scores_prompt:
            self.pool.reuse(sequence.table, known[:-1])  # the last token must give its logits
        if self.pool.reserve(sequence.table, len(known) + len(generation.draft), others):
            if not generation.tokens:
                generation.reused = sequence.table.length
            return True
        self.release(generation)
        if not others:
            raise OverloadedError("the device has no memory left for this prompt's KV cache")
        return False

    def _make_room(self, generation: Generation) -> None:
        """Reserve its next token's slot. The newest sequences make way, and it may be one."""
        sequence = self._sequences.get(generation)
        if sequence and sequence.is_long != self._is_long(generation):
            self.release(generation)
        while sequence and generation in self._sequences:
            if self.pool.reserve(sequence.table, _length(generation)):
                return
            self.release(next(reversed(self._sequences)))

    def _is_long(self, generation: Generation) -> bool:
        return 0 < self.model.config.long_rope_after < _length(generation)

    def _run(
        self, chunks: Mapping[Generation, Chunk], pause: Callable[[], None], on_error: OnError
    ) -> None:
        try:
            found = self._logits(list(chunks.values()), pause)
        except Exception as error:
            for generation, chunk in chunks.items():
                if len(chunks) > 1:
                    self._run({generation: chunk}, pause, on_error)
                else:
                    self.release(generation)
                    on_error(generation, error)
            return
        for (generation, chunk), logits in zip(chunks.items(), found, strict=True):
            with self._alone(generation, on_error):
                self._advance(generation, chunk, logits)

    def _advance(self, generation: Generation, chunk: Chunk, logits: Tensor) -> None:
        table, known = chunk.table, _length(generation)
        if chunk.scored:
            generation.score_prompt(table.length, logits[: chunk.scored])
        if chunk.choosing:
            generation.accept(logits[chunk.scored :])
            # Of a draft, only the tokens that were accepted count.
            table.length = max(known, _length(generation) - 1)
        else:
            table.length += len(chunk.tokens)
        if table.length // BLOCK_TOKENS > len(table.names):
            self.pool.publish(table, _known(generation))
        if generation.done:
            self.release(generation)

    def _logits(self, chunks: Sequence[Chunk], pause: Callable[[], None]) -> list[Tensor]:
        run = partial(forward, self.model, self.adapters, self.pool.layers)
        if self._graphed_size != self.pool.size:
            self._graphed, self._graphed_size = self.backend.graphed(run), self.pool.size
        inputs, places = lay_out(chunks, self.model)
        with self.backend.full_precision():
            if self._graphed and all(len(chunk.tokens) == 1 for chunk in chunks):
                pause()
                logits = self._graphed(inputs).cpu()
            else:
                logits = run(inputs, pause).cpu()
        return [logits[place] for place in places]

    @contextmanager
    def _alone(self, generation: Generation, on_error: OnError) -> Iterator[None]:
        """Let a failure in this block end only this generation."""
        try:
            yield
        except Exception as error:
            self.release(generation)
            on_error(generation, error)


def _known(generation: Generation) -> list[int]:
    return [*generation.prompt, *generation.tokens]


def _length(generation: Generation) -> int:
    return len(generation.prompt) + len(generation.tokens)


def _is_decoding(sequence: _Sequence) -> bool:
    generation = sequence.generation
    return bool(generation.tokens) and sequence.table.length == _length(generation) - 1


def _chunk(sequence: _Sequence, room: int) -> Chunk | None:
    generation, start = sequence.generation, sequence.table.length
    chunk = partial(Chunk, sequence.table, sequence.is_long)
    if _is_decoding(sequence):
        return chunk(generation.tokens[-1:], 0, 1)
    scores = generation.scores_prompt and not generation.tokens
    tokens = _known(generation)[start : start + min(room, MAX_SCORED_TOKENS if scores else room)]
    if not tokens:
        return None
    if start + len(tokens) < _length(generation):
        return chunk(tokens, len(tokens) if scores else 0, 0)
    draft = generation.draft
    return chunk([*tokens, *draft], len(tokens) - 1 if scores else 0, len(draft) + 1)
