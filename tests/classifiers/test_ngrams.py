import random

import pytest
import torch

from gptclf.classifiers.ngrams import NgramHead, buckets_for
from gptclf.classifiers.tasks import MultiLabel, SingleLabel
from gptclf.training.linear_fits import fit_ngram_head
from tests.support import dataset_of, row_of, train


@pytest.mark.parametrize("task", [SingleLabel("ab"), MultiLabel("ab")])
def test_it_tells_classes_apart_that_differ_only_in_the_order_of_two_tokens(task):
    pick = random.Random(0)
    texts = [
        [0, *pick.choices(range(10, 900), k=pick.randint(0, 20)), *[[1, 2], [2, 1]][n % 2]]
        for n in range(300)
    ]
    targets, head = task.targets([["ab"[n % 2]] for n in range(300)]), NgramHead(4096, 2)
    fit_ngram_head(head, texts[:200], targets[:200], task, torch.zeros(2))
    assert task.is_right(head(texts[200:]), targets[200:]).float().mean() > 0.9


def test_repeating_words_makes_it_no_surer():
    head = NgramHead(4096, 3)
    head.weight.normal_()
    twice, often = head([[0, 5, 6, 5, 6], [0, *[5, 6] * 100]])
    torch.testing.assert_close(twice, often)


@pytest.mark.parametrize("classes", [2, 77, 1000])
def test_its_weights_take_at_most_8_mib(classes):
    assert 2**20 <= NgramHead(buckets_for(classes), classes).weight.nbytes <= 2**23


def test_a_classifier_knows_codes_that_its_frozen_base_cannot_tell_apart(engine):
    """Each of 150 codes belongs to a class at random, which is too much for a width of 32."""
    pick = random.Random(0)
    letters = "bcdfghjklmnpqrstvwxz"
    codes = pick.sample([first + second for first in letters for second in letters], 150)
    rows = [
        row_of(f"{pick.randrange(1000)} {code}", "xyz"[n % 3]) for n, code in enumerate(codes * 8)
    ]
    dataset = dataset_of(rows[:900], validation=rows[900:1050], test=rows[1050:])
    classifier, _, scores = train(engine, dataset)
    assert scores.test.accuracy > 0.9
    classifier.ngram_head = None
    texts = [engine.encode(classifier, row.text).tokens for row in rows[1050:]]
    right = engine.classify(classifier, texts).argmax(1) == torch.arange(150) % 3
    assert right.float().mean() < 0.8
