"""Question 3 on honest retraining, and on a run that has lost one class.

python benchmarks/retraining.py TRAIN TEST

Version 1 is followed by 20 runs with other seeds, each judged beside the last that passed. The
frozen pass is made once and reused.
"""

import random
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from gptclf.training.cache import FrozenWork, frozen_work
from torch import Tensor

from gptclf.backends import CPU
from gptclf.classifiers.base import Classifier
from gptclf.data.dataset import Dataset
from gptclf.gate.fitness import FitnessInputs, LiveVersion, is_it_fit
from gptclf.inference.engine import Engine
from gptclf.inference.load import stored_base
from gptclf.model.batch import Tokens
from gptclf.progress import SILENT
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.stages.prepare import prepare
from gptclf.training import finetune
from gptclf.training.finetune import make_settings

RUNS = 20


class Reusing(Engine):
    """Every run has the same texts: training's, validation's and then the test's."""

    work: FrozenWork

    def classify(
        self, classifier: Classifier, texts: Sequence[Tokens], reporter: Any = None
    ) -> Tensor:
        rows = torch.arange(len(self.work.texts) - len(texts), len(self.work.texts))
        logits = self.work.map(
            lambda frozen: classifier.logits(
                classifier.state(self.backbone, frozen), frozen.pooled
            ),
            rows,
        )
        return classifier.activate(logits)


def main(train: Path, test: Path) -> None:
    with TemporaryDirectory() as folder, ExitStack() as cleanup:
        store, version, dataset, _ = prepare(RunConfig(data=train, test=test, store=folder))
        plan = version.plan()
        engine = Reusing(stored_base(store, plan.base), CPU)
        rows = [row for split in ("train", "validation", "test") for row in dataset.splits[split]]
        texts = [plan.spec.encoding.encode(engine.base.tokenizer, row.text).tokens for row in rows]
        needs = finetune.untrained(engine, plan.spec, texts).needs
        engine.work = frozen_work(
            engine.backbone, texts, needs, torch.arange(len(texts)), 2, cleanup, SILENT
        )
        cleanup.enter_context(patch.object(finetune, "frozen_work", lambda *_: engine.work))

        def run(seed: int, data: Dataset) -> FitnessInputs:
            settings = make_settings(
                RunConfig(seed=seed, early_exit=False), len(data.splits["train"])
            )
            trained = finetune.finetune(engine, plan.spec, data, settings)
            return FitnessInputs(trained.classifier.spec, trained.evaluation, trained.predictions)

        def refused(title: str, ours: FitnessInputs, live: FitnessInputs) -> bool:
            reasons = is_it_fit(
                replace(ours, live_version=LiveVersion(0, live.spec, live.predictions))
            ).reasons
            if title and ours.evaluation.test:
                print(
                    f"{title}: {ours.evaluation.test.accuracy:.2%}, {reasons or 'passed'}",
                    flush=True,
                )
            return bool(reasons)

        live = run(0, dataset)
        runs, refusals = [live], 0
        for seed in range(1, RUNS + 1):
            runs.append(run(seed, dataset))
            if refused(f"seed {seed}", runs[-1], live):
                refusals += 1
            else:
                live = runs[-1]
        print(f"{refusals} refusals in {RUNS} honest runs")
        pairs = [refused("", ours, other) for ours in runs for other in runs if ours is not other]
        print(f"{sum(pairs)} refusals in all {len(pairs)} ordered pairs of those runs")
        for seed in range(2):
            lost, other = random.Random(seed).sample(dataset.labels, 2)
            damaged = [
                Row(t, (other,) if own == (lost,) else own) for t, own in dataset.splits["train"]
            ]
            data = replace(dataset, splits=dataset.splits | {"train": damaged})
            refused(f"{lost} relabelled as {other}", run(seed, data), live)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
