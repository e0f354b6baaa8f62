"""Sends classification to a head, and everything else to the untouched base."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress

import torch
from torch import Tensor

from gptclf.access import ApiError
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.limits import Limits
from gptclf.inference.scheduler import Ask, Scheduler
from gptclf.records.classifier import Tokenization, Tokenized
from gptclf.records.data import join_fields, order_fields
from gptclf.serving.catalog import Catalog, Served
from gptclf.serving.metrics import Traffic

MAX_TEXTS = 1024  # a text counts once for each classifier that is asked about it
_CHARACTERS_WORTH_A_THREAD = 10_000
_NO_MODEL = "dummy"  # what huggingface_hub sends when it is given a URL and no model
_BLANK = torch.empty(0)  # the logits of a blank text

# A string, or its fields in order or by name. Null is an empty field.
TextOrFields = str | Sequence[str | None] | Mapping[str, str | None]


@dataclass
class Call:
    """One request. Its work is cancelled when `cleanup` closes."""

    route: str
    caller: str = ""  # a hash of its API key
    models: list[str] = field(default_factory=list)  # only those that exist, so labels stay few
    cleanup: ExitStack = field(default_factory=ExitStack)


@dataclass(frozen=True)
class Classified:
    """What one classifier made of a request's texts. Each list has an item for each text.

    A blank text gets no answer: its logits, probabilities and labels are empty.
    """

    served: Served
    logits: list[Tensor]
    probs: list[list[float]]
    chosen: list[list[str]]
    truncated: list[bool]
    tokens: int

    @cached_property
    def abstained(self) -> list[bool]:
        exclusive = self.served.classifier.task.exclusive
        answers = zip(self.probs, self.chosen, strict=True)
        return [exclusive and bool(probs) and not labels for probs, labels in answers]


class Router:
    """A request is checked in full before it is queued, so it cannot fail its neighbours."""

    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self.catalog = catalog
        self.traffic = Traffic()
        self.scheduler = Scheduler(limits, self.traffic.count_batch)

    async def classify(
        self,
        call: Call,
        names: Sequence[str | None],
        texts: Sequence[TextOrFields],
        *,
        is_batch: bool,
        truncate: bool = True,
        max_tokens: int | None = None,
        any_pair: bool = False,
    ) -> list[Classified]:
        """Classify the texts with each of the named classifiers.

        A blank text is an error only outside a batch. `max_tokens` lowers a classifier's own
        limit. With `any_pair`, even a classifier of one column takes two fields.
        """
        asked = [self.classifier(name) for name in names]
        call.models += [served.name for served in asked]
        if (count := len(texts) * len(asked)) > MAX_TEXTS:
            raise ApiError(
                400, f"A request has at most {MAX_TEXTS} texts, over all its classifiers"
            )
        joined = {
            columns: [_join(at, text, columns, any_pair) for at, text in enumerate(texts)]
            for columns in dict.fromkeys(served.columns for served in asked)
        }
        if not is_batch and not all(chain.from_iterable(joined.values())):
            raise ApiError(400, "The text is empty")
        self.scheduler.require_capacity(texts=count)
        encoded = await tokenize(
            chain.from_iterable(joined.values()), lambda: _encode(asked, joined, max_tokens)
        )
        if not truncate and any(text.truncated for own in encoded for text in own):
            limit = _tokenization(asked[0], max_tokens).max_tokens
            raise ApiError(422, f"A text has over {limit} tokens, and truncation is turned off")
        # The classifiers of one text stand together, so that they share its pass.
        asks = {
            (n, at): Ask(served.engine, served.classifier, tokens, (call.route, served.name))
            for at in range(len(texts))
            for n, served in enumerate(asked)
            if (tokens := encoded[n][at].tokens)
        }
        rows = await asyncio.wrap_future(self.scheduler.classify(list(asks.values())))
        found = dict(zip(asks, rows, strict=True))
        return [
            self._judge(call, served, own, [found.get((n, at), _BLANK) for at in range(len(own))])
            for n, (served, own) in enumerate(zip(asked, encoded, strict=True))
        ]

    def _judge(
        self, call: Call, served: Served, texts: Sequence[Tokenized], logits: list[Tensor]
    ) -> Classified:
        task = served.classifier.task
        # Row by row, which is too little for torch to start threads: see `in_temporary_thread`.
        probs = [task.activate(row).tolist() for row in logits]
        chosen = [task.choose(row) if row else [] for row in probs]
        truncated = [text.truncated for text in texts]
        self.traffic.count_answers(
            (call.route, served.name),
            list(filter(None, probs)),
            list(compress(chosen, probs)),
            sum(truncated),
        )
        tokens = sum(len(text.tokens) for text in texts)
        return Classified(served, logits, probs, chosen, truncated, tokens)

    def generate(
        self,
        call: Call,
        engine: Engine,
        generations: Sequence[Generation],
        on_step: Callable[[], object] = lambda: None,
    ) -> list[Future[Generation]]:
        tag = call.route, call.models[0]
        futures = self.scheduler.generate(engine, generations, tag, on_step)
        for future in futures:
            call.cleanup.callback(future.cancel)
        call.cleanup.callback(
            lambda: self.traffic.count_generated(tag, sum(len(g.tokens) for g in generations))
        )
        return futures

    def generator(self, call: Call, name: str | None) -> Engine:
        generators = self.catalog.generators()
        if not name or (name == _NO_MODEL and name not in generators):
            name = self.catalog.default_base
        if name in generators:
            call.models.append(name)
            return generators[name]
        listed = f"Bases: {', '.join(generators)}"
        if name in self.catalog.classifiers:
            raise ApiError(400, f"{name!r} is a classifier, and cannot generate. {listed}", "model")
        raise ApiError(404, f"There is no such base. {listed}", "model")

    def classifier(self, name: str | None) -> Served:
        served = self.catalog.classifiers
        if name in served:
            return served[name]
        # One that is live but refused counts, or its requests would go to another classifier.
        live = sorted(served.keys() | self.catalog.refused.keys())
        if name is None and len(live) == 1:
            return self.classifier(live[0])
        listed = f"Live classifiers: {', '.join(live) or 'none'}"
        if name is None and live:
            raise ApiError(400, f"Name a classifier in `model`. {listed}", "model")
        if name in live:
            raise ApiError(404, f"The live version of {name} was refused at loading", "model")
        if name in self.catalog.generators():
            raise ApiError(400, f"{name!r} is a base, and cannot classify. {listed}", "model")
        raise ApiError(404, f"There is no such classifier. {listed}", "model")


async def tokenize[Result](texts: Iterable[str], encode: Callable[[], Result]) -> Result:
    """Call `encode`. Long texts go to a thread, so that other requests are not kept waiting."""
    if sum(map(len, texts)) < _CHARACTERS_WORTH_A_THREAD:
        return encode()
    return await asyncio.to_thread(encode)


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


def _tokenization(served: Served, max_tokens: int | None) -> Tokenization:
    own = served.classifier.spec.encoding
    if max_tokens and max_tokens < own.max_tokens:
        return own.model_copy(update={"max_tokens": max_tokens})
    return own


def _encode(
    asked: Sequence[Served], texts: Mapping[tuple[str, ...], list[str]], max_tokens: int | None
) -> list[list[Tokenized]]:
    """Tokenize the texts for each classifier, but only once for those that do it alike."""
    keys = [(one.engine, _tokenization(one, max_tokens), one.columns) for one in asked]
    encoded = {
        (engine, tokenization, columns): [
            tokenization.encode(engine.base.tokenizer, text) if text else Tokenized([], False)
            for text in texts[columns]
        ]
        for engine, tokenization, columns in dict.fromkeys(keys)
    }
    return [encoded[key] for key in keys]
