"""Accuracy from few labelled rows, or none, beside frozen MiniLM with logistic regression.

python benchmarks/few_labels.py TRAIN TEST [--base ID] [--rows 8 32] [--draws 5] [--texts 500]

`--rows` are drawn for each class. `--texts` of TRAIN are the unlabelled texts, whose labels are
shown only where a person would have labelled them: those that the run names, or as many random
ones. Each run is the training stage of `gptclf run`, and all share one pass of the base.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from random import Random
from statistics import mean
from tempfile import TemporaryDirectory
from typing import cast

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from gptclf.backends import choose_device
from gptclf.choices import DEFAULT_BASE
from gptclf.classifiers.base import Classifier, FrozenBody
from gptclf.data.dataset import build_dataset
from gptclf.data.reader import Labelled, read_labelled
from gptclf.data.unlabelled import as_unlabelled
from gptclf.inference.engine import Engine, grouped
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.records.config import RunConfig
from gptclf.records.data import Row, Source, row_hash
from gptclf.training.few_shot import FewShotTrainer
from gptclf.training.finetune import Trained, make_settings, make_spec

PEER, PEER_C = "sentence-transformers/all-MiniLM-L6-v2", 30
SETFIT_STEPS = 500  # of 16 pairs. It would otherwise train on every pair of rows
_FEATURES: dict[tuple[int, ...], Tensor] = {}


class Remembering(FewShotTrainer):
    """It sends each text through the base only once, however many runs use it."""

    def _pooled(self, classifier: Classifier, texts: Sequence[Tokens]) -> Tensor:
        new = sorted({tuple(text) for text in texts} - _FEATURES.keys())
        _FEATURES.update(zip(new, super()._pooled(classifier, new), strict=True))
        return torch.stack([_FEATURES[tuple(text)] for text in texts])

    @torch.no_grad()
    def _classify(self, classifier: Classifier, texts: Sequence[Tokens], rows: Tensor) -> Tensor:
        if not texts:
            return torch.empty(0, len(classifier.spec.labels))
        pooled = self._pooled(classifier, texts).to(self.engine.device).split(classifier.width, 1)
        features = dict(zip(classifier.needs.pooled, pooled, strict=True))
        return cast(FrozenBody, classifier).feature_logits(features).softmax(1).cpu()


class Peer:
    def __init__(self, max_tokens: int) -> None:
        self.tokenizer, self.model = (
            AutoTokenizer.from_pretrained(PEER),
            AutoModel.from_pretrained(PEER),
        )
        self.max_tokens = max_tokens
        self.known: dict[str, Tensor] = {}

    @torch.no_grad()
    def embed(self, rows: Sequence[Row]) -> Tensor:
        new = sorted({row.text for row in rows} - self.known.keys(), key=len)
        for start in range(0, len(new), 32):
            texts = new[start : start + 32]
            batch = self.tokenizer(
                texts,
                padding=True,
                truncation=True,
                max_length=self.max_tokens,
                return_tensors="pt",
            )
            sums = (self.model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
            self.known.update(zip(texts, torch.nn.functional.normalize(sums), strict=True))
        return torch.stack([self.known[row.text] for row in rows])

    def accuracy(self, train: Sequence[Row], test: Sequence[Row]) -> float:
        head = LogisticRegression(alpha=1 / PEER_C, max_iter=1000)
        head.fit(self.embed(train), [row.labels[0] for row in train])
        return float(head.score(self.embed(test), [row.labels[0] for row in test]))


def setfit_accuracy(train: Sequence[Row], test: Sequence[Row]) -> float:
    """SetFit on the same encoder, with its own defaults but for a limit on its steps."""
    import datasets
    import setfit

    columns = {"text": [row.text for row in train], "label": [row.labels[0] for row in train]}
    model = setfit.SetFitModel.from_pretrained(PEER)
    with TemporaryDirectory() as folder:
        steps = SETFIT_STEPS if len(train) ** 2 > 16 * SETFIT_STEPS else -1
        arguments = setfit.TrainingArguments(
            folder, max_steps=steps, save_strategy="no", report_to="none", show_progress_bar=False
        )
        setfit.Trainer(model, arguments, datasets.Dataset.from_dict(columns)).train()
    found = model.predict([row.text for row in test])
    return mean(int(label == row.labels[0]) for label, row in zip(found, test, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--rows", type=int, nargs="*", default=[8, 32])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--texts", type=int, default=500)
    parser.add_argument("--test-rows", type=int, default=600)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--setfit", action="store_true", help="Score SetFit on MiniLM too.")
    given = parser.parse_args()
    train, test = (read_labelled(place).rows for place in (given.train, given.test))
    test = Random(1).sample(test, min(given.test_rows, len(test)))
    classes = grouped(train, lambda row: row.labels[0])
    device, config = choose_device("auto"), RunConfig(max_tokens=given.max_tokens)
    engine, peer = (
        Engine(load_base(locate_base(given.base), device), device),
        Peer(given.max_tokens),
    )
    found: dict[str, list[float]] = defaultdict(list)

    def run(title: str, rows: list[Row], unlabelled: Sequence[Row] = ()) -> Trained:
        files: dict[Source, Labelled] = {
            "train": Labelled(rows, "", ""),
            "test": Labelled(test, "", ""),
        }
        if unlabelled:
            files["unlabelled"] = as_unlabelled([row.text for row in unlabelled], "", [])
        dataset = build_dataset(files, {}, 0, named=list(classes), few_shot=True)
        trainer = Remembering(engine, make_settings(config, len(rows), "few-shot"))
        done = trainer.train(make_spec(config, engine.base, dataset), dataset)
        assert done.evaluation.test
        found[title].append(done.evaluation.test.accuracy)
        found[f"{title}, calibration error"].append(done.evaluation.test.calibration_error)
        if done.evaluation.validation:
            found[f"{title}, by cross-validation"].append(done.evaluation.validation.accuracy)
        return done

    for count in given.rows:
        for draw in map(Random, range(given.draws)):
            rows = [x for own in classes.values() for x in draw.sample(own, min(count, len(own)))]
            run(f"{count} a class", rows)
            found[f"{count} a class, MiniLM"].append(peer.accuracy(rows, test))
            if given.setfit:
                found[f"{count} a class, SetFit"].append(setfit_accuracy(rows, test))
    if pool := Random(1).sample(train, min(given.texts, len(train))):
        guessing = run("No labels", [], pool).training.guessing
        assert guessing
        named = [row for row in pool if row_hash(row.text) in guessing.to_label]
        run(f"{len(named)} named texts", named, pool)
        for draw in map(Random, range(given.draws)):
            rows = draw.sample(pool, len(named))
            run(f"{len(named)} random texts", rows, pool)
            run(f"{len(named)} random texts, with no unlabelled ones", rows)
    for title, values in found.items():
        print(f"{title}: {mean(values):.1%}")


if __name__ == "__main__":
    main()
