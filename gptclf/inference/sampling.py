"""A reply as a client can ask for it: sampled, penalized, held to a grammar, with logprobs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptclf.inference.detokenizer import Detokenizer
from gptclf.inference.generation import Generation
from gptclf.inference.grammar import Grammar
from gptclf.model.batch import Tokens

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_FIRST_CANDIDATES = 256  # nearly always, this many tokens hold `top_p` of the probability


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. The steps apply in this order, and the defaults are greedy."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1  # scales the logits of the tokens in the prompt or the reply
    frequency_penalty: float = 0  # is subtracted each time that a token is in the reply
    presence_penalty: float = 0  # is subtracted once if it is
    temperature: float = 0
    top_k: int = 0  # or all of them, with 0
    top_p: float = 1
    min_p: float = 0  # as a share of the likeliest token's probability
    seed: int = 0

    def probs(self, logits: Tensor) -> Tensor:
        """Apply the temperature, and give 0 to the tokens that are left out. The sum may be < 1."""
        # Shifted and in fp64, so that no temperature is small enough to overflow.
        probs = ((logits - logits.max()).double() / self.temperature).softmax(0)
        if 0 < self.top_k < len(probs) or self.top_p < 1:
            kept = self._likeliest(probs)
            probs = torch.zeros_like(probs).scatter_(0, kept, probs[kept])
        if self.min_p:
            probs[probs < self.min_p * probs.max()] = 0
        return probs

    def _likeliest(self, probs: Tensor) -> Tensor:
        """Return the tokens that `top_k` and `top_p` keep. It sorts no more than it has to."""
        needed = self.top_p
        if 0 < self.top_k < len(probs):
            ranked, order = probs.topk(self.top_k)
            needed *= float(ranked.sum())
        else:
            ranked, order = probs.topk(min(_FIRST_CANDIDATES, len(probs)))
            while ranked.sum() < needed and len(ranked) < len(probs):
                ranked, order = probs.topk(min(16 * len(ranked), len(probs)))
        return order[: 1 + int((ranked.cumsum(0)[:-1] < needed).sum())]


def penalize_repeats(logits: NDArray[np.float32], tokens: Collection[int], penalty: float) -> None:
    if penalty != 1:
        own = logits[seen := list(tokens)]
        logits[seen] = own.clip(max=0) * penalty + own.clip(min=0) / penalty


class Logprob(NamedTuple):
    """What the model gave a token, before any penalty, temperature or grammar."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, with their logprobs


class SampledGeneration(Generation):
    def __init__(
        self,
        detokenizer: Detokenizer,
        prompt: Tokens,
        max_tokens: int,
        sampling: Sampling,
        *,
        grammar: Grammar | None = None,
        top_logprobs: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        """With `top_logprobs` None, no logprobs are kept. With `max_tokens` 0, it only reads."""
        super().__init__(detokenizer.tokenizer, prompt, max(max_tokens, 1))
        self.detokenizer = detokenizer
        self.sampling = sampling
        self.grammar = grammar
        self.top_logprobs = top_logprobs
        self.scores_prompt = scores_prompt
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []  # from the prompt's second token on
        self._only_reads = max_tokens == 0
        self._random = torch.Generator().manual_seed(sampling.seed)
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()

    def score_prompt(self, start: int, logits: Tensor) -> None:
        following = self.prompt[start + 1 : start + 1 + len(logits)]
        self.prompt_logprobs[start:] = self._score(logits, following)

    def accept(self, logits: Tensor) -> None:
        if self._only_reads:
            self.finish_reason = "length"
        else:
            super().accept(logits)

    def choose(self, logits: Tensor) -> int:
        adjusted = self._adjusted(logits)
        if self.sampling.temperature:
            token = int(torch.multinomial(self.sampling.probs(adjusted), 1, generator=self._random))
        else:
            token = super().choose(adjusted)
        self._counts[token] += 1
        self._seen.add(token)
        if self.grammar:
            self.grammar.advance(token)
        if self.top_logprobs is not None:
            self.logprobs += self._score(logits[None], [token])
        return token

    def _adjusted(self, logits: Tensor) -> Tensor:
        sampling, values = self.sampling, logits.numpy().copy()
        if sampling.logit_bias:
            values[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        penalize_repeats(values, self._seen, sampling.repetition_penalty)
        if sampling.frequency_penalty or sampling.presence_penalty:
            values[list(self._counts)] -= [
                sampling.presence_penalty + sampling.frequency_penalty * count
                for count in self._counts.values()
            ]
        if self.grammar:
            allowed = self.grammar.allowed()[: len(values)]
            values[: len(allowed)][~allowed] = -math.inf
            values[len(allowed) :] = -math.inf  # a model can have more logits than it has tokens
        return torch.from_numpy(values)

    def _score(self, logits: Tensor, tokens: Sequence[int]) -> list[Logprob]:
        logprobs = logits.log_softmax(1).clamp_(min=_LOWEST_LOGPROB)
        own = logprobs[range(len(tokens)), list(tokens)].tolist()
        values, ids = (part.tolist() for part in logprobs.topk(self.top_logprobs or 0))
        return [
            Logprob(token, own[at], list(zip(ids[at], values[at], strict=True)))
            for at, token in enumerate(tokens)
        ]
