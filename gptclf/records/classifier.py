"""All that is needed, besides its weights, to rebuild a classifier on its base."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from pydantic import ConfigDict, Field

from gptclf.choices import MODULES, MethodName, Module
from gptclf.records import Schema
from gptclf.records.data import FIELD_SEPARATOR, nfc
from gptclf.records.reference import Reference

# Ever more of a text's end is tokenized, until that gives enough tokens and some to spare.
_CHARACTERS_PER_TOKEN, _SPARE_TOKENS = (1, 5, 16), 4


@dataclass(frozen=True)
class Method:
    """What the other stages must know of a method. Its arithmetic is in `gptclf.classifiers`."""

    lr: float  # the peak learning rate of what it trains
    head_lr: float  # and of `out_head`. `--lr` scales both
    tunes_body: bool = False  # whether a text's tokens meet trained weights, so that it can forget
    has_adapters: bool = False
    epochs: int = 3  # for a frozen body, the most that it gets
    # With one token for each row, a step mostly reads weights, so a larger batch is nearly free.
    large_batches: bool = False


METHODS: dict[MethodName, Method] = {
    "readout": Method(lr=1e-3, head_lr=1e-3, has_adapters=True, epochs=10, large_batches=True),
    "few-shot": Method(lr=0, head_lr=0, epochs=0),
    "linear": Method(lr=1e-2, head_lr=1e-2, epochs=10),
    "last-block": Method(lr=1e-3, head_lr=1e-3, tunes_body=True),
    "lora": Method(lr=1e-3, head_lr=1e-3, tunes_body=True, has_adapters=True),
    "full": Method(lr=1e-4, head_lr=1e-3, tunes_body=True),
}


class EncodesText(Protocol):
    def encode_start(
        self, text: str, limit: int, normalize: Callable[[str], str], after: Literal["text"], /
    ) -> tuple[list[int], bool]: ...


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    truncated: bool


class Tokenization(Schema):
    """The one path from a user's text to a classifier's tokens, in training and serving alike.

    It is stored with each classifier, so that later defaults cannot change how it reads.
    """

    start_token: int  # takes the outsized first position, so that no word has to
    prefix: str = " "  # the first word then has the same tokens as it would in mid-sentence
    unicode_form: Literal["NFC"] = "NFC"
    keep: Literal["start", "ends"] = "start"  # of a text that is too long
    max_tokens: int = Field(gt=0)  # of the text, without the start token
    # Whether an empty field keeps its line. Versions up to 0.3.0 were trained without it.
    keep_empty_fields: bool = False
    question: tuple[int, ...] = ()  # tokens that follow the text

    def encode(self, tokenizer: EncodesText, text: str) -> Tokenized:
        """Each field starts a line. If they do not all fit, the longest are cut first."""
        fields = text.split(FIELD_SEPARATOR)
        if self.keep_empty_fields:
            fields = [field.strip() for field in fields]
            joined = "\n".join(fields)
        else:
            fields = [field for field in fields if field]
            joined = "\n".join(fields).strip()
        fit = partial(_encode_ends if self.keep == "ends" else _encode_start, tokenizer)
        tokens, cut = fit(self.prefix + joined, self.max_tokens)
        if cut and len(fields) > 1:
            first, *later = map(str.strip, fields)
            lines = [self.prefix + first, *(f"\n{field}" for field in later)]
            tokens = _cut_longest(fit, lines, self.max_tokens)
        return Tokenized([self.start_token, *tokens, *self.question], cut)


class EarlyExit(Schema):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    depth: int = Field(ge=0)  # the number of blocks before it
    margin: float = Field(alias="lead")  # the log odds at which it gives half of a text's answer
    leaving: float  # the share of the validation rows that ended there


class NoveltyScale(Schema):
    """How a text's distance and the classifier's doubt become a novelty."""

    depth: int = Field(ge=0)  # of the mean token whose distance is taken
    rank: int = Field(gt=0)
    # A mean of fewer tokens varies more. These are logs, for a short text and for a long one.
    lengths: tuple[float, float]
    usual_distances: tuple[float, float]
    distance_weight: float
    doubt_weight: float = 0
    doubt_offset: float = -20
    scores: tuple[float, ...] = ()  # ascending
    shares: tuple[float, ...] = ()  # of the validation rows, below each score


class ClassifierSpec(Schema):
    method: MethodName
    labels: list[str] = Field(min_length=2)  # in class order
    multi_label: bool = False
    # The probability at which each label is chosen. For a single label, only if it may abstain.
    thresholds: list[float] | None = None
    encoding: Tokenization
    depth: int = Field(gt=0)  # the number of blocks before `out_head`
    rank: int = 0  # of the adapters
    modules: tuple[Module, ...] = MODULES  # the projections that have an adapter
    adapters_from: int = 0  # the first block that has adapters
    readout_from: int = 0  # the token whose embedding the readout token starts as
    tuned_tokens: int = 0  # the embeddings that `full` tuned, which are those of the training texts
    # The depths of the features that `pool_head` reads. With none, there is no such head.
    mean_at: tuple[int, ...] = ()
    last_at: tuple[int, ...] = ()
    ngram_buckets: int = 0  # of `ngram_head`, if there is one
    exits: tuple[EarlyExit, ...] = ()  # by depth
    novelty: NoveltyScale | None = None
    reference: Reference | None = None  # it needs novelty, and rows that were held out


class Probe(Schema):
    """A made-up text, and what the classifier made of it when it was trained."""

    text: str
    logits: list[float]  # after every block
    exits: list[list[float]] = Field(default_factory=list)  # each early exit's outputs


def _encode_start(tokenizer: EncodesText, text: str, limit: int) -> tuple[list[int], bool]:
    """Encode as if inside a longer text, where SentencePiece adds no space of its own."""
    return tokenizer.encode_start(text, limit, _normalize, "text")


def _encode_ends(tokenizer: EncodesText, text: str, limit: int) -> tuple[list[int], bool]:
    """Leave out the middle. A review's verdict or a message's request often comes last."""
    tokens, cut = _encode_start(tokenizer, text, limit)
    if cut and (wanted := limit // 2):
        for characters in _CHARACTERS_PER_TOKEN:
            end = text[-(wanted + _SPARE_TOKENS) * characters :]
            last = _encode_start(tokenizer, end, 4 * len(end) + 1)[0]
            if len(last) >= wanted + _SPARE_TOKENS:
                break
        last = last[-wanted:]
        tokens = tokens[: limit - len(last)] + last
    return tokens, cut


def _normalize(text: str) -> str:
    return nfc(text.replace("\r\n", "\n").replace("\r", "\n"))


def _cut_longest(
    fit: Callable[[str, int], tuple[list[int], bool]], lines: list[str], room: int
) -> list[int]:
    """Give the lines equal shares of the room. What a short one leaves goes to the others."""
    kept: list[list[int]] = [[] for _ in lines]
    long = list(range(len(lines)))
    while long:
        share, remainder = divmod(room, len(long))
        short = set()
        for turn, at in enumerate(long):
            limit = share + 1 if turn < remainder else share
            kept[at], cut = fit(lines[at], limit)
            if not cut:
                short.add(at)
        if not short:
            break
        room -= sum(len(kept[at]) for at in short)
        long = [at for at in long if at not in short]
    return [token for tokens in kept for token in tokens]
