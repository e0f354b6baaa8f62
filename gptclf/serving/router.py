"""Sends classification to a head, and everything else to the untouched base."""

import asyncio
import secrets

from gptclf.inference.engine import Engine
from gptclf.inference.scheduler import Scheduler
from gptclf.model.generation import Generation, SampledGeneration
from gptclf.serving.catalog import Catalog, Served
from gptclf.serving.protocol import (
    ApiError,
    Choice,
    Classification,
    ClassifyRequest,
    ClassifyResponse,
    CompletionRequest,
    CompletionResponse,
    Usage,
)


class Router:
    """A request is checked in full before it is queued, so it cannot fail its neighbours."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.scheduler = Scheduler()

    async def classify(self, request: ClassifyRequest) -> ClassifyResponse:
        served = self._classifier(request.model)
        engine, classifier = served.engine, served.classifier
        texts = [engine.encode(classifier, text) for text in request.input]
        futures = self.scheduler.classify(engine, classifier, [text.tokens for text in texts])
        rows = await asyncio.gather(*map(asyncio.wrap_future, futures))
        labels = classifier.spec.labels
        return ClassifyResponse(
            model=served.name,
            version=served.pointer.version,
            classes=labels,
            data=[
                Classification(
                    index=index,
                    label=labels[probs.index(max(probs))],
                    labels=classifier.spec.choose(probs),
                    probs=probs,
                    num_classes=len(labels),
                    truncated=text.truncated,
                )
                for index, (text, probs) in enumerate(zip(texts, rows, strict=True))
            ],
            usage=Usage.of(sum(len(text.tokens) for text in texts)),
        )

    async def complete(self, request: CompletionRequest) -> CompletionResponse:
        model = request.model or self.catalog.default_base
        engine = self._generator(model)
        generations = [_generation(engine, prompt, request) for prompt in request.prompt]
        futures = [self.scheduler.generate(engine, generation) for generation in generations]
        await asyncio.gather(*map(asyncio.wrap_future, futures))
        return CompletionResponse(
            model=model,
            choices=[
                Choice(index=index, text=one.text, finish_reason=one.finish_reason)
                for index, one in enumerate(generations)
            ],
            usage=Usage.of(
                sum(len(one.prompt) for one in generations),
                sum(len(one.tokens) for one in generations),
            ),
        )

    def _classifier(self, name: str | None) -> Served:
        served = self.catalog.classifiers
        # One that is live but refused counts, or its requests would go to another classifier.
        live = sorted(served.keys() | self.catalog.refused.keys())
        listed = f"Live classifiers: {', '.join(live) or 'none'}"
        if name is None and len(live) > 1:
            raise ApiError(400, f"Name a classifier in `model`. {listed}", "model")
        name = live[0] if name is None and live else name
        if name in served:
            return served[name]
        if name in live:
            raise ApiError(404, f"The live version of {name} was refused at loading", "model")
        if name in self.catalog.generators():
            raise ApiError(400, f"{name!r} is a base, and cannot classify. {listed}", "model")
        raise ApiError(404, f"There is no such classifier. {listed}", "model")

    def _generator(self, name: str) -> Engine:
        generators = self.catalog.generators()
        if name in generators:
            return generators[name]
        listed = f"Bases: {', '.join(generators)}"
        if name in self.catalog.classifiers:
            raise ApiError(400, f"{name!r} is a classifier, and cannot generate. {listed}", "model")
        raise ApiError(404, f"There is no such base. {listed}", "model")


def _generation(engine: Engine, text: str, request: CompletionRequest) -> Generation:
    tokenizer, context = engine.base.tokenizer, engine.base.model.shape.context
    prompt = (tokenizer.opening + tokenizer.encode_start(text, context)[0]) or [tokenizer.start]
    if len(prompt) + request.max_tokens > context:
        raise ApiError(
            400, f"The prompt and max_tokens exceed the base's {context} tokens", "max_tokens"
        )
    if request.temperature == 0:
        return Generation(tokenizer, prompt, request.max_tokens, request.stop)
    seed = secrets.randbits(63) if request.seed is None else request.seed
    return SampledGeneration(
        tokenizer,
        prompt,
        request.max_tokens,
        request.stop,
        request.temperature,
        request.top_p,
        seed,
    )
