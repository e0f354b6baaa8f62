import random

import pytest
import torch

from gptclf.backends import CPU
from gptclf.errors import GptclfError, InputError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import hash_tensor
from gptclf.records.config import RunConfig
from gptclf.training.finetune import make_settings
from tests.support import METHODS, WORDS, dataset_of, row_of, same_weights, toy_rows, train


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", [torch.float32, None])
def test_each_method_learns_and_leaves_the_base_bit_identical(tiny, method, precision):
    dataset = dataset_of(toy_rows(150))
    engine = Engine(tiny, CPU, precision)
    _, training, scores = train(engine, dataset, method=method, lr=1e-2, epochs=6)
    assert training.epochs[-1].train_loss < 0.8 * training.epochs[0].train_loss
    assert scores.test.accuracy > 0.85
    assert {n: hash_tensor(t) for n, t in tiny.model.state_dict().items()} == tiny.tensor_hashes


@pytest.mark.parametrize("method", METHODS)
def test_the_same_seed_gives_the_same_weights(tiny, method):
    engine = Engine(tiny, CPU)
    first = train(engine, method=method)
    assert same_weights(first, train(engine, method=method))
    assert not same_weights(first, train(engine, method=method, seed=1))


def test_test_rows_have_no_say_in_the_weights(engine):
    rows, other = toy_rows(), toy_rows(10, seed=5)
    wrong = [row_of(row.text + " now", "offer") for row in other[:7]]
    assert same_weights(*(train(engine, dataset_of(rows, test=test)) for test in (other, wrong)))


@pytest.mark.parametrize("method", METHODS)
def test_the_epoch_with_the_lowest_validation_loss_is_the_one_kept(engine, method):
    rows = toy_rows()
    # Validation contradicts training, so later epochs do worse on it.
    validation = [row_of(a.text, b.labels[0]) for a, b in zip(rows[:60], rows[60:], strict=False)]
    dataset, files = dataset_of(rows, validation=validation), {"data": "a", "validation": "b"}
    classifier, training, _ = train(engine, dataset, method=method, epochs=4, lr=1e-2, **files)
    losses = [epoch.validation_loss for epoch in training.epochs]
    assert training.chosen_epoch == losses.index(min(losses)) + 1 < 4
    texts = [engine.encode(classifier, row.text).tokens for row in validation]
    served = engine.classify(classifier, texts)[:, dataset.labels.index("plans")]
    # A tuned method's bias is then folded into its weight, which is not exact.
    tolerance = 1e-4 if method in METHODS[:2] else 0.05
    assert -served.log().mean() == pytest.approx(min(losses), abs=tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_with_too_few_rows_to_hold_out_nothing_is_claimed(engine, method):
    _, training, scores = train(engine, dataset_of(toy_rows(1)), method=method)
    assert (scores.validation, scores.test, training.chosen_epoch) == (None, None, 2)
    assert scores.unevaluated == ["offer", "plans", "thanks"]


def test_unknown_labels_count_as_wrong_and_seen_rows_are_scored_apart(engine):
    rows = toy_rows()
    held_out = [rows[0], row_of("something else", "unheard")]
    _, _, scores = train(engine, dataset_of(rows, validation=held_out, test=held_out))
    assert scores.validation.accuracy == scores.test.accuracy == 0.5
    assert (scores.test_unseen.rows, scores.test_unseen.accuracy) == (1, 0)


def test_texts_up_to_the_context_train_and_those_cut_are_counted(engine):
    dataset = dataset_of([*toy_rows(), row_of("free " * 999, "offer")])
    assert train(engine, dataset, max_tokens=318)[1].truncated == 1
    with pytest.raises(InputError, match="room for 318"):
        train(engine, dataset, max_tokens=319)


@pytest.mark.parametrize(
    ("method", "rows", "epochs", "batch_size"),
    [
        ("readout", 200, 10, 32),
        ("readout", 9000, 10, 64),
        ("readout", 90_000, 2, 64),
        ("readout", 900_000, 1, 64),
        ("lora", 200, 10, 32),
        ("lora", 1000, 5, 32),
        ("lora", 90_000, 1, 32),
    ],
)
def test_the_defaults_follow_the_number_of_rows(method, rows, epochs, batch_size):
    settings = make_settings(RunConfig(method=method), rows)
    assert (settings.epochs, settings.batch_size) == (epochs, batch_size)


def test_by_default_training_goes_on_while_validation_improves_and_no_longer(engine):
    rows = toy_rows(100)
    contrary = [row_of(a.text, b.labels[0]) for a, b in zip(rows[:60], rows[100:], strict=False)]
    learning, stalling = (
        train(engine, dataset_of(rows, validation=held_out), epochs=None, batch_size=5)[1]
        for held_out in (toy_rows(20, seed=3), contrary)
    )
    assert len(learning.epochs) > len(stalling.epochs)
    assert len(stalling.epochs) <= 4
    assert not stalling.under_trained


@pytest.mark.parametrize("method", METHODS[:2])
def test_validation_rows_are_learned_once_they_have_been_scored(engine, method):
    """Only they have the word "zebra". A file of them that the user gives stays held out."""
    zebras = [row_of(f"zebra zebra {'zebra ' * (n % 5)}{n}", "thanks") for n in range(30)]
    others = [row_of(f"zebra {n} {'zebra ' * (n % 5)}", "offer") for n in range(6)]
    dataset = dataset_of(
        toy_rows() + others, validation=toy_rows(10, seed=3) + zebras[:20], test=zebras[20:]
    )
    _, training, scores = train(engine, dataset, method=method)
    _, apart, its_scores = train(
        engine, dataset, method=method, validation="held-out.csv", data="x"
    )
    assert (training.learned_validation, apart.learned_validation) == (True, False)
    assert scores.validation == its_scores.validation
    assert scores.test.accuracy > its_scores.test.accuracy + 0.5


def test_a_frozen_body_reads_both_ends_of_a_long_text(engine):
    filler = "the you to now at " * 20
    dataset = dataset_of([row_of(filler + row.text, *row.labels) for row in toy_rows()])
    classifier, _, scores = train(engine, dataset, max_tokens=24)
    assert scores.test.accuracy > 0.85
    text = f"call {filler} zebra"
    whole = classifier.spec.encoding.model_copy(update={"max_tokens": 999})
    tokens = whole.encode(engine.base.tokenizer, text).tokens
    assert engine.encode(classifier, text).tokens == tokens[:13] + tokens[-12:]


def test_a_diverged_run_fails_clearly(engine):
    with pytest.raises(GptclfError, match="diverged in epoch 1"):
        train(engine, lr=1e30)


def test_a_rare_class_keeps_its_recall(engine):
    rows = toy_rows(400)
    common, rare = rows[:400], rows[400:800]
    test = common[:50] + rare[:50]
    _, _, scores = train(engine, dataset_of(common[50:] + rare[50:60], test=test))
    assert scores.test.classes["plans"].recall > 0.8


def test_several_labels_are_learned_with_a_threshold_for_each(engine):
    rows = toy_rows(150)
    pairs = zip(rows[:300], rows[150:], strict=True)
    both = [row_of(f"{a.text} {b.text}", *a.labels, *b.labels) for a, b in pairs]
    classifier, _, scores = train(engine, dataset_of(rows + both))
    assert len(set(classifier.spec.thresholds)) == 3
    assert scores.test.macro_f1 > 0.9
    with pytest.raises(InputError, match="one label for each row"):
        train(engine, dataset_of(rows + both), target_precision=0.9)


def test_with_noisy_labels_the_probabilities_are_calibrated(engine):
    pick = random.Random(0)
    rows = [
        row_of(row.text, pick.choice(list(WORDS))) if pick.random() < 0.3 else row
        for row in toy_rows(800)
    ]
    pick.shuffle(rows)
    dataset = dataset_of(rows[:600], validation=rows[600:1200], test=rows[1200:])
    scores = train(engine, dataset, epochs=None)[2].test
    assert scores.accuracy < 0.85
    assert scores.calibration_error < 0.07  # sampling alone gives 0.03 on 1,200 rows
