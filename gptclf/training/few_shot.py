"""Fits the method `few-shot`. It has no epochs, and cross-validation calibrates and scores it."""

import time
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gptclf.classifiers import swap_head
from gptclf.classifiers.activations import pooled_features
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.data.few_rows import distinct
from gptclf.model.batch import Tokens
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.data import SPLITS, Row, row_hash
from gptclf.records.training import Guessing
from gptclf.training.finetune import Trained, Trainer
from gptclf.training.kernel_ridge import Texts, fit, fit_and_validate, most_telling
from gptclf.training.metrics import evaluate
from gptclf.training.novelty import add_novelty_by_folds, add_reference
from gptclf.training.zero_shot import as_words, names_head, word_directions

FOLDS = 8
TO_LABEL_PER_CLASS, MIN_TO_LABEL, MAX_TO_LABEL = 4, 30, 400
_SPREAD_FLOOR = 0.3  # of a feature's mean spread, since few rows give each one's only roughly


class FewShotTrainer(Trainer):
    def train(self, spec: ClassifierSpec, dataset: Dataset) -> Trained:
        started, engine = time.monotonic(), self.engine
        classifier = swap_head(engine.base.model, spec).with_autocast(engine.device, engine.dtype)
        classifier.eval()
        task, (given, truncated) = classifier.task, self._encode(spec, dataset)
        rows = distinct(dataset.splits["train"])
        all_texts = [*(row.text for row in rows), *dataset.unlabelled]
        tokens = [engine.encode(classifier, text).tokens for text in all_texts]
        features, mean, spread, names = self._read(classifier, tokens, dataset)
        texts = Texts(features @ features.T, features @ names.T)
        targets = task.targets([row.labels for row in rows])

        if dataset.cross_validated:
            found, logits = fit_and_validate(texts, targets, assign_folds(rows), task)
        else:
            found, logits = fit(texts, targets, task), torch.empty(0, len(spec.labels))
        weight = (found.dual.T @ features + found.trust * names) / spread
        _set_heads(classifier, weight, found.bias - weight @ mean)
        self.workers.broadcast(classifier.state_dict().values())  # machines round differently
        fitted = found.logits(texts.similarity[len(logits) :], texts.names[len(logits) :])
        judged = add_novelty_by_folds(
            classifier,
            features * spread + mean,
            [len(text) for text in tokens],
            torch.cat([logits, fitted]),
            held_out=bool(dataset.cross_validated),
        )
        out_of_fold = judged.probs[: len(logits)]

        probs = {}
        for split in SPLITS[1:]:
            own = self._classify(classifier, given[split], torch.arange(len(given[split])))
            probs[split] = (
                torch.cat([own, out_of_fold]) if split in dataset.cross_validated else own
            )
        # The test file is never among the rows that choose a threshold.
        validation = dataset.splits["validation"] + (rows if dataset.cross_validated else [])
        choosing = torch.cat([probs["validation"][: len(given["validation"])], out_of_fold])
        known = task.targets([row.labels for row in validation])
        thresholds = task.fit_thresholds(choosing, known, self.settings.target_precision)
        classifier.spec = classifier.spec.model_copy(update={"thresholds": thresholds})
        if dataset.cross_validated or dataset.unlabelled:
            add_reference(classifier, judged)

        training = self._record(started, len(dataset.splits["train"]), truncated)
        if dataset.unlabelled:
            count = min(max(TO_LABEL_PER_CLASS * len(spec.labels), MIN_TO_LABEL), MAX_TO_LABEL)
            chosen = [all_texts[at] for at in most_telling(texts.similarity, len(rows), count)]
            guessing = Guessing(rows=len(dataset.unlabelled), to_label=list(map(row_hash, chosen)))
            training = training.model_copy(update={"guessing": guessing})
        scored = evaluate(classifier.task, dataset, probs["validation"], probs["test"])
        return Trained(classifier, training, *scored)

    def _read(
        self, classifier: Classifier, texts: Sequence[Tokens], dataset: Dataset
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the standardised features, their mean and spread, and the names' head on them."""
        engine, spec = self.engine, classifier.spec
        meanings = [dataset.descriptions.get(label) or as_words(label) for label in spec.labels]
        tokens = [*texts, *(engine.encode(classifier, text).tokens for text in meanings)]
        pooled = self.workers.all_gather(
            torch.arange(len(tokens)),
            lambda shard: self._pooled(classifier, [tokens[row] for row in shard.tolist()]),
        ).unflatten(1, (-1, classifier.width))
        own, classes = pooled[: len(texts)], pooled[len(texts) :]
        spread, mean = torch.std_mean(own, 0)
        spread += _SPREAD_FLOOR * spread.mean(1, keepdim=True) + 1e-4
        # Each feature counts alike, and a text's features together have a length of about 1.
        lengths = ((own - mean) / spread).square().sum(2).mean(0).clamp(min=1e-6)
        spread *= (lengths * len(lengths)).sqrt()[:, None]
        own.sub_(mean).div_(spread)
        words = [one[1 : -len(spec.encoding.question)] for one in tokens[len(texts) :]]
        directions = word_directions(engine.base.model, words) * spread[-1]
        names = names_head(own, classes / spread, directions, len(spec.mean_at))
        return own.flatten(1), mean.flatten(), spread.flatten(), names

    def _pooled(self, classifier: Classifier, texts: Sequence[Tokens]) -> Tensor:
        return pooled_features(self.engine.backbone, texts, classifier.needs, self.reporter)


def assign_folds(rows: Sequence[Row]) -> Tensor:
    """Deal each class's texts out in turn. A text with two labels has both in one fold."""
    label_of = {row_hash(row.text): row.labels for row in rows}
    order = sorted(label_of, key=lambda key: (label_of[key], key))
    fold_of = {key: turn % FOLDS for turn, key in enumerate(order)}
    return torch.tensor([fold_of[row_hash(row.text)] for row in rows])


@torch.no_grad()
def _set_heads(classifier: Classifier, weight: Tensor, bias: Tensor) -> None:
    """`out_head` reads the last state, and `pool_head` the other features."""
    pool_head, width = cast(torch.nn.Linear, classifier.pool_head), classifier.width
    pool_head.weight[:, :-width] = weight[:, :-width].to(pool_head.weight.device)
    classifier.out_head.weight.copy_(weight[:, -width:])
    classifier.out_head.bias.copy_(bias)
