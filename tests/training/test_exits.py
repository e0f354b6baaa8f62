import json
import random

import pytest
import torch

import gptclf
from gptclf.backends import CPU
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.records.config import RunConfig
from gptclf.training import exits, finetune
from gptclf.training.exits import allowed_losses, needed_margin, reserve_rows
from tests.support import (
    dataset_of,
    row_of,
    run_here,
    same_weights,
    save_rows,
    save_tiny_gpt,
    toy_rows,
    train,
)

pytestmark = pytest.mark.slow

ROWS = toy_rows(each=400)


# The toy data has 120 validation rows, which can bound a cost of five points and no less.
LENIENT = {"max_exit_cost": 0.05}


def margin_for(margins, changed=(), max_changes=0, lowest=exits.MIN_FIRST_MARGIN):
    flags = torch.zeros(len(margins), dtype=torch.bool)
    flags[list(changed)] = True
    return needed_margin(torch.tensor(margins), flags, max_changes, lowest)


def test_the_margin_is_the_lowest_at_which_few_answers_change():
    margins = [10.0, 9, 8, 7, 6, 5, 4, 3, 1, 0]
    assert margin_for(margins) == 3  # no text leaves unless the exit is fairly sure
    assert margin_for(margins, lowest=exits.MIN_LATER_MARGIN) == 1
    assert margin_for(margins, changed=[4]) == 7
    assert margin_for(margins, changed=[4], max_changes=1) == 3
    assert margin_for(margins, changed=[3, 4, 5], max_changes=2) == 6
    assert margin_for(margins, changed=[2]) == torch.inf  # too few would leave
    assert margin_for([]) == torch.inf


@pytest.mark.parametrize(
    ("rows", "losses"), [(2994, -1), (2995, 0), (4741, 0), (4742, 1), (10_000, 4), (100_000, 83)]
)
def test_the_losses_allowed_are_those_of_clopper_and_pearsons_bound(rows, losses):
    assert allowed_losses(rows, 0.001) == losses


def test_by_default_an_exit_needs_thousands_of_validation_rows():
    for rows, reserved in [(3494, 0), (3495, 2995), (8000, 4000)]:
        texts = [[n] for n in range(rows)]
        assert len(reserve_rows(texts, torch.arange(rows), RunConfig().max_exit_cost)) == reserved


def test_the_reserved_rows_choose_nothing(engine, monkeypatch):
    """Where they are all wrong anyway no exit can lose one, so their labels must change nothing."""
    dataset, reserved, real = dataset_of(ROWS), [], finetune.reserve_rows
    monkeypatch.setattr(finetune, "reserve_rows", lambda *a: reserved.append(real(*a)) or real(*a))
    first = train(engine, dataset, **LENIENT)
    validation = dataset.splits["validation"]
    for at in (reserved[0] - len(dataset.splits["train"])).tolist():
        validation[at] = row_of(validation[at].text, "unheard")
    second = train(engine, dataset, **LENIENT)
    assert first[0].spec.exits == second[0].spec.exits != ()
    assert same_weights(first, second)


def test_an_exit_that_only_the_reserved_rows_show_to_lose_is_dropped(engine, monkeypatch):
    real = exits.ExitFitter._add

    def harmful(self, depth, *rest):
        added = real(self, depth, *rest)
        if added:
            self.classifier.exits[str(depth)].head.bias[0] += 50
        return added

    monkeypatch.setattr(exits.ExitFitter, "_add", harmful)
    classifier, _, scores = train(engine, dataset_of(ROWS), **LENIENT)
    assert (classifier.spec.exits, len(classifier.exits)) == ((), 0)
    assert scores.test.accuracy > 0.97


@pytest.mark.parametrize("method", ["readout", "linear"])
def test_an_easy_task_gets_a_first_exit_and_its_scores_are_those_as_served(engine, method):
    dataset = dataset_of(ROWS)
    classifier, _, scores = train(engine, dataset, method=method, **LENIENT)
    (first,) = classifier.spec.exits
    assert (first.depth, first.leaving > 0.5, scores.test.accuracy > 0.97) == (0, True, True)
    assert first.margin >= exits.MIN_FIRST_MARGIN
    texts = [engine.encode(classifier, row.text).tokens for row in dataset.splits["validation"]]
    confidence = engine.classify(classifier, texts).amax(1).mean().item()
    recorded = sum(b.rows * b.confidence for b in scores.validation.calibration) / len(texts)
    assert recorded == pytest.approx(confidence, abs=1e-4)


def test_texts_unlike_the_training_rows_get_the_whole_classifiers_answer(engine):
    longer = [row_of(f"now you at the {row.text} to you", *row.labels) for row in ROWS]
    classifier = train(engine, dataset_of(longer), **LENIENT)[0]
    words = sorted({word for row in ROWS for word in row.text.split()})
    asks = [(classifier, engine.encode(classifier, text).tokens) for text in words]
    whole = [query.logits for query in engine.trace(classifier, [text for _, text in asks])]
    torch.testing.assert_close([one.own_logits for one in engine.outputs(asks)], whole)
    classifier.exits["0"].scale.zero_()
    early = [one.own_logits for one in engine.outputs(asks)]
    assert not torch.allclose(torch.stack(early), torch.stack(whole), atol=0.5)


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
    classifier, _, scores = train(engine, dataset, max_exit_cost=0.02)
    assert classifier.spec.exits
    assert (classifier.spec.exits[0].depth > 0, scores.test.accuracy) == (True, 1)


def test_there_is_no_exit_without_evidence_or_when_none_is_wanted(engine):
    pick = random.Random(0)
    noise = [row_of(row.text, pick.choice("ab")) for row in ROWS]
    several = [row_of(row.text, *row.labels, *["extra"] * (n % 2)) for n, row in enumerate(ROWS)]
    for rows, options in [(toy_rows(), {}), (noise, {}), (several, {}), (ROWS, {"early_exit": 0})]:
        assert train(engine, dataset_of(rows), epochs=1, **LENIENT | options)[0].spec.exits == ()
    assert train(engine, dataset_of(ROWS), epochs=1)[0].spec.exits == ()  # too few for the default


def test_a_text_that_recurs_is_never_reserved():
    texts = [[n] for n in range(100)] + [[n] for n in range(50, 250)] + [[200]]
    reserved = reserve_rows(texts, torch.arange(100, 301), 0.05).tolist()
    assert (len(reserved), {texts.count(texts[row]) for row in reserved}) == (100, {1})
    assert not len(reserve_rows(texts[:1] * 301, torch.arange(100, 301), 0.05))


def test_exits_are_stored_gated_and_served(job, tmp_path):
    store, version = run_here(job, data=save_rows(tmp_path / "many.csv", ROWS), **LENIENT)
    assert (len(version.manifest().spec.exits), version.latest_report().passed) == (1, True)
    loaded = gptclf.load("toy", store=store)
    assert loaded.predict(["free prize cash", "thanks lovely great"]) == ["offer", "thanks"]


def test_the_option_reaches_the_plan(gptclf, job, tmp_path):
    options = "--base", job["base"], "--suite", job["suite"], "--name", "toy", "--no-early-exit"
    assert gptclf("prepare", job["data"], *options)[0] == 0
    (plan,) = tmp_path.rglob("plan.json")
    assert json.loads(plan.read_text())["settings"]["early_exit"] is False
