"""Gets a model's greedy replies to the suite."""

from collections.abc import Callable, Sequence

from torch import Tensor

from gptclf.errors import CaseError, InputError
from gptclf.gate.suite import Case
from gptclf.inference.generation import Generation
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
            prompt = case.tokens(model.tokenizer, case.hints if hinted else ())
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
