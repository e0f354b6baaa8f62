"""A reply in the making, and how it chooses its tokens. runner.py gives it the logits."""

from collections.abc import Hashable, Sequence
from typing import Literal

from torch import Tensor

from gptclf.data.conversation import Conversation, Example
from gptclf.inference.detokenizer import Detokenizer, without_beginning_of
from gptclf.model.batch import Tokens
from gptclf.model.tokenizer import Tokenizer


def prompt_tokens(
    tokenizer: Tokenizer, conversation: Conversation, hints: Sequence[Example] = ()
) -> list[int]:
    """Return all that comes before the reply. `hints` go before the conversation's own examples."""
    if tokenizer.chat_template:
        return tokenizer.encode_chat(conversation.as_messages(hints))
    return tokenizer.opening + tokenizer.encode(conversation.as_plain_text(hints))


class Generation:
    """One greedy reply in the making.

    A `draft` is a guess at the reply. It is checked in the same pass as the prompt and kept as
    far as it is right, so it changes the cost and never the result.
    """

    # Generations with equal scopes reuse each other's cached prefixes. None shares with nobody.
    cache_scope: Hashable = ""
    reused = 0  # the prompt's tokens that were in the cache already
    scores_prompt = False  # whether `score_prompt` is to be called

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
        self.detokenizer = Detokenizer(tokenizer, stop)
        self.draft = draft[: max_tokens - 1]
        self.tokens: list[int] = []  # with the one that ended the reply
        self.finish_reason: Literal["stop", "length"] | None = None

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def text(self) -> str:
        """The reply up to its first stop string."""
        return self.detokenizer.text

    @property
    def stable_text(self) -> str:
        """As much of the text as no later token can change. Another thread may be adding them."""
        done, text = self.done, self.text
        return text if done else without_beginning_of(self.detokenizer.stop, text)

    def score_prompt(self, start: int, logits: Tensor) -> None:
        """See the logits that follow `prompt[start]` and the next tokens, but for its last.

        A long prompt comes in parts, in order, and a part can come again.
        """

    def choose(self, logits: Tensor) -> int:
        return int(logits.numpy().argmax())  # several times as quick as torch's

    def take(self, token: int) -> None:
        self.tokens.append(token)
        is_end, is_full = token in self.tokenizer.ends, len(self.tokens) == self.max_tokens
        self.detokenizer.add(token, last=is_end or is_full)
        if is_end or self.detokenizer.stopped:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"

    def accept(self, logits: Tensor) -> None:
        """Take a token from each row of logits, up to the first that departs from the draft."""
        for row, guess in zip(logits, [*self.draft, None], strict=True):
            self.take(self.choose(row))
            if self.finish_reason or self.tokens[-1] != guess:
                break
        self.draft = ()
