"""Scores texts with a stored version. Torch is imported only when the first text arrives."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from gptclf.choices import Device, Precision
from gptclf.data.dataset import labels_in, some
from gptclf.data.profile import is_multi_label, respell, spellings
from gptclf.errors import InputError
from gptclf.progress import SILENT, Reporter
from gptclf.records.classifier import METHODS
from gptclf.records.data import Row, row_hash
from gptclf.records.training import Scores
from gptclf.records.version import Manifest, Plan
from gptclf.store.store import Store, Version

if TYPE_CHECKING:
    from torch import Tensor

    from gptclf.classifiers.base import Classifier
    from gptclf.classifiers.tasks import Task
    from gptclf.inference.engine import Engine
    from gptclf.inference.explain import Explanation

Label = str | list[str] | None

ROWS_IN_A_CHUNK = 4096  # enough for texts of one length, and of one beginning, to find each other
_LOADING = threading.Lock()


class Answer(NamedTuple):
    label: Label
    # Of the likeliest label, even on abstaining. If multi-label, of the least likely one chosen.
    confidence: float | None
    novelty: float | None = None  # from 0 to 1, or None if the version does not measure it


@dataclass(frozen=True)
class Scorer:
    store: Store
    version: Version
    manifest: Manifest
    device: Device
    approved: Sequence[Precision]
    lowest: Precision
    tried_coarse_int8: bool

    def __getstate__(self) -> dict[str, object]:
        """A pickle names the store and the version, and holds no weights."""
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    def probs(
        self, texts: Sequence[str], reporter: Reporter = SILENT, *, damped: bool = True
    ) -> Tensor:
        """Return [texts, classes]. An empty text gets NaN."""
        return self._classify(texts, reporter, damped=damped)[0]

    def answers(self, texts: Sequence[str]) -> list[Answer]:
        task, (rows, novelties) = self._task, self._classify(texts, SILENT)
        return [
            Answer(*task.answer(probs), novelty) if text else Answer(None, None)
            for text, probs, novelty in zip(texts, rows.tolist(), novelties, strict=True)
        ]

    def explain(self, text: str, label: str | None) -> Explanation:
        from gptclf.inference.explain import explain

        with _LOADING:
            engine, classifier = self._loaded
        return explain(engine, classifier, text, label)

    def scores(self, rows: Sequence[Row], reporter: Reporter) -> Scores:
        spec = self.manifest.spec
        rows = respell(rows, spellings(rows, spec.labels))
        if is_multi_label(rows) and self._task.exclusive:
            raise InputError(f"{self.version} gives one label, and some rows have none or several")
        if (found := labels_in(rows)).isdisjoint(spec.labels):
            raise InputError(
                f"the labels ({some(found)}) are not those of {self.version} ({some(spec.labels)})"
            )
        if unknown := found.difference(spec.labels):
            reporter.say(f"Rows count as wrong where the label is unknown: {some(unknown)}")
        rows_of = self.version.assignments().rows
        trained = set(rows_of["train"])
        if self.manifest.training.learned_validation:
            trained.update(rows_of["validation"])
        if count := sum(row_hash(row.text) in trained for row in rows):
            reporter.say(f"{count:,} of these rows were trained on, which flatters the scores")

        from gptclf.training.metrics import score

        scores = score(self._task, rows, self.probs([row.text for row in rows], reporter))
        assert scores
        return scores

    @property
    def precision(self) -> Precision:
        """The precision in which the version runs on this machine."""
        from gptclf.backends import choose_device, choose_precision

        device, method = choose_device(self.device, strict=True), METHODS[self.manifest.spec.method]
        return choose_precision(self.lowest, self.approved, device, method, self.tried_coarse_int8)

    def _classify(
        self, texts: Sequence[str], reporter: Reporter, *, damped: bool = True
    ) -> tuple[Tensor, list[float | None]]:
        """Return each text's probabilities and novelty. A text that recurs is scored once."""
        import torch

        from gptclf.inference.engine import Output, probabilities

        with _LOADING:
            engine, classifier = self._loaded
        distinct = dict.fromkeys(filter(None, texts))
        tokens = [engine.encode(classifier, text).tokens for text in distinct]
        found = dict(zip(distinct, engine.bulk_outputs(classifier, tokens, reporter), strict=True))
        found[""] = Output(torch.full([len(classifier.spec.labels)], torch.nan), None)
        outputs = [found[text] for text in texts]
        probs = probabilities(classifier, outputs, damped=damped)
        return probs, [output.novelty for output in outputs]

    @property
    def _task(self) -> Task:
        from gptclf.classifiers.tasks import task_of

        return task_of(self.manifest.spec)

    @cached_property
    def _loaded(self) -> tuple[Engine, Classifier]:
        from gptclf.backends import DTYPES, choose_device
        from gptclf.inference.engine import Engine
        from gptclf.inference.load import load_for_inference, stored_base

        device = choose_device(self.device, strict=True)
        base = stored_base(self.store, self.manifest.base, device)
        engine = Engine(base, device, DTYPES[self.precision])
        return engine, load_for_inference(self.version, self.manifest, engine)


def text_columns(plan: Plan) -> tuple[str, ...]:
    """Name the fields that a version reads. A column with no name goes by its position."""
    named = plan.columns.text_column if plan.columns else None
    return tuple(named or plan.config.text_column or ["text"])


def in_chunks[Item](items: Iterable[Item], size: int = ROWS_IN_A_CHUNK) -> Iterator[list[Item]]:
    stream = iter(items)
    while chunk := list(islice(stream, size)):
        yield chunk
