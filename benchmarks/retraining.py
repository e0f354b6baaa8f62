"""Question 3 of the gate on honest retraining, and on a run that has lost one class.

python benchmarks/retraining.py TRAIN TEST

Version 1 is followed by 20 runs with other seeds, each judged beside the last that passed.
"""

import random
import sys
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from gptclf.backends import CPU
from gptclf.data.dataset import Dataset
from gptclf.gate.fitness import FitnessInputs, LiveVersion, is_it_fit
from gptclf.inference.engine import Engine
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.config import RunConfig
from gptclf.records.data import Row
from gptclf.stages.prepare import prepare
from gptclf.training.finetune import Trainer, make_settings

RUNS = 20


def train(engine: Engine, spec: ClassifierSpec, dataset: Dataset, seed: int) -> FitnessInputs:
    config = RunConfig(seed=seed, early_exit=False)
    settings = make_settings(config, len(dataset.splits["train"]))
    trained = Trainer(engine, settings).train(spec, dataset)
    return FitnessInputs(trained.classifier.spec, trained.evaluation, trained.predictions)


def reasons_to_refuse(candidate: FitnessInputs, live: FitnessInputs) -> list[str]:
    live_version = LiveVersion(0, live.spec, live.predictions)
    return is_it_fit(replace(candidate, live_version=live_version)).reasons


def judge(title: str, candidate: FitnessInputs, live: FitnessInputs) -> bool:
    """Print the candidate's accuracy and the gate's decision, and return whether it passed."""
    assert candidate.evaluation.test
    reasons = reasons_to_refuse(candidate, live)
    print(f"{title}: {candidate.evaluation.test.accuracy:.2%}, {reasons or 'passed'}", flush=True)
    return not reasons


def relabelled(dataset: Dataset, old: str, new: str) -> Dataset:
    rows = [
        Row(row.text, (new,)) if row.labels == (old,) else row for row in dataset.splits["train"]
    ]
    return replace(dataset, splits=dataset.splits | {"train": rows})


def main(train_file: Path, test_file: Path) -> None:
    with TemporaryDirectory() as store:
        _, version, dataset, base = prepare(RunConfig(data=train_file, test=test_file, store=store))
        engine, spec = Engine(base, CPU), version.plan().spec
    live = train(engine, spec, dataset, seed=0)
    runs, refusals = [live], 0
    for seed in range(1, RUNS + 1):
        runs.append(candidate := train(engine, spec, dataset, seed))
        if judge(f"seed {seed}", candidate, live):
            live = candidate
        else:
            refusals += 1
    print(f"{refusals} refusals in {RUNS} honest runs")
    refused = [bool(reasons_to_refuse(one, other)) for one, other in permutations(runs, 2)]
    print(f"{sum(refused)} refusals in all {len(refused)} ordered pairs of those runs")
    for seed in range(2):
        old, new = random.Random(seed).sample(dataset.labels, 2)
        candidate = train(engine, spec, relabelled(dataset, old, new), seed)
        judge(f"{old} relabelled as {new}", candidate, live)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
