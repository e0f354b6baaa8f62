"""What is kept of a classifier's probabilities on the held-out sides: scores, and each answer."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from gptclf.data.dataset import Dataset, labels_in
from gptclf.data.reader import Row
from gptclf.data.splits import Side, row_hash
from gptclf.model.spec import Spec
from gptclf.training.records import Evaluation, Prediction
from gptclf.training.scores import guesses, score
from gptclf.training.targets import as_targets


def evaluate(
    spec: Spec, dataset: Dataset, validation: Tensor, test: Tensor
) -> tuple[Evaluation, list[Prediction]]:
    """The predictions leave out the rows that also occur in training."""
    sides = dataset.sides
    trained = {row_hash(row.text) for row in sides["train"]}
    answers = predictions(spec, sides["validation"], validation, "validation")
    answers += predictions(spec, sides["test"], test, "test")
    unseen = [answer.row not in trained for answer in answers]
    new = unseen[len(validation) :]
    scores = score(spec, sides["test"], test)
    held_out = [*compress(sides["validation"] + sides["test"], unseen)]
    evaluation = Evaluation(
        validation=score(spec, sides["validation"], validation),
        test=scores,
        test_unseen=scores if all(new) else score(spec, [*compress(sides["test"], new)], test[new]),
        held_out=score(spec, held_out, torch.cat([validation, test])[unseen]),
        unevaluated=sorted(set(spec.labels) - labels_in(sides["test"])),
    )
    return evaluation, [*compress(answers, unseen)]


def predictions(spec: Spec, rows: Sequence[Row], probs: Tensor, side: Side) -> list[Prediction]:
    confidence = probs.amax(1)
    if spec.multi_label:  # in the label on which it is furthest from the truth
        confidence = (probs - as_targets(rows, spec.labels).float()).abs().amax(1)
    return [
        Prediction(row_hash(row.text), side, row.labels, chosen, round(sure, 4))
        for row, chosen, sure in zip(rows, guesses(spec, probs), confidence.tolist(), strict=True)
    ]
