import pytest
import torch
from torch.nn import functional as F

from gptclf.backends import CPU
from gptclf.classifiers.tasks import SingleLabel
from gptclf.data.dataset import Dataset
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.progress import SILENT
from gptclf.records.classifier import Tokenization
from gptclf.records.config import RunConfig
from gptclf.training import pseudo_labels
from gptclf.training.distributed import ONE_WORKER
from gptclf.training.finetune import make_spec
from gptclf.training.pseudo_labels import class_shares, guess, most_telling, surest, with_guesses
from gptclf.training.zero_shot import QUESTION, ZeroShot, as_words, standard_scores, zero_shot
from tests.simulated_device import DEVICE, simulated_device
from tests.support import WORDS, reference_model, toy_rows
from tests.training.test_distributed import together

TASK = SingleLabel(["a", "b", "c"])


def clusters(sizes=(80, 80, 80), hint=1.0, seed=0):
    """Texts around three centres, and names that hint at the truth through noise."""
    torch.manual_seed(seed)
    truth = torch.arange(3).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    features = torch.randn(3, 60)[truth] + 1.5 * torch.randn(len(truth), 60)
    features = F.normalize(features - features.mean(0))
    names = standard_scores(hint * F.one_hot(truth) + torch.randn(len(truth), 3))
    return ZeroShot(names, features @ features.T), truth


def accuracy(asked, truth, known):
    logits = guess(asked, F.one_hot(truth, 3)[:known].bool(), TASK)
    return float((logits.argmax(1) == truth)[known:].float().mean())


def test_texts_that_are_alike_mend_each_others_guesses():
    asked, truth = clusters()
    assert (asked.scores.argmax(1) == truth).float().mean() < 0.7
    assert accuracy(asked, truth, known=0) > 0.95


def test_labelled_rows_overrule_misleading_names():
    asked, truth = clusters(hint=-1.5)
    assert accuracy(asked, truth, known=0) < 0.1
    assert accuracy(asked, truth, known=24) > 0.9


def test_labelled_rows_of_one_class_do_not_swallow_the_others():
    (names, similarity), truth = clusters()
    order = truth.argsort()
    assert accuracy(ZeroShot(names[order], similarity[order][:, order]), truth[order], 12) > 0.95


def test_labelled_rows_show_that_a_class_is_rare():
    asked, truth = clusters(sizes=(240, 30, 30))
    assert accuracy(asked, truth, known=40) > 0.9 > accuracy(asked, truth, known=0)


@pytest.mark.parametrize(
    ("counts", "low", "high"),
    [((0, 0), 0.5, 0.5), ((12, 0), 0.5, 0.5), ((9, 7), 0.5, 0.5), ((56, 8), 0.84, 0.88)],
)
def test_shares_stay_even_until_the_rows_clearly_are_not(counts, low, high):
    targets = F.one_hot(torch.arange(2).repeat_interleave(torch.tensor(counts)), 2).bool()
    assert low <= class_shares(targets)[0] <= high


def test_the_shortcut_equals_fitting_without_each_text():
    (_, similarity), _ = clusters(sizes=(4, 4, 4))
    ridge, targets = torch.rand(8) + 0.3, torch.randn(8, 3)
    found = pseudo_labels._leave_one_out(similarity, ridge) @ targets
    for at in range(12):
        others = [row for row in range(8) if row != at]
        gram = similarity[others][:, others] + ridge[others].diag()
        wanted = similarity[at, others] @ torch.linalg.solve(gram, targets[others])
        torch.testing.assert_close(found[at], wanted, atol=1e-4, rtol=0)


def test_each_class_keeps_its_own_surest_guesses():
    margins = torch.tensor([9.0, 6, 8, 7, -0.1, -0.4, -0.3, -0.2])
    assert surest(torch.stack([margins, -margins], 1)) == [0, 2, 3, 5, 6, 7]


def test_the_texts_to_label_cover_the_classes_and_avoid_what_is_known():
    (_, similarity), truth = clusters()
    assert sorted(truth[most_telling(similarity, 0, 6)].unique().tolist()) == [0, 1, 2]
    order = truth.argsort()
    chosen = most_telling(similarity[order][:, order], known=70, count=4)
    assert min(chosen) >= 80  # the first class has 80 texts
    assert sorted(most_telling(similarity[:9, :9], 4, 30)) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("label", "words"),
    [("card_arrival", "card arrival"), ("LostCard", "lost card"), ("-", "-"), ("好评", "好评")],
)
def test_a_name_is_read_as_words(label, words):
    assert as_words(label) == words


def guessed(engine, workers=ONE_WORKER):
    rows = toy_rows(each=15)
    splits = {"train": rows[::15], "validation": [], "test": []}
    texts = [row.text for row in rows if row not in splits["train"]]
    described = {label: " ".join(words) for label, words in WORDS.items()}
    dataset = Dataset(sorted(WORDS), False, splits, [], unlabelled=texts, descriptions=described)
    spec = make_spec(RunConfig(), engine.base, dataset)
    dataset, guessing = with_guesses(engine, spec, dataset, workers, SILENT)
    return dataset.splits["train"], guessing


def test_every_family_guesses_better_than_chance(family):
    rows, guessing = guessed(family)
    assert len(rows) == 3 + guessing.rows
    assert len(set(rows) & set(toy_rows(each=15))) > 0.6 * len(rows)


def test_a_gpu_reads_the_texts_as_the_cpu_does(engine, tiny_folder):
    encoding = Tokenization(start_token=engine.base.tokenizer.start, max_tokens=20)
    asked = encoding, [row.text for row in toy_rows(each=15)], list(WORDS), ONE_WORKER, SILENT
    with simulated_device():
        found = zero_shot(Engine(load_base(tiny_folder, DEVICE), DEVICE), *asked)
    torch.testing.assert_close(found, zero_shot(engine, *asked), atol=0.15, rtol=0)  # in bf16


def test_workers_share_the_texts_and_agree_on_the_guesses(engine, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = together(2, lambda team: guessed(Engine(engine.base, CPU), team))
    assert first == second
    assert first[0] == guessed(engine)[0]


def test_the_names_likelihoods_are_those_of_transformers(engine, tiny_folder, monkeypatch):
    tokenizer, seen = engine.base.tokenizer, []
    encoding = Tokenization(start_token=tokenizer.start, max_tokens=20)
    texts, names = ["Call me", "Claim your prize now", "See you at the cafe"], ["good luck", "time"]
    monkeypatch.setattr(
        "gptclf.training.zero_shot.standard_scores", lambda x: seen.append(x) or standard_scores(x)
    )
    zero_shot(engine, encoding, texts, names, ONE_WORKER, SILENT)
    reference, wanted = reference_model(tiny_folder), []
    for text in texts:
        tokens = encoding.encode(tokenizer, text).tokens + tokenizer.encode(QUESTION, "text")
        logprobs = reference(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
        wanted.append([logprobs[tokenizer.encode(f" {name}")].mean().item() for name in names])
    found, wanted = standard_scores(seen[0]), standard_scores(torch.tensor(wanted))
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=0)
