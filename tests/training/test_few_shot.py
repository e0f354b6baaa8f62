import pytest
import torch
from torch.nn import functional as F

from gptclf.backends import CPU
from gptclf.classifiers.tasks import SingleLabel
from gptclf.data.dataset import build_dataset
from gptclf.data.reader import Labelled
from gptclf.data.unlabelled import as_unlabelled
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.records.config import RunConfig
from gptclf.training import few_shot
from gptclf.training.distributed import ONE_WORKER
from gptclf.training.few_shot import FewShotTrainer, assign_folds
from gptclf.training.finetune import make_settings, make_spec
from gptclf.training.kernel_ridge import (
    Texts,
    class_shares,
    cross_validate,
    fit,
    fit_and_validate,
    most_telling,
)
from gptclf.training.zero_shot import as_words, word_directions
from tests.simulated_device import DEVICE, simulated_device
from tests.support import WORDS, reference_model, row_of, same_weights, toy_rows
from tests.training.test_distributed import together

TASK = SingleLabel(["a", "b", "c"])


def clusters(sizes=(80, 80, 80), hint=1.0, apart=1.0, seed=0):
    """Texts around three centres, and names that hint at the truth through noise."""
    torch.manual_seed(seed)
    truth = torch.arange(3).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    features = apart * torch.randn(3, 60)[truth] + 1.5 * torch.randn(len(truth), 60)
    features = F.normalize(features - features.mean(0))
    names = hint * F.one_hot(truth) + torch.randn(len(truth), 3)
    return Texts(features @ features.T, names / names.std()), truth


def marks(truth):
    return F.one_hot(truth, 3).bool()


def accuracy(texts, truth, known, unlabelled=True):
    seen = torch.arange(len(truth) if unlabelled else known)
    found = fit(texts.only(seen), marks(truth)[:known], TASK)
    logits = found.logits(texts.similarity[:, seen], texts.names)
    return float((logits.argmax(1) == truth)[known:].float().mean())


def test_texts_that_are_alike_mend_each_others_guesses():
    texts, truth = clusters()
    assert (texts.names.argmax(1) == truth).float().mean() < 0.7
    assert accuracy(texts, truth, known=0) > 0.95


@pytest.mark.parametrize("unlabelled", [True, False])
def test_labelled_rows_overrule_misleading_names(unlabelled):
    texts, truth = clusters(hint=-1.5)
    assert accuracy(texts, truth, known=0) < 0.1
    assert accuracy(texts, truth, 24, unlabelled) > 0.88


def test_good_names_carry_rows_that_teach_nothing():
    texts, truth = clusters(hint=4, apart=0)
    assert accuracy(texts, truth, 24, unlabelled=False) > 0.9


def test_labelled_rows_of_one_class_do_not_swallow_the_others():
    texts, truth = clusters()
    assert accuracy(texts.only(truth.argsort()), truth.sort().values, 12) > 0.95


def test_labelled_rows_show_that_a_class_is_rare():
    texts, truth = clusters(sizes=(240, 30, 30))
    assert accuracy(texts, truth, known=40) > 0.9 > accuracy(texts, truth, known=0)


@pytest.mark.parametrize(
    ("counts", "low", "high"),
    [((0, 0), 0.5, 0.5), ((12, 0), 0.5, 0.5), ((9, 7), 0.5, 0.5), ((56, 8), 0.84, 0.88)],
)
def test_shares_stay_even_until_the_rows_clearly_are_not(counts, low, high):
    targets = F.one_hot(torch.arange(2).repeat_interleave(torch.tensor(counts)), 2).bool()
    assert low <= class_shares(targets)[0] <= high


@pytest.mark.parametrize("each", [8, 24])
def test_cross_validation_finds_nothing_in_noise(each):
    """Features that were centred together could give a held-out row's label away."""
    right = []
    for seed in range(12):
        texts, truth = clusters((each,) * 3, hint=0, apart=0, seed=seed)
        known = truth[:24]
        folds = known.argsort().argsort() % 8
        logits = cross_validate(texts, marks(known), folds, TASK)
        right.append((logits.argmax(1) == known).float())
    assert torch.cat(right).mean() < 0.4


def test_cross_validation_takes_the_confidence_out_of_guesses_that_are_wrong():
    texts, truth = clusters(hint=0, apart=0)
    found, _ = fit_and_validate(texts, marks(truth[:60]), torch.arange(60) % 8, TASK)
    assert found.logits(texts.similarity, texts.names)[60:].softmax(1).amax(1).mean() < 0.5


def test_folds_are_even_in_each_class_and_keep_a_text_together():
    rows = [*toy_rows(each=16), row_of("Both ways", "offer"), row_of("both  ways", "plans")]
    folds = assign_folds(rows)
    assert folds[-1] == folds[-2]
    assert {int(n) for own in folds[:-2].split(16) for n in own.bincount()} <= {1, 2, 3}


def test_the_texts_to_label_cover_the_classes_and_avoid_what_is_known():
    texts, truth = clusters()
    assert truth[most_telling(texts.similarity, 0, 6)].unique().tolist() == [0, 1, 2]
    chosen = most_telling(texts.only(truth.argsort()).similarity, known=70, count=4)
    assert min(chosen) >= 80  # the first class has 80 texts
    assert sorted(most_telling(texts.similarity[:9, :9], 4, 30)) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("label", "words"),
    [("card_arrival", "card arrival"), ("LostCard", "lost card"), ("-", "-"), ("好评", "好评")],
)
def test_a_name_is_read_as_words(label, words):
    assert as_words(label) == words


def test_the_words_directions_give_transformers_logits(family, family_folder):
    reference, words = reference_model(family_folder), [[5, 9], [7]]
    body = reference.base_model
    norm = getattr(body, "ln_f", None) or body.norm
    states = F.layer_norm(torch.randn(6, norm.weight.numel()), norm.weight.shape)
    logits = reference.lm_head(norm(states))
    wanted = torch.stack([logits[:, own].mean(1) for own in words], 1)
    found = states @ word_directions(family.base.model, words).T
    torch.testing.assert_close(found - found.mean(0), wanted - wanted.mean(0), atol=1e-3, rtol=0)


def trained(engine, rows=None, workers=ONE_WORKER, **settings):
    files = {
        "train": Labelled(rows or toy_rows(each=5), "", ""),
        "test": Labelled(toy_rows(each=20, seed=1), "", ""),
        "unlabelled": as_unlabelled([row.text for row in toy_rows(each=15, seed=2)], "", []),
    }
    dataset, config = build_dataset(files, {}, 0, few_shot=True), RunConfig(**settings)
    trainer = FewShotTrainer(engine, make_settings(config, 1, "few-shot"), workers=workers)
    return trainer.train(make_spec(config, engine.base, dataset), dataset)


def test_every_family_serves_the_very_fit_that_was_made(family, monkeypatch):
    seen = []

    def watched(texts, *rest):
        found, logits = fit_and_validate(texts, *rest)
        seen.append(found.logits(texts.similarity, texts.names)[:15].softmax(1))
        return found, logits

    monkeypatch.setattr(few_shot, "fit_and_validate", watched)
    done = trained(family)
    texts = [row.text for row in few_shot.distinct(toy_rows(each=5))]
    tokens = [family.encode(done.classifier, text).tokens for text in texts]
    torch.testing.assert_close(family.classify(done.classifier, tokens), seen[0], atol=5e-3, rtol=0)
    assert (done.classifier.spec.labels, done.evaluation.test.accuracy > 0.6) == (
        sorted(WORDS),
        True,
    )


def test_repeats_and_the_files_order_change_nothing(engine):
    rows = toy_rows(each=5)
    first, second = trained(engine, rows), trained(engine, rows[::-1] * 3)
    assert same_weights(first, second)
    assert second.evaluation.validation.rows == 15


def test_cross_validation_chooses_where_to_abstain(engine):
    done = trained(engine, toy_rows(each=12), target_precision=0.9)
    assert len(done.classifier.spec.thresholds) == 3
    assert done.evaluation.test.abstention.precision > 0.8


def test_a_gpu_gives_the_cpus_classifier(engine, tiny_folder):
    with simulated_device():
        found = trained(Engine(load_base(tiny_folder, DEVICE), DEVICE)).predictions
    wanted = trained(engine).predictions
    assert sum(a.chosen != b.chosen for a, b in zip(found, wanted, strict=True)) <= 3  # in bf16


def test_workers_share_the_texts_and_end_with_one_classifier(engine, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = together(2, lambda team: trained(Engine(engine.base, CPU), workers=team))
    assert same_weights(first, second)
    assert same_weights(first, trained(engine), 1e-3)
