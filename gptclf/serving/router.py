"""Sends classification to a head, and everything else to the untouched base."""

import asyncio
import logging
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from gptclf.access import ApiError
from gptclf.errors import InputError, OverloadedError
from gptclf.inference.engine import Engine
from gptclf.inference.explain import Ablation, Explanation
from gptclf.inference.generation import Generation
from gptclf.inference.limits import Limits
from gptclf.inference.scheduler import Scheduler
from gptclf.serving.answer import Answer
from gptclf.serving.catalog import Catalog, Served, in_temporary_thread
from gptclf.serving.drift import DriftCounts
from gptclf.serving.metrics import Traffic
from gptclf.serving.named import MAX_NAMED, NamedVersions
from gptclf.serving.reading import Options, Target, Text, TextOrFields, Work, divide, join_texts
from gptclf.serving.review import ReviewLog
from gptclf.serving.shadow import Shadows, shares_pass

MAX_TEXTS = 1024  # a text counts once for each classifier that is asked about it
_CHARACTERS_WORTH_A_THREAD = 10_000
_NO_MODEL = "dummy"  # what huggingface_hub sends when it is given a URL and no model

logger = logging.getLogger("ray.serve")


@dataclass
class Call:
    """One request. Its work is cancelled when `cleanup` closes."""

    route: str
    caller: str = ""  # a hash of its API key
    models: list[str] = field(default_factory=list)  # only those that exist, so labels stay few
    cleanup: ExitStack = field(default_factory=ExitStack)


@dataclass(frozen=True)
class Classified:
    """What one classifier made of a request's texts."""

    name: str  # NAME or NAME@VERSION
    served: Served  # the live version, unless one other version answered every text
    answers: list[Answer]


class Router:
    """A request is checked in full before it is queued, so it cannot fail its neighbours."""

    def __init__(self, catalog: Catalog, limits: Limits, review: ReviewLog | None = None) -> None:
        self.catalog = catalog
        self.review = review
        self.named = NamedVersions(catalog)
        self.traffic = Traffic()
        self.drift = DriftCounts()
        self.scheduler = Scheduler(limits, self.traffic.count_batch)
        self.shadows = Shadows(self.scheduler, self.traffic, self.drift)

    async def classify(
        self,
        call: Call,
        names: Sequence[str | None],
        texts: Sequence[TextOrFields],
        options: Options,
    ) -> list[Classified]:
        """Classify the texts with each of the named classifiers.

        A candidate never fails a request: if one fails, the live versions answer by themselves.
        """
        targets = await self.targets(names)
        call.models += [target.served.name for target in targets]
        if len(texts) * len(targets) > MAX_TEXTS:
            raise ApiError(
                400, f"A request has at most {MAX_TEXTS} texts, over all its classifiers"
            )
        trials = [target.trial for target in targets if target.trial]
        if trials:
            try:
                return await self._classify(call, targets, texts, options)
            except OverloadedError:
                raise
            except Exception as error:
                if not isinstance(error, ApiError):
                    log_failure(error, "a trial")
            targets = [target.without_trial() for target in targets]
        results = await self._classify(call, targets, texts, options)
        for trial in trials:
            self.traffic.count_trial(trial, "failed", len(texts))
        return results

    async def _classify(
        self, call: Call, targets: Sequence[Target], texts: Sequence[TextOrFields], options: Options
    ) -> list[Classified]:
        works = await self._read(targets, texts, options)
        sharing = {
            n: work.shadowing
            for n, (target, work) in enumerate(zip(targets, works, strict=True))
            if target.trial and work.shadowing and shares_pass(target.served, target.trial)
        }
        rows = await self._run(call.route, [work.answering for work in works], [*sharing.values()])
        shadowed = dict(zip(sharing, rows[len(works) :], strict=True))
        results = []
        for n, (target, work) in enumerate(zip(targets, works, strict=True)):
            answers = rows[n]
            self._record(call, target, work, answers)
            if n in shadowed:
                self.shadows.compare(answers, shadowed[n])
            elif target.trial and work.shadowing:
                asks = [text.ask(call.route) for text in work.shadowing]
                self.shadows.score_later(target.trial, answers, asks)
            answered = {one.served.version: one.served for one in answers if one.probs}
            served = answered.popitem()[1] if len(answered) == 1 else target.served
            results.append(Classified(target.name, served, answers))
        return results

    async def explain(
        self, call: Call, name: str | None, text: TextOrFields, label: str | None
    ) -> tuple[Target, Served, Explanation]:
        """Weigh a text's words, with the version that would classify that text."""
        (target,) = await self.targets([name])
        call.models.append(target.served.name)
        options = Options(is_batch=False)
        try:
            (work,) = await self._read([target], [text], options)
        except ApiError:  # as in `classify`, a text that the candidate cannot read is not for it
            (work,) = await self._read([target.without_trial()], [text], options)
        (read,) = work.answering
        served, ask = read.served, read.ask(call.route)
        tokenizer, spec = served.engine.base.tokenizer, served.classifier.spec
        try:
            ablation = await asyncio.to_thread(Ablation, tokenizer, spec, read.tokenized, label)
        except InputError as error:
            raise ApiError(400, f"Nothing can be explained: {error}") from None
        asks = [ask._replace(tokens=tokens) for tokens in ablation.texts]
        outputs = await asyncio.wrap_future(self.scheduler.classify(asks))
        weigh = partial(ablation.explain, outputs)
        return target, served, await asyncio.to_thread(in_temporary_thread, weigh)

    async def _read(
        self, targets: Sequence[Target], texts: Sequence[TextOrFields], options: Options
    ) -> list[Work]:
        joined = join_texts(targets, texts, options)
        self.scheduler.require_capacity(texts=len(texts) * len(targets))
        every = chain.from_iterable(joined.values())
        return await tokenize(every, lambda: divide(targets, joined, options))

    async def _run(
        self, route: str, answering: Sequence[list[Text]], shadowing: Sequence[list[Text]]
    ) -> list[list[Answer]]:
        """Score each of the lists of texts, which are all of one length."""
        rows = [*answering, *shadowing]
        # The classifiers of one text stand together, so that they share its pass.
        asks = {
            (n, at): text.ask(route)
            for at, same in enumerate(zip(*rows, strict=True))
            for n, text in enumerate(same)
            if text.text
        }
        uncounted = sum(n >= len(answering) for n, _ in asks)
        outputs = await asyncio.wrap_future(self.scheduler.classify([*asks.values()], uncounted))
        found = dict(zip(asks, outputs, strict=True))
        return [
            [Answer.of(one.served, found.get((n, at)), one.tokenized) for at, one in enumerate(row)]
            for n, row in enumerate(rows)
        ]

    def _record(self, call: Call, target: Target, work: Work, answers: Sequence[Answer]) -> None:
        given = [answer for answer in answers if answer.probs]
        self.traffic.count_answers((call.route, target.served.name), given)
        self.drift.count(given)
        if target.trial and (taken := sum(answer.served is target.trial for answer in given)):
            self.traffic.count_trial(target.trial, "answered", taken)
        if self.review:
            for text, answer in zip(work.answering, answers, strict=True):
                self.review.offer(text.text, answer)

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
        if name.partition("@")[0] in self.catalog.classifiers:
            raise ApiError(400, f"{name!r} is a classifier, and cannot generate. {listed}", "model")
        raise ApiError(404, f"There is no such base. {listed}", "model")

    async def targets(self, names: Sequence[str | None]) -> list[Target]:
        """Find the classifiers. A version that is named is loaded if it has to be."""
        if len({name for name in names if name and "@" in name}) > MAX_NAMED:
            raise ApiError(400, f"A request names at most {MAX_NAMED} versions", "model")
        return [await self._target(name) for name in names]

    async def _target(self, name: str | None) -> Target:
        if name and "@" in name and name not in self.catalog.generators():  # ID@REVISION is a base
            return Target(name, await self.named.get(name))
        served = self._live(name)
        trial = self.catalog.trials.get(served.name)
        if trial and trial.served and trial.served.version != served.version:
            return Target(served.name, served, trial.candidate, trial.served)
        return Target(served.name, served)

    def _live(self, name: str | None) -> Served:
        served = self.catalog.classifiers
        if name in served:
            return served[name]
        # One that is live but refused counts, or its requests would go to another classifier.
        live = sorted(served.keys() | self.catalog.refused.keys())
        if name is None and len(live) == 1:
            return self._live(live[0])
        listed = f"Live classifiers: {', '.join(live) or 'none'}"
        if name is None and live:
            raise ApiError(400, f"Name a classifier in `model`. {listed}", "model")
        if name in live:
            raise ApiError(404, f"The live version of {name} was refused at loading", "model")
        if name in self.catalog.generators():
            raise ApiError(400, f"{name!r} is a base, and cannot classify. {listed}", "model")
        raise ApiError(404, f"There is no such classifier. {listed}", "model")


def log_failure(error: Exception, where: str) -> None:
    """Leave out its message, which could quote a text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s on %s:\n%s", type(error).__name__, where, frames)


async def tokenize[Result](texts: Iterable[str], encode: Callable[[], Result]) -> Result:
    """Call `encode`. Long texts go to a thread, so that other requests are not kept waiting."""
    if sum(map(len, texts)) < _CHARACTERS_WORTH_A_THREAD:
        return encode()
    return await asyncio.to_thread(encode)
