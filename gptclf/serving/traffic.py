"""One replica's counts of its requests. No label is ever taken from a request."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from gptclf.inference.scheduler import Tag

_LABELS = ["route", "classifier"]  # on a generation route, the second is the base
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_CONFIDENCES = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Traffic:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *more: str) -> Counter:
            return Counter(f"gptclf_{name}", text, [*_LABELS, *more], registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"gptclf_{name}", text, _LABELS, registry=registry, buckets=buckets)

        self._requests = counter("requests", "By HTTP status; 499 is a disconnect.", "status")
        self._seconds = histogram("request_seconds", "Of answered requests.", _SECONDS)
        self._batches = histogram("batch_size", "Texts or generations in a pass.", _SIZES)
        self._texts = counter("texts", "Texts classified.")
        self._cut = counter("truncated_texts", "Texts that were cut.")
        self._labels = counter("predictions", "Labels chosen; empty for none.", "label")
        self._confidence = histogram("confidence", "Of the likeliest label.", _CONFIDENCES)
        self._generated = counter("generated_tokens", "Tokens generated.")

    def count_request(self, route: str, models: Sequence[str], status: int, seconds: float) -> None:
        for model in set(models) or [""]:
            self._requests.labels(route, model, status).inc()
            if status == 200:
                self._seconds.labels(route, model).observe(seconds)

    def count_batch(self, tags: Sequence[Tag]) -> None:
        for tag in set(tags):
            self._batches.labels(*tag).observe(len(tags))

    def count_answers(
        self, tag: Tag, probs: Sequence[list[float]], chosen: Sequence[list[str]], cut: int
    ) -> None:
        self._texts.labels(*tag).inc(len(probs))
        self._cut.labels(*tag).inc(cut)
        confidence = self._confidence.labels(*tag)
        for row, labels in zip(probs, chosen, strict=True):
            confidence.observe(max(row))
            for label in labels or [""]:
                self._labels.labels(*tag, label).inc()

    def count_generated(self, tag: Tag, tokens: int) -> None:
        self._generated.labels(*tag).inc(tokens)
