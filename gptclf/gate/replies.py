"""Gets a model's greedy replies to the suite."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from gptclf.errors import InputError
from gptclf.gate.suite import Case
from gptclf.model.checkpoint import Base
from gptclf.model.generation import Generation
from gptclf.model.packing import Tokens
from gptclf.model.tokenizer import Tokenizer

# Other hardware and batch shapes move GPT-2's fp32 logits by far less (see docs/performance.md).
NEAR_TIE = 2e-3

_TOKENS_PER_STEP = 1024
_MOST_RUNNING = 32  # bounds the memory in KV caches

Step = Callable[[Sequence[Generation]], None]


class Reply(Generation):
    """Greedy, except that a near-tie is settled in favour of the baseline's token."""

    def __init__(
        self, tokenizer: Tokenizer, case: Case, expected: Tokens, *, decode_all: bool
    ) -> None:
        if tokenizer.chat_template:
            prompt = tokenizer.encode_chat(case.as_messages())
        else:
            prompt = tokenizer.opening + tokenizer.encode(case.as_plain_text())
        draft = () if decode_all else expected[:-1]
        super().__init__(tokenizer, prompt, case.max_tokens, case.stop, draft)
        self.expected = list(expected)
        self.near_ties = 0

    def choose(self, logits: Tensor) -> int:
        best = super().choose(logits)
        at = len(self.tokens)
        if at < len(self.expected) and self.tokens == self.expected[:at]:
            token = self.expected[at]
            if token != best and logits[best] - logits[token] <= NEAR_TIE:
                self.near_ties += 1
                return token
        return best


def get_replies(
    base: Base,
    cases: Sequence[Case],
    step: Step,
    expected: Mapping[str, Tokens],
    decoded: Collection[str] = (),
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Reply]:
    """One reply for each case, from the model behind `step`.

    A case's `expected` tokens are checked in one pass, and decoding starts only where the model
    departs from them. The cases in `decoded` go through the KV cache from their first token.
    """
    replies = [
        Reply(base.tokenizer, case, expected.get(case.id, ()), decode_all=case.id in decoded)
        for case in cases
    ]
    for case, reply in zip(cases, replies, strict=True):
        if len(reply.prompt) + case.max_tokens > base.model.shape.context:
            raise InputError(
                f"the case {case.id!r} does not fit the base's {base.model.shape.context} tokens"
            )
    # Those to be decoded start first, so that their steps ride along with the others' prompts.
    waiting = sorted(replies, key=lambda reply: not reply.draft)
    running: list[Reply] = []
    while waiting or running:
        room = _TOKENS_PER_STEP
        while waiting and room > 0 and len(running) < _MOST_RUNNING:
            running.append(waiting.pop())
            room -= len(running[-1].prompt) + len(running[-1].draft)
        step(running)
        running = [reply for reply in running if not reply.finish_reason]
        on_progress(len(replies) - len(waiting) - len(running), len(replies))
    return replies
