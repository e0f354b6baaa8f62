"""Reads a request's texts as each version does, and settles which version answers each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from gptclf.access import ApiError
from gptclf.errors import InputError
from gptclf.inference.scheduler import Ask
from gptclf.records.classifier import Tokenization, Tokenized
from gptclf.records.data import join_fields, order_fields
from gptclf.records.version import Candidate
from gptclf.serving.answer import NO_TOKENS
from gptclf.serving.catalog import Served

# A string, or its fields in order or by name. Null is an empty field.
TextOrFields = str | Sequence[str | None] | Mapping[str, str | None]


@dataclass(frozen=True)
class Target:
    """What a request's `model` stands for."""

    name: str  # NAME or NAME@VERSION
    served: Served
    candidate: Candidate | None = None  # only beside a live version that is asked by name alone
    trial: Served | None = None  # that candidate, loaded

    def without_trial(self) -> Target:
        return Target(self.name, self.served)


@dataclass(frozen=True)
class Options:
    """How a request's texts are read."""

    is_batch: bool  # a blank text is an error only outside a batch
    truncate: bool = True
    max_tokens: int | None = None  # lowers a classifier's own limit
    cut_end: bool = False  # even for a classifier that would keep both ends of a long text
    any_pair: bool = False  # whether even a classifier of one column takes two fields


class Text(NamedTuple):
    """A text, as the version that is to score it reads it."""

    served: Served
    text: str
    tokenized: Tokenized

    def ask(self, route: str) -> Ask:
        served = self.served
        return Ask(served.engine, served.classifier, self.tokenized.tokens, (route, served.name))


class Work(NamedTuple):
    """A request's texts for one target."""

    answering: list[Text]
    shadowing: list[Text]  # none, unless there is a shadow


def join_texts(
    targets: Sequence[Target], texts: Sequence[TextOrFields], options: Options
) -> dict[tuple[str, ...], list[str]]:
    """Return the texts as strings, for each set of columns that a version reads."""
    versions = [one for target in targets for one in (target.served, target.trial) if one]
    joined = {
        columns: [_join(at, text, columns, options.any_pair) for at, text in enumerate(texts)]
        for columns in dict.fromkeys(served.columns for served in versions)
    }
    if not options.is_batch and not all(chain.from_iterable(joined.values())):
        raise ApiError(400, "The text is empty")
    return joined


def divide(
    targets: Sequence[Target], texts: Mapping[tuple[str, ...], list[str]], options: Options
) -> list[Work]:
    """Tokenize the texts, once for all versions that do it alike, and give canaries their share."""
    encoded: dict[object, list[Tokenized]] = {}

    def read_by(served: Served) -> list[Text]:
        tokenization, own = _tokenization(served, options), texts[served.columns]
        if (key := (served.engine, tokenization, served.columns)) not in encoded:
            tokenizer = served.engine.base.tokenizer
            encoded[key] = [tokenization.encode(tokenizer, t) if t else NO_TOKENS for t in own]
        return [Text(served, *pair) for pair in zip(own, encoded[key], strict=True)]

    works = []
    for target in targets:
        live, tried = read_by(target.served), read_by(target.trial) if target.trial else []
        if (candidate := target.candidate) and candidate.role == "canary":
            pairs = zip(live, tried, strict=True)
            live = [new if new.text and candidate.takes(old.text) else old for old, new in pairs]
            tried = []
        works.append(Work(live, tried))
    cut = (text for work in works for text in work.answering if text.tokenized.truncated)
    if not options.truncate and (text := next(cut, None)):
        limit = _tokenization(text.served, options).max_tokens
        raise ApiError(422, f"A text has over {limit} tokens, and truncation is turned off")
    return works


def _join(at: int, text: TextOrFields, columns: Sequence[str], any_pair: bool) -> str:
    fields: Sequence[str | None]
    if isinstance(text, str):
        fields = [text]
    elif not columns:
        raise ApiError(400, f"The text {at} must be a string: the classifier's plan is damaged")
    elif any_pair and isinstance(text, list) and (len(text), len(columns)) == (2, 1):
        fields = text
    else:
        try:
            fields = order_fields(text, columns)
        except InputError as error:
            raise ApiError(400, f"In the text {at}, {error}") from None
    return join_fields([field or "" for field in fields])


def _tokenization(served: Served, options: Options) -> Tokenization:
    """A cut that a request asks for takes off the end, as every protocol's own server does."""
    own = served.classifier.spec.encoding
    limit = min(options.max_tokens or own.max_tokens, own.max_tokens)
    if limit < own.max_tokens or options.cut_end:
        return own.model_copy(update={"max_tokens": limit, "keep": "start"})
    return own
