import shutil

import pytest
import torch

from gptclf.config import RunConfig
from gptclf.data.reader import Row
from gptclf.errors import GptclfError, InputError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import hash_weights
from gptclf.model.device import CPU
from gptclf.training import cache
from gptclf.training.convex import blend
from gptclf.training.finetune import finetune
from gptclf.training.methods import make_settings, make_spec
from gptclf.training.scores import score
from tests.support import METHODS, dataset_of, toy_rows


def train(engine, dataset=None, **options):
    dataset = dataset or dataset_of(toy_rows())
    config = RunConfig(**{"epochs": 2} | options)
    spec = make_spec(config, engine.base, dataset.labels)
    return finetune(engine, spec, dataset, make_settings(config, len(dataset.sides["train"])))


def same_weights(first, second):
    theirs = second[0].state_dict()
    return all(tensor.equal(theirs[name]) for name, tensor in first[0].state_dict().items())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", [torch.float32, None])
def test_each_method_learns_and_leaves_the_base_bit_identical(tiny, method, precision):
    dataset = dataset_of(toy_rows(150))
    engine = Engine(tiny, CPU, precision)
    _, training, scores = train(engine, dataset, method=method, lr=1e-2, epochs=6)
    assert training.epochs[-1].train_loss < 0.8 * training.epochs[0].train_loss
    assert scores.test.accuracy > 0.85
    assert hash_weights(tiny.model) == tiny.weights_hash


@pytest.mark.parametrize("method", METHODS)
def test_the_same_seed_gives_the_same_weights(tiny, method):
    engine = Engine(tiny, CPU)
    first = train(engine, method=method)
    assert same_weights(first, train(engine, method=method))
    assert not same_weights(first, train(engine, method=method, seed=1))


def test_test_rows_have_no_say_in_the_weights(engine):
    rows, other = toy_rows(), toy_rows(10, seed=5)
    wrong = [Row(row.text + " now", "offer") for row in other[:7]]
    assert same_weights(*(train(engine, dataset_of(rows, test=test)) for test in (other, wrong)))


@pytest.mark.parametrize("method", METHODS)
def test_the_epoch_with_the_lowest_validation_loss_is_the_one_kept(engine, method):
    rows = toy_rows()
    # Validation contradicts training, so later epochs do worse on it.
    validation = [Row(a.text, b.label) for a, b in zip(rows[:60], rows[60:], strict=False)]
    dataset = dataset_of(rows, validation=validation)
    classifier, training, _ = train(engine, dataset, method=method, epochs=4, lr=1e-2)
    losses = [epoch.validation_loss for epoch in training.epochs]
    assert training.chosen_epoch == losses.index(min(losses)) + 1 < 4
    texts = [engine.encode(classifier, row.text).tokens for row in validation]
    served = engine.classify(classifier, texts)[:, dataset.labels.index("plans")]
    assert -served.log().mean() == pytest.approx(min(losses), abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_with_too_few_rows_to_hold_out_nothing_is_claimed(engine, method):
    _, training, scores = train(engine, dataset_of(toy_rows(1)), method=method)
    assert (scores.validation, scores.test, training.chosen_epoch) == (None, None, 2)
    assert scores.unevaluated == ["offer", "plans", "thanks"]


def test_unknown_labels_count_as_wrong_and_seen_rows_are_scored_apart(engine):
    rows = toy_rows()
    held_out = [rows[0], Row("something else", "unheard")]
    _, _, scores = train(engine, dataset_of(rows, validation=held_out, test=held_out))
    assert scores.validation.accuracy == scores.test.accuracy == 0.5
    assert (scores.test_unseen.rows, scores.test_unseen.accuracy) == (1, 0)


def test_texts_up_to_the_context_train_and_those_cut_are_counted(engine):
    dataset = dataset_of([*toy_rows(), Row("free " * 999, "offer")])
    assert train(engine, dataset, max_tokens=318)[1].truncated == 1
    with pytest.raises(InputError, match="room for 318"):
        train(engine, dataset, max_tokens=319)


def test_a_diverged_run_fails_clearly(engine):
    with pytest.raises(GptclfError, match="diverged in epoch 1"):
        train(engine, lr=1e30)


@pytest.mark.parametrize("method", METHODS)
def test_the_frozen_pass_is_made_once_whatever_the_epochs(engine, monkeypatch, method):
    passed, real = [], cache.frozen_pass
    monkeypatch.setattr(cache, "frozen_pass", lambda *a: passed.extend(a[1]) or real(*a))
    train(engine, method=method, epochs=3)
    assert len(passed) == 144 + 18 + 1  # training, validation, and a probe for the shapes


@pytest.mark.parametrize("method", METHODS)
def test_spilling_to_disk_gives_the_same_weights(tiny, monkeypatch, method):
    engine = Engine(tiny, CPU)
    in_memory = train(engine, method=method)
    monkeypatch.setattr(cache, "MEMORY_BUDGET", -1)
    assert same_weights(in_memory, train(engine, method=method))


def test_too_little_disk_is_found_before_the_work(engine, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(cache, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(GptclfError, match="Set TMPDIR"):
        train(engine)


def test_blending_trusts_the_head_that_is_right():
    torch.manual_seed(0)
    targets = torch.randint(3, [300])
    good = torch.eye(3)[targets] * 2 + torch.randn(300, 3)
    weights, _ = blend(torch.stack([torch.randn(300, 3) * 2, good], 1), targets)
    assert weights[1] > 5 * weights[0] > 0


def test_scores_match_a_worked_example():
    scores = score([("a", "a"), ("a", "a"), ("a", "b"), ("b", "b"), ("c", "a")])
    assert scores.accuracy == 0.6
    assert scores.macro_f1 == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)
    assert (scores.classes["b"].precision, scores.classes["b"].recall) == (0.5, 1)
