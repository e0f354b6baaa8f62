import json
import random

import pytest
import torch

import gptclf
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.device import CPU
from gptclf.training import exits
from gptclf.training.exits import needed_lead
from tests.support import dataset_of, row_of, run_here, save_rows, save_tiny_gpt, toy_rows, train

ROWS = toy_rows(each=400)


def lead_for(leads, wrong_early=(), wrong_finally=(), rows=1000, least=exits.LEAST_FIRST_LEAD):
    """Class 0 is right, and the rows listed get class 1."""
    early, final = torch.zeros(2, len(leads), dtype=torch.long)
    early[list(wrong_early)], final[list(wrong_finally)] = 1, 1
    truth = torch.tensor([True, False]).expand(len(leads), 2)
    return needed_lead(torch.tensor(leads), (early, final), truth, rows, least)


def test_the_lead_is_the_lowest_at_which_validation_loses_nothing():
    leads = [10.0, 9, 8, 7, 6, 5, 4, 3, 1, 0]
    assert lead_for(leads) == 3  # no text leaves unless the exit is fairly sure
    assert lead_for(leads, least=exits.LEAST_LATER_LEAD) == 1
    assert lead_for(leads, wrong_early=[4]) == 7
    assert lead_for(leads, wrong_early=[4], wrong_finally=[5]) == 3  # one lost, and one won
    assert lead_for(leads, wrong_early=[4], wrong_finally=[4]) == 3  # wrong anyway
    assert lead_for(leads, wrong_finally=[3, 4, 5]) == 6  # even gains may change only a few
    assert lead_for(leads, wrong_finally=[3], rows=400) == 8
    assert lead_for(leads, wrong_early=[2]) == torch.inf  # too few would leave
    assert lead_for(leads, rows=300) == torch.inf  # too few to show anything
    assert lead_for([]) == torch.inf


@pytest.mark.parametrize("method", ["readout", "linear"])
def test_an_easy_task_gets_a_first_exit_and_its_scores_are_those_as_served(engine, method):
    dataset = dataset_of(ROWS)
    classifier, _, scores = train(engine, dataset, method=method)
    (first,) = classifier.spec.exits
    assert (first.depth, first.leaving > 0.5, scores.test.accuracy > 0.97) == (0, True, True)
    assert first.lead >= exits.LEAST_FIRST_LEAD
    texts = [engine.encode(classifier, row.text).tokens for row in dataset.sides["validation"]]
    confidence = engine.classify(classifier, texts).amax(1).mean().item()
    recorded = sum(b.rows * b.confidence for b in scores.validation.calibration) / len(texts)
    assert recorded == pytest.approx(confidence, abs=1e-4)


def test_texts_unlike_the_training_rows_get_the_whole_classifiers_answer(engine):
    longer = [row_of(f"now you at the {row.text} to you", *row.labels) for row in ROWS]
    classifier = train(engine, dataset_of(longer))[0]
    words = sorted({word for row in ROWS for word in row.text.split()})
    asks = [(classifier, engine.encode(classifier, text).tokens) for text in words]
    whole = engine.logits(asks, whole=True)
    torch.testing.assert_close(engine.logits(asks), whole)
    classifier.exits["0"].scale.zero_()
    assert not torch.allclose(torch.stack(engine.logits(asks)), torch.stack(whole), atol=0.5)


def ordered_rows(count):
    """The last word decides. Both occur in every text, so a mean of embeddings says nothing."""
    pick, rows = random.Random(0), {}
    while len(rows) < count:
        pair = pick.sample(["good", "free"], 2)
        rows[" ".join(pick.choices(["the", "you", "to", "now", "at"], k=5) + pair)] = pair[1]
    return [row_of(*item) for item in rows.items()]


def test_where_word_order_decides_texts_leave_only_after_some_blocks(tmp_path):
    engine = Engine(load_base(save_tiny_gpt(tmp_path, family="llama")), CPU, torch.float32)
    rows = ordered_rows(1400)
    dataset = dataset_of(rows[:900], validation=rows[900:1300], test=rows[1300:])
    classifier, _, scores = train(engine, dataset)
    assert classifier.spec.exits
    assert (classifier.spec.exits[0].depth > 0, scores.test.accuracy) == (True, 1)


def test_there_is_no_exit_without_evidence_or_when_none_is_wanted(engine):
    pick = random.Random(0)
    noise = [row_of(row.text, pick.choice("ab")) for row in ROWS]
    several = [row_of(row.text, *row.labels, *["extra"] * (n % 2)) for n, row in enumerate(ROWS)]
    for rows, options in [(toy_rows(), {}), (noise, {}), (several, {}), (ROWS, {"early_exit": 0})]:
        assert train(engine, dataset_of(rows), epochs=1, **options)[0].spec.exits == ()


def test_a_repeated_text_never_judges_an_exit_that_was_fitted_to_its_twin(engine, monkeypatch):
    borrowed, real = [], exits.ExitFitter._borrowed

    def spy(self, rows):
        found = real(self, rows)
        borrowed.extend(self.work.texts.count(self.work.texts[row]) for row in found.tolist())
        return found

    monkeypatch.setattr(exits.ExitFitter, "_borrowed", spy)
    train(engine, dataset_of(ROWS + ROWS[::2]), epochs=1)
    assert set(borrowed) == {1}


def test_exits_are_stored_gated_and_served(job, tmp_path):
    store, version = run_here(job, data=save_rows(tmp_path / "many.csv", ROWS))
    assert (len(version.manifest().spec.exits), version.latest_report().passed) == (1, True)
    loaded = gptclf.load("toy", store=store)
    assert loaded.predict(["free prize cash", "thanks lovely great"]) == ["offer", "thanks"]


def test_the_option_reaches_the_plan(gptclf, job, tmp_path):
    options = "--base", job["base"], "--suite", job["suite"], "--name", "toy", "--no-early-exit"
    assert gptclf("prepare", job["data"], *options)[0] == 0
    (plan,) = tmp_path.rglob("plan.json")
    assert json.loads(plan.read_text())["config"]["early_exit"] is False
