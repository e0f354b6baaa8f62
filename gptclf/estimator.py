"""A scikit-learn estimator, for pipelines and cross-validation. It uses no store and no gate."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from os import fspath
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from gptclf.api.given import FilePath, as_texts
from gptclf.backends import choose_device
from gptclf.choices import DEFAULT_BASE, Device, MethodName
from gptclf.classifiers import swap_head
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import build_dataset
from gptclf.data.reader import Labelled
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.progress import SILENT
from gptclf.records.config import RunConfig, load_config
from gptclf.records.data import Row, Source
from gptclf.training.few_shot import FewShotTrainer
from gptclf.training.finetune import Trainer, make_settings, make_spec
from gptclf.training.memory import require_room


class TextClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Gives each text one label. The parameters are the settings of the same names in a run."""

    def __init__(
        self,
        base: FilePath = DEFAULT_BASE,
        *,
        method: MethodName | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        max_tokens: int | None = None,
        seed: int = 0,
        device: Device = "auto",
    ) -> None:
        self.base, self.method, self.epochs, self.lr = base, method, epochs, lr
        self.max_tokens, self.seed, self.device = max_tokens, seed, device

    def fit(self, X: Iterable[Any], y: Iterable[Any]) -> Self:
        """X is one column of texts, or several that are each text's fields."""
        texts, labels = _texts(X), column_or_1d(y)
        check_classification_targets(labels)
        if len(texts) != len(labels):
            raise InputError(f"there are {len(texts):,} texts and {len(labels):,} labels")
        rows = [Row(text, (str(label),)) for text, label in zip(texts, labels, strict=True) if text]
        config, classes = self._config(), np.unique(labels)
        files: dict[Source, Labelled] = {"train": Labelled(rows, "", "")}
        files["test"] = Labelled([], "", "")  # so that no rows are set aside for a score
        dataset = build_dataset(files, {}, config.seed, few_shot=config.wants_few_shot)
        if lost := sorted(set(map(str, classes)).difference(dataset.labels)):
            raise InputError(f"the class {lost[0]!r} has no text, or is spelled as another is")

        for stale in ("_engine", "_classifier"):
            self.__dict__.pop(stale, None)
        engine = self._engine
        require_room(engine.base, config, dataset, engine.device, SILENT)
        spec = make_spec(config, engine.base, dataset)
        settings = make_settings(config, len(dataset.splits["train"]), spec.method)
        trainer = (FewShotTrainer if dataset.few_shot else Trainer)(engine, settings)
        with torch.enable_grad():
            classifier = trainer.train(spec, dataset).classifier
        self.classes_, self.base_hash_ = classes, engine.base.hash
        self.spec_, self.weights_ = classifier.spec, classifier.cpu().state_dict()
        return self

    def predict_proba(self, X: Iterable[Any]) -> NDArray[np.float32]:
        """Return [texts, classes], in the order of `classes_`."""
        check_is_fitted(self)
        engine, classifier = self._engine, self._classifier
        tokens = [engine.encode(classifier, text).tokens for text in _texts(X)]
        order = [self.spec_.labels.index(str(label)) for label in self.classes_]
        return engine.classify(classifier, tokens)[:, order].numpy()

    def predict(self, X: Iterable[Any]) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(1)
        labels: NDArray[Any] = self.classes_[likeliest]
        return labels

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what was trained, and only the name of the base."""
        state = super().__getstate__()
        return {key: value for key, value in state.items() if key not in ("_engine", "_classifier")}

    def _config(self) -> RunConfig:
        given = {key: value for key, value in self.get_params().items() if value is not None}
        return load_config(None, given | {"base": fspath(self.base)})

    @cached_property
    def _engine(self) -> Engine:
        config = self._config()
        device = choose_device(config.device, strict=True)
        return Engine(load_base(locate_base(config.base), device), device)

    @cached_property
    def _classifier(self) -> Classifier:
        engine = self._engine
        if engine.base.hash != self.base_hash_:
            raise InputError(f"{self.base} is not the base that this estimator was fitted on")
        with engine.backend.seeded(0):  # leaves the host program's random numbers alone
            classifier = swap_head(engine.base.model, self.spec_)
        classifier.load_state_dict(self.weights_)
        return classifier.requires_grad_(False).eval().for_inference(engine.device, engine.dtype)


def _texts(given: Any) -> list[str]:
    if isinstance(given, str | bytes):
        raise InputError("give a list of texts, even if there is only one")
    rows = np.asarray(given, dtype=object).tolist() if hasattr(given, "__array__") else given
    return as_texts(rows, _by_name)


def _by_name(fields: Mapping[str, Any] | list[Any]) -> list[Any]:
    return [fields[name] for name in sorted(fields)] if isinstance(fields, Mapping) else fields
