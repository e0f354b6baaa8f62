"""A stored classifier, for a program to ask."""

# Some types are imported only for type checkers, and `inspect.signature` must work without them.
from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from os import fspath
from typing import TYPE_CHECKING, Any, overload

from gptclf.api.given import Data, FilePath, ManyTexts, OneText, as_texts, read_rows
from gptclf.choices import Precision
from gptclf.data.texts import open_texts
from gptclf.data.writers import writing
from gptclf.errors import InputError
from gptclf.progress import Reporter, reporter_for
from gptclf.records.config import Reading
from gptclf.records.data import order_fields
from gptclf.records.display import as_html
from gptclf.records.training import Scores
from gptclf.stages.predict import Answer, Label, Scorer, in_chunks, text_columns

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from gptclf.inference.explain import Explanation


class Predictor:
    """A stored classifier, as `load` returns it. Its base is loaded on first use."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self.name = scorer.version.name
        self.version = scorer.version.number
        self.multi_label = scorer.manifest.spec.multi_label
        self.labels = list(scorer.manifest.spec.labels)  # in the order of `predict_proba`

    def __repr__(self) -> str:
        return f"<{self._scorer.version}: {len(self.labels)} classes>"

    def _repr_html_(self) -> str:
        manifest = self._scorer.manifest
        about = f"A {manifest.spec.method} classifier on {manifest.base.id}, with its test scores"
        return as_html(str(self._scorer.version), [about], manifest.evaluation.test)

    @cached_property
    def text_columns(self) -> tuple[str, ...]:
        """The fields of a text, as the training file named them."""
        return text_columns(self._scorer.version.plan())

    @property
    def precision(self) -> Precision:
        """The precision that it runs in on this machine."""
        return self._scorer.precision

    @overload
    def predict(self, texts: str | Mapping[str, Any]) -> Label: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, texts: tuple[Any, ...]) -> Any: ...
    @overload
    def predict(self, texts: ManyTexts) -> list[Label]: ...
    def predict(self, texts: OneText | ManyTexts) -> Label | list[Label]:
        """Return each text's label, or a list if multi-label. None means abstained or empty."""
        labels = [answer.label for answer in self.answers(texts)]
        return labels[0] if self._is_one(texts) else labels

    def answers(self, texts: OneText | ManyTexts) -> list[Answer]:
        """Return each text's label, confidence and novelty."""
        chunks = in_chunks(self._texts(texts))
        return [one for chunk in chunks for one in self._scorer.answers(chunk)]

    def predict_proba(
        self, texts: OneText | ManyTexts, *, damped: bool = True
    ) -> NDArray[np.float32]:
        """Return [texts, classes], or [classes] for one text. An empty text gets NaN.

        Unless `damped`, even a text that is unlike the training rows keeps its confidence.
        """
        probs = self._scorer.probs(self._texts(texts), damped=damped).numpy()
        return probs[0] if self._is_one(texts) else probs

    def explain(self, text: OneText, label: str | None = None) -> Explanation:
        """Weigh one text's words for this label, or else for the likeliest."""
        if not self._is_one(text):
            raise InputError(f"give one text. Its fields are {', '.join(self.text_columns)}")
        return self._scorer.explain(self._texts(text)[0], label)

    def predict_file(
        self,
        source: FilePath,
        output: FilePath | None = None,
        *,
        address: str | None = None,
        workers: int | None = None,
        progress: bool | Reporter = False,
        **options: object,
    ) -> int:
        """Write the rows with their answers added, and return how many there were.

        With an `address`, the work is done by Ray Data on that cluster.
        """
        if workers and not address:
            raise InputError("workers are a cluster's: give its address too")
        reporter, scorer = reporter_for(progress), self._scorer
        reading = self._with_text_columns(Reading.checked(options, "options"))
        likely = self._training_columns.text_column or ()
        added = {"label": list if self.multi_label else str, "confidence": float, "novelty": float}
        with ExitStack() as stack:
            texts = stack.enter_context(open_texts(fspath(source), reading, likely))
            write = stack.enter_context(writing(fspath(output or "-"), texts, added))
            reporter.say(texts.summary)
            answer: Callable[[Sequence[str]], list[Answer]] = scorer.answers
            chunks = in_chunks(texts)
            if address:
                from gptclf.cluster import batch_predict

                on_cluster = batch_predict.on_cluster(scorer, address, workers, reporter)
                answer = stack.enter_context(on_cluster)
                chunks = in_chunks(texts, batch_predict.ROWS_AT_ONCE)
            done = empty = 0
            for chunk in chunks:
                strings = [text for text, _ in chunk]
                for (_, cells), found in zip(chunk, answer(strings), strict=True):
                    write([*cells, *found])
                empty += strings.count("")
                done += len(chunk)
                reporter.progress("Classifying", done, texts.count)
        if empty:
            reporter.say(f"{empty:,} rows have no text, and so no label")
        return done

    def evaluate(
        self,
        data: Data,
        labels: Iterable[Any] | None = None,
        *,
        progress: bool | Reporter = False,
        **options: object,
    ) -> Scores:
        """Return the metrics that a run gives for its test rows."""
        if options.get("label_separator") is None:
            options["label_separator"] = self._training_columns.label_separator
        reading = Reading.checked(options, "options")
        if labels is None:
            reading = self._with_text_columns(reading)
        likely = self._training_columns.model_copy(update={"multi_label": self.multi_label})
        rows = read_rows(data, labels, reading, "the data", likely)
        reporter = reporter_for(progress)
        reporter.say(rows.summary)
        return self._scorer.scores(rows.rows, reporter)

    @cached_property
    def _training_columns(self) -> Reading:
        return self._scorer.version.plan().columns or Reading()

    def _with_text_columns(self, reading: Reading) -> Reading:
        """One text column may be guessed, but a guess cannot stand in for several."""
        if reading.text_column or len(self.text_columns) == 1:
            return reading
        if any(column.isdecimal() for column in self.text_columns):
            raise InputError(
                f"{self._scorer.version} reads {len(self.text_columns)} text columns, which it "
                "knows only by position. Give --text-column for each"
            )
        return reading.model_copy(update={"text_column": list(self.text_columns)})

    def _is_one(self, given: object) -> bool:
        """A flat tuple is one text's fields if the classifier reads several, else many texts."""
        if isinstance(given, tuple) and given and len(self.text_columns) > 1:
            return not any(isinstance(item, tuple | list | Mapping) for item in given)
        return isinstance(given, str | Mapping)

    def _texts(self, given: Any) -> list[str]:
        """Read the texts as the cells of a file would be read."""
        if isinstance(given, bytes):
            raise InputError("give a string, and not bytes")
        if hasattr(given, "columns"):
            names = order_fields({name: name for name in given.columns}, self.text_columns)
            given = zip(*(given[name] for name in names), strict=True)
        elif self._is_one(given):
            given = [given]
        return as_texts(given, lambda fields: order_fields(fields, self.text_columns))
