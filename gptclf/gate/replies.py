"""Gets a model's greedy replies to the suite, and how far its odds drift from the base's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gptclf.errors import CaseError, InputError
from gptclf.gate.suite import Case
from gptclf.inference.generation import Generation, prompt_tokens
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import Base

# Other hardware and batch shapes move fp32 logits by far less: see docs/performance.md.
NEAR_TIE = 2e-3

TOKENS_PER_STEP = 1024
MOST_RUNNING = 32  # bounds the memory in KV caches

Step = Callable[[Sequence[Generation]], None]


class Reply(Generation):
    """Greedy, except that a near-tie is settled in favour of the `expected` token.

    Those tokens are checked in one pass, and decoding starts only where the model departs from
    them. With `decode_all`, the reply goes through the KV cache from its first token.
    """

    def __init__(
        self,
        model: Base,
        case: Case,
        hinted: bool = False,
        expected: Tokens = (),
        *,
        decode_all: bool = False,
    ) -> None:
        self.case = case
        self.expected = list(expected)
        self.near_ties = 0
        self.error: str | None = None  # why there is no reply to judge
        self.on_logits: Callable[[Tensor], None] | None = None  # gets those along `expected`
        try:
            prompt = prompt_tokens(model.tokenizer, case, case.hints if hinted else ())
        except InputError as error:
            prompt, self.error = [], str(error)
        draft = () if decode_all else expected[:-1]
        super().__init__(model.tokenizer, prompt or [0], case.max_tokens, case.stop, draft)
        if not prompt:
            self.error = self.error or "the chat template gives no tokens"
        elif len(prompt) + case.max_tokens > model.model.config.context:
            self.error = f"does not fit the model's {model.model.config.context} tokens"

    @property
    def done(self) -> bool:
        return super().done or self.error is not None

    @property
    def on_course(self) -> bool:
        at = len(self.tokens)
        return at < len(self.expected) and self.tokens == self.expected[:at]

    def faults(self) -> list[str]:
        if self.error:
            raise CaseError(self.error)
        return self.case.faults(self.text)

    def accept(self, logits: Tensor) -> None:
        if not logits.sum().isfinite():
            self.error, self.cache = "the model's logits are not finite", None
            return
        if self.on_logits and self.on_course:
            self.on_logits(logits)
        super().accept(logits)

    def choose(self, logits: Tensor) -> int:
        best = super().choose(logits)
        if self.on_course:
            token = self.expected[len(self.tokens)]
            if token != best and logits[best] - logits[token] <= NEAR_TIE:
                self.near_ties += 1
                return token
        return best


def finish(
    replies: Sequence[Reply],
    step: Step,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Run the replies to their ends, on the model behind `step`."""
    # The longest to decode start first, so that their steps ride along with the others' prompts.
    waiting = [reply for reply in replies if not reply.done]
    waiting.sort(key=lambda reply: reply.max_tokens + 256 * (not reply.draft))
    running: list[Reply] = []
    while waiting or running:
        room = TOKENS_PER_STEP
        while waiting and room > 0 and len(running) < MOST_RUNNING:
            running.append(waiting.pop())
            room -= len(running[-1].prompt) + len(running[-1].draft)
        step(running)
        running = [reply for reply in running if not reply.done]
        on_progress(len(replies) - len(waiting) - len(running), len(replies))


LIKELIEST = 256  # tokens kept for each position. All others count as one, which bounds memory


@dataclass(frozen=True)
class Odds:
    """What the base expects at each of N positions."""

    tokens: Tensor  # [N, LIKELIEST]
    probs: Tensor  # [N, LIKELIEST + 1]

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        tokens = logits.topk(min(LIKELIEST, logits.shape[1]), sorted=False).indices
        return cls(tokens, _coarse(logits, tokens))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([p.tokens for p in parts]), torch.cat([p.probs for p in parts]))

    def divergence(self, logits: Tensor) -> Tensor:
        """[positions that both have], in nats."""
        shared = min(len(logits), len(self.tokens))
        base, other = self.probs[:shared], _coarse(logits[:shared], self.tokens[:shared])
        return (base * (base / other).log()).sum(1).clamp(min=0)


def _coarse(logits: Tensor, tokens: Tensor) -> Tensor:
    probs = logits.softmax(1)
    kept = probs.gather(1, tokens)
    # Summed, because one minus the others would be mostly rounding error.
    rest = probs.scatter_(1, tokens, 0).sum(1, keepdim=True)
    return torch.cat([kept, rest], 1).double().clamp(min=1e-30)
