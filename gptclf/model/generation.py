"""Generation through a KV cache. Any set of generations can take their next step together."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from gptclf.model import attention
from gptclf.model.gpt import GPT, Attend
from gptclf.model.packing import Tokens
from gptclf.model.tokenizer import Tokenizer


class Generation:
    """One greedy reply in the making.

    A `draft` is a guess at the reply. It is checked in the same pass as the prompt and kept as
    far as it is right, so it changes the cost and never the result.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Tokens,
        max_tokens: int,
        stop: Sequence[str] = (),
        draft: Tokens = (),
    ) -> None:
        assert prompt
        assert max_tokens > 0
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.stop = stop
        self.draft = draft[: max_tokens - 1]
        self.tokens: list[int] = []  # with the one that ended the reply
        self.finish_reason: Literal["stop", "length"] | None = None
        self.cache: Tensor | None = None  # [layers, 2, G, capacity, D]
        self.cached = 0  # tokens

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def text(self) -> str:
        """The reply, up to its first stop string."""
        text = self.tokenizer.decode(self.tokens)
        return text[: min((text.index(s) for s in self.stop if s in text), default=None)]

    @property
    def certain(self) -> str:
        """As much of the text as no later token can change. Another thread may be adding them."""
        done, text = self.done, self.text
        if done:
            return text
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character's bytes can span tokens
        begun = (n for s in self.stop for n in range(1, len(s)) if text.endswith(s[:n]))
        return text[: len(text) - max(begun, default=0)]

    def choose(self, logits: Tensor) -> int:
        return int(logits.numpy().argmax())  # several times as quick as torch's

    def take(self, token: int) -> None:
        self.tokens.append(token)
        text = self.tokenizer.decode(self.tokens) if self.stop else ""
        if token in self.tokenizer.ends or any(s in text for s in self.stop):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_tokens:
            self.finish_reason = "length"

    def accept(self, logits: Tensor) -> None:
        """Take a token from each row of logits, up to the first that departs from the draft."""
        for row, guess in zip(logits, [*self.draft, None], strict=True):
            self.take(self.choose(row))
            if self.finish_reason or self.tokens[-1] != guess:
                break
        self.draft = ()
        self.cached = len(self.prompt) + len(self.tokens) - 1
        if self.finish_reason:
            self.cache = None


class SampledGeneration(Generation):
    """Draws each token from the likeliest ones that together hold `top_p` of the probability."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Tokens,
        max_tokens: int,
        stop: Sequence[str],
        temperature: float,
        top_p: float,
        seed: int,
    ) -> None:
        super().__init__(tokenizer, prompt, max_tokens, stop)
        self.temperature = temperature
        self.top_p = top_p
        self.random = torch.Generator().manual_seed(seed)

    def choose(self, logits: Tensor) -> int:
        # Shifted and in fp64, so that no temperature is small enough to overflow.
        probs = ((logits - logits.max()).double() / self.temperature).softmax(0)
        if self.top_p < 1:
            ranked, order = probs.sort(descending=True)
            probs[order[1:][ranked.cumsum(0)[:-1] >= self.top_p]] = 0
        return int(torch.multinomial(probs, 1, generator=self.random))


@torch.inference_mode()
def step(
    model: GPT,
    running: Sequence[Generation],
    most: int | None = None,
    pause: Callable[[], None] = lambda: None,
) -> None:
    """Advance each generation: a new one by its prompt and draft, the others by one token.

    The step reads at `most` so many tokens of prompts, and leaves the rest for later ones. It calls
    `pause` before each layer.
    """
    shape, room = model.shape, sys.maxsize if most is None else most
    feeds, offsets, caches, choosing = [], [], [], []
    rows: list[int] = []
    end = 0
    for one in running:
        feed = one.tokens[-1:] or list(one.prompt[one.cached : one.cached + room])
        if not feed:
            continue
        room -= 0 if one.tokens else len(feed)
        if one.cached + len(feed) >= len(one.prompt):
            feed += one.draft
            choosing.append(one)
            rows += range(end + len(feed) - len(one.draft) - 1, end + len(feed))
        if one.cache is None:
            capacity = len(one.prompt) + one.max_tokens
            size = (shape.layers, 2, shape.kv_heads, capacity, shape.head_size)
            one.cache = torch.empty(size, dtype=model.precision, device=model.device)
        caches.append(one.cache)
        feeds.append(feed)
        offsets.append(one.cached)
        one.cached += len(feed)
        end += len(feed)
    lengths = [len(feed) for feed in feeds]

    def attend_in(layer: int) -> Attend:
        pause()
        return partial(attention.cached, [cache[layer] for cache in caches], offsets, lengths)

    tensor = partial(torch.tensor, dtype=torch.long, device=model.device)
    tokens = tensor([token for feed in feeds for token in feed])
    positions = tensor(
        [at + n for at, size in zip(offsets, lengths, strict=True) for n in range(size)]
    )
    logits = model(tokens, positions, attend_in, tensor(rows)).cpu()
    for one, own in zip(choosing, logits.split([len(g.draft) + 1 for g in choosing]), strict=True):
        one.accept(own)
