import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from gptclf.classifiers.novelty import damping, novelties
from gptclf.classifiers.tasks import MultiLabel, SingleLabel
from gptclf.inference.engine import probabilities
from gptclf.inference.explain import explain
from gptclf.records.config import RunConfig
from gptclf.records.reference import Histogram, Reference
from gptclf.training.few_shot import FewShotTrainer
from gptclf.training.finetune import make_settings, make_spec
from gptclf.training.novelty import fit_outlyingness, fit_scale
from tests.support import dataset_of, random_classifier, toy_rows, train

ROWS = random.Random(0).sample(toy_rows(150), 450)
FRESH = [row.text for row in ROWS[300:]]
FOREIGN = ["ZEUS ZEUS ZEUS ZEUS?", "0000 0001 0010 0011", "好好好好吃"]


def outputs_for(engine, classifier, texts):
    return engine.bulk_outputs(classifier, [engine.encode(classifier, x).tokens for x in texts])


def few_shot(engine, rows):
    config, dataset = RunConfig(), dataset_of(rows)
    dataset = replace(
        dataset,
        splits={"train": rows, "validation": [], "test": []},
        few_shot=True,
        cross_validated={"test": rows},
    )
    trainer = FewShotTrainer(engine, make_settings(config, len(rows), "few-shot"))
    return trainer.train(make_spec(config, engine.base, dataset), dataset).classifier


@pytest.fixture(scope="module", params=["readout", "exits", "last-block", "few-shot"])
def toy(engine, request):
    if request.param == "few-shot":
        return few_shot(engine, ROWS[:90])
    dataset = dataset_of(ROWS[:180], validation=ROWS[180:290], test=ROWS[290:300])
    options = {"max_exit_cost": 0.1} if request.param == "exits" else {"method": request.param}
    classifier = train(engine, dataset, **options)[0]
    assert bool(classifier.exits) == (request.param == "exits")
    return classifier


def test_new_texts_of_the_same_kind_spread_evenly_and_as_the_reference_says(engine, toy):
    outputs, reference = outputs_for(engine, toy, FRESH), toy.spec.reference
    found = [output.novelty for output in outputs]
    assert np.median(found) == pytest.approx(0.5, abs=0.15)
    assert np.quantile(found, 0.8) == pytest.approx(0.8, abs=0.1)
    assert sum(output.undamped is not None for output in outputs) <= 4
    assert reference.novelty.shares == pytest.approx([0.25, 0.25, 0.25, 0.15, 0.1, 0], abs=0.03)
    given = torch.stack([output.logits.argmax() for output in outputs]).bincount(minlength=3)
    assert list(reference.labels.values()) == pytest.approx((given / len(FRESH)).tolist(), abs=0.15)


def test_a_foreign_text_keeps_its_label_and_loses_its_confidence(engine, toy):
    outputs = outputs_for(engine, toy, FOREIGN)
    assert min(output.novelty for output in outputs) > 0.95
    text, most = max(zip(FOREIGN, outputs, strict=True), key=lambda pair: pair[1].novelty)
    assert probabilities(toy, [most]).max() < 0.41
    assert most.logits.argsort().tolist() == most.undamped.argsort().tolist()
    assert max(abs(word.weight) for word in explain(engine, toy, text).words) > 0.05


def test_novelty_is_the_same_alone_and_beside_a_classifier_without_it(engine, toy):
    other, texts = random_classifier(engine.base, "readout"), [*FRESH[:10], *FOREIGN]
    asks = [(one, engine.encode(one, text).tokens) for text in texts for one in (toy, other)]
    found = [output.novelty for output in engine.outputs(asks)]
    alone = [engine.outputs([ask])[0].novelty for ask in asks[::2]]
    assert (found[::2], set(found[1::2])) == (pytest.approx(alone, abs=2e-3), {None})


@pytest.mark.parametrize("classes", [2, 30])
@pytest.mark.parametrize("rows", [8, 40, 2000])
def test_chance_seldom_damps_ordinary_texts_however_few_rows_set_the_scale(rows, classes):
    draw, lost = np.random.default_rng(0), []
    for _ in range(30):
        scale = fit_scale(draw.normal(size=(rows, 3)), 0, 1, classes)
        lost += map(damping, novelties(scale, draw.normal(size=(500, 3))))
    assert np.mean(lost) < 0.01


def test_identical_texts_give_a_finite_distance():
    fitted = fit_outlyingness(torch.ones(4, 12))
    assert fitted(torch.randn(3, 12)).isfinite().all()


@pytest.mark.parametrize("threshold", [0.501, 0.6, 0.95])
def test_a_classifier_that_may_abstain_does_so_once_fully_damped(threshold):
    task, logits = SingleLabel(["a", "b"], [threshold] * 2), torch.tensor([-9.0, 20.0])
    assert task.choose(task.activate(task.damp(logits, damping(0.999))).tolist()) == []
    assert task.activate(task.damp(logits, 1)).argmax() == 1
    assert task.choose(task.activate(task.damp(logits, damping(0.99))).tolist()) == ["b"]


def test_damping_neither_adds_nor_removes_one_of_several_labels():
    task, logits = MultiLabel(["a", "b", "c"], [0.3, 0.6, 0.3]), torch.tensor([9.0, 0.0, -5.0])
    damped = task.activate(task.damp(logits, 1))
    assert task.answer(damped.tolist()) == (["a"], pytest.approx(0.37, abs=1e-3))
    torch.testing.assert_close(damped[1:], logits[1:].sigmoid())


def test_a_reference_counts_labels_and_buckets_as_a_server_will():
    found = Reference.of(["a", "b"], [["a"], ["a", "b"], [], ["a"]], [0.9, 1, 0.2, 0.95], [0] * 4)
    assert (found.labels, found.no_label) == ({"a": 0.75, "b": 0.25}, 0.25)
    assert found.confidence == Histogram(
        edges=(0.5, 0.7, 0.9, 0.99), shares=(0.25, 0, 0, 0.5, 0.25)
    )
    assert [found.confidence.bucket(value) for value in (0.2, 0.9, 1)] == [0, 3, 4]
