"""What programs and notebooks call. The commands are a thin layer over it."""

# Some types are imported only for type checkers, and `inspect.signature` must work without them.
from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, get_args, overload

from gptclf import job
from gptclf.choices import DEFAULT_BASE, Device, OnForgetting, Precision
from gptclf.data.cells import CellError, plain, spelled
from gptclf.data.reader import INFERRED, Labelled, labelled_records, read_labelled
from gptclf.data.texts import open_texts
from gptclf.data.unlabelled import as_unlabelled
from gptclf.data.writers import writing
from gptclf.errors import InputError
from gptclf.progress import Reporter, reporter_for
from gptclf.records.config import STANDARD_INPUT, Reading, RunConfig, load_config
from gptclf.records.data import Source, join_fields, order_fields
from gptclf.records.display import as_html
from gptclf.records.training import Scores
from gptclf.records.version import split_version
from gptclf.stages.inputs import inherit, noting_absent, split_columns
from gptclf.stages.predict import Answer, Label, Scorer, in_chunks, text_columns
from gptclf.store import live as log
from gptclf.store.store import Store

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from gptclf.inference.explain import Explanation
    from gptclf.records.gate import GateReport
    from gptclf.stages.audit import AuditedRow


class Frame(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Any: ...


FilePath = str | PathLike[str]
# A path or URI, a DataFrame, columns by name, records, (text, label) pairs, or texts beside labels.
Data = FilePath | Frame | Mapping[str, Iterable[Any]] | Iterable[Any]
# One text: a string, or its fields by name or in the order of `text_columns`.
OneText = str | Mapping[str, Any] | tuple[Any, ...]
ManyTexts = Iterable[OneText | list[Any] | None] | Frame

_FILE_WITH_LABELS = "labels go with a list of texts. A file has its own: see label_column"


def train(
    data: Data | None = None,
    labels: Iterable[Any] | None = None,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    corrections: Data | None = None,
    unlabelled: FilePath | Iterable[str] | None = None,
    config: FilePath | RunConfig | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
    **settings: object,
) -> job.Outcome:
    """Prepare, fine-tune, gate and promote, as `gptclf run` does. A refusal is no exception.

    The settings are the fields of RunConfig. They override those of `config`, a job file. With
    `unlabelled` texts, `labels` are the classes' names, unless `data` is bare texts.
    """
    if unlabelled is not None and labels is not None and not _may_be_texts(data):
        settings["labels"], labels = labels if isinstance(labels, str) else list(labels), None
    if labels is not None and data is None:
        raise InputError("there are labels but no texts")
    if labels is not None and isinstance(data, str | PathLike):
        raise InputError(_FILE_WITH_LABELS)
    values = {k: fspath(v) if isinstance(v, PathLike) else v for k, v in settings.items()}
    in_memory: dict[Source, Data] = {}
    sources: dict[Source, Data | None] = {
        "train": data,
        "validation": validation,
        "test": test,
        "corrections": corrections,
    }
    for split, rows in sources.items():
        key = "data" if split == "train" else split
        if isinstance(rows, str | PathLike):
            values[key] = fspath(rows)
        elif rows is not None:  # like a pipe, they cannot be read again
            values[key], in_memory[split] = STANDARD_INPUT, rows
    given: dict[Source, Labelled] = {}
    if isinstance(unlabelled, str | PathLike):
        values["unlabelled"] = fspath(unlabelled)
    elif unlabelled is not None:
        values["unlabelled"], given["unlabelled"] = STANDARD_INPUT, _read_texts(unlabelled)
    wanted = load_config(config if isinstance(config, RunConfig | None) else Path(config), values)
    reporter = reporter_for(progress)
    if in_memory:
        wanted = inherit(wanted, reporter)  # the live version's settings may name their columns
    reading, likely = split_columns(wanted)
    for split, rows in in_memory.items():
        own_labels = labels if split == "train" else None
        found = read_rows(rows, own_labels, reading, f"the {split} data", likely)
        given[split] = noting_absent(found, likely)
    return job.run(wanted, address, reporter, given)


def run_gate(
    name: str,
    version: int | None = None,
    *,
    on_forgetting: OnForgetting | None = None,
    store: FilePath | Store | None = None,
    address: str | None = None,
    progress: bool | Reporter = True,
) -> GateReport:
    """Judge a trained version again, by default the newest, as `gptclf gate` does."""
    RunConfig.checked({"on_forgetting": on_forgetting or "block"}, "run_gate")
    name, version = split_version(name, version)
    opened = Store.of(store)
    found = opened.version(name, version)
    return job.run_gate(opened, found, on_forgetting, address, reporter_for(progress))


def promote(
    name: str,
    version: int | None = None,
    *,
    shadow: bool = False,
    canary: float | None = None,
    accept: str | None = None,
    store: FilePath | Store | None = None,
) -> int:
    """Make a version live or put it on trial, as `gptclf promote` does. Return its number."""
    opened = Store.of(store)
    found = log.to_promote(opened, name, version)
    log.promote(opened, found, accept, shadow=shadow, canary=canary)
    return found.number


def rollback(name: str, to: int | None = None, *, store: FilePath | Store | None = None) -> int:
    """End a trial or undo a promotion, as `gptclf rollback` does. Return the live version."""
    return log.roll_back(Store.of(store), name, to).number


def audit(
    data: Data,
    labels: Iterable[Any] | None = None,
    *,
    base: FilePath = DEFAULT_BASE,
    device: Device = "auto",
    max_tokens: int | None = None,
    progress: bool | Reporter = True,
    **options: object,
) -> list[AuditedRow]:
    """Rank the rows by the chance that their labels are wrong, as `gptclf audit` does."""
    rows = read_rows(data, labels, Reading.checked(options, "options"), "the data")
    config = load_config(None, {"base": fspath(base), "device": device, "max_tokens": max_tokens})

    from gptclf.stages.audit import audit_rows

    return audit_rows(rows, config, reporter_for(progress))


def load(
    name: str,
    version: int | None = None,
    *,
    store: FilePath | Store | None = None,
    device: Device = "auto",
    precision: Precision = "int8",
) -> Predictor:
    """Load the live version, or any trained one that is named, whatever the gate said of it.

    It runs in the fastest precision that the gate approved, down to `precision`.
    """
    RunConfig.checked({"device": device}, "load")
    if precision not in get_args(Precision):
        raise InputError(f"the precision must be one of {', '.join(get_args(Precision))}")
    name, version = split_version(name, version)
    opened = Store.of(store)
    found = opened.version(name, version)
    if version is not None:
        manifest, report = found.manifest(found.artifact_hash()), found.latest_report()
    elif pointer := log.live(opened, name):
        found = opened.version(name, pointer.version)
        manifest, report = log.approved(found, pointer)
    else:
        raise InputError(f"{name} has no live version: promote one, or name a version")
    usable = report.precisions if report else [manifest.training.precision]
    coarse = bool(report and report.tried_coarse_int8)
    return Predictor(Scorer(opened, found, manifest, device, usable, precision, coarse))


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


def as_texts(rows: Iterable[Any], in_order: Callable[[Any], Sequence[Any]]) -> list[str]:
    """Read rows that are each one cell, or several fields that `in_order` puts in order."""

    def text(row: object) -> str:
        cells = in_order(row) if isinstance(row, Mapping | list) else [row]
        return join_fields([spelled(plain(cell), "text") for cell in cells])

    try:
        return [text(plain(row)) for row in rows]
    except CellError as error:
        raise InputError(str(error)) from None


def _may_be_texts(data: Any) -> bool:
    """Return whether the data could be texts that need their labels given beside them."""
    if isinstance(data, list | tuple):
        return not any(isinstance(row, list | tuple | Mapping) for row in data)
    is_table = hasattr(data, "columns") or hasattr(data, "column_names")
    return not (isinstance(data, str | PathLike | Mapping | None) or is_table)


def _read_texts(given: Iterable[Any]) -> Labelled:
    if hasattr(given, "columns") or isinstance(given, Mapping):
        raise InputError("give one column of unlabelled texts, or a file")
    try:
        texts = [text for cell in given if (text := join_fields([spelled(plain(cell), "text")]))]
    except CellError as error:
        raise InputError(f"the unlabelled texts: {error}") from None
    return as_unlabelled(texts, f"the unlabelled texts: {len(texts):,} rows", ["text"])


def read_rows(
    data: Any,
    labels: Iterable[Any] | None,
    reading: Reading,
    source: str,
    likely: Reading = INFERRED,
) -> Labelled:
    """Read any kind of `Data`. Messages call rows in memory by the name `source`."""
    if isinstance(data, str | PathLike):
        if labels is not None:
            raise InputError(_FILE_WITH_LABELS)
        return read_labelled(fspath(data), reading, likely)
    read = partial(labelled_records, source=source, likely=likely)
    pairs = reading.model_copy(update={"text_column": ["text"], "label_column": "label"})
    if labels is not None:
        if hasattr(data, "columns"):
            raise InputError("with labels, give one column of texts, and not a whole DataFrame")
        data, reading = {"text": data, "label": labels}, pairs
    if hasattr(data, "itertuples"):  # pandas
        return read(data.columns, data.itertuples(index=False), reading)
    if hasattr(data, "iter_rows"):  # Polars
        return read(data.columns, data.iter_rows(), reading)
    if hasattr(data, "features"):  # Hugging Face's datasets, which know their classes' names
        records = (row.values() for row in data.with_format(None))
        return read(data.column_names, records, reading, features=data.features.to_dict())
    if isinstance(data, Mapping):
        columns = {name: list(column) for name, column in data.items()}
        if len(set(map(len, columns.values()))) > 1:
            sizes = ", ".join(f"{len(column):,} for {name}" for name, column in columns.items())
            raise InputError(f"{source} has columns of different lengths: {sizes}")
        return read(columns, zip(*columns.values(), strict=True), reading)
    rows = list(data)
    if all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        return read(names, (map(row.get, names) for row in rows), reading)
    if not all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
        raise InputError(f"{source} has no labels: give them too, or give (text, label) pairs")
    return read(["text", "label"], rows, pairs)
