import random

import pytest
import torch

from gptclf.errors import InputError
from gptclf.inference.explain import MAX_WORDS, Ablation, Explanation, Word, explain
from gptclf.records.data import join_fields
from tests.support import WORDS, random_classifier, toy_rows, train


@pytest.fixture(scope="module")
def toy(engine):
    return train(engine)[0]


def log_odds(engine, classifier, words, label):
    (logits,) = engine.logits([(classifier, engine.encode(classifier, " ".join(words)).tokens)])
    return float(logits.double().softmax(0)[classifier.spec.labels.index(label)].logit())


def test_a_weight_is_the_fall_in_log_odds_without_the_word(engine):
    classifier, words = random_classifier(engine.base, "readout"), ["free", "cash", "tonight"]
    found = explain(engine, classifier, " ".join(words), label := classifier.spec.labels[1])
    whole = log_odds(engine, classifier, words, label)
    falls = [
        whole - log_odds(engine, classifier, words[:at] + words[at + 1 :], label) for at in range(3)
    ]
    assert [word.weight for word in found.words] == pytest.approx(falls, abs=1e-3)
    assert found.probability == pytest.approx(float(torch.tensor(whole).sigmoid()), abs=1e-3)


def test_removing_the_top_word_moves_the_answer_more_than_removing_a_random_one(engine, toy):
    pick, after_top, after_random, telling = random.Random(0), [], [], []
    for row in [row for row in toy_rows(12, seed=5) if len(row.text.split()) > 3]:
        found, words = explain(engine, toy, row.text), row.text.split()
        top = max(range(len(words)), key=lambda at: found.words[at].weight)
        telling.append(words[top] in WORDS[found.label])
        for at, odds in (top, after_top), (pick.randrange(len(words)), after_random):
            odds.append(log_odds(engine, toy, words[:at] + words[at + 1 :], found.label))
    assert sum(after_top) / len(telling) < sum(after_random) / len(telling) - 0.3
    assert sum(telling) > 0.8 * len(telling)


@pytest.mark.parametrize("method", ["readout", "lora"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("free", ["free"]),
        ("I don't know, café!", ["I", " don't", " know", ",", " café", "!"]),
        ("a 很好吃", ["a", " 很", "好", "吃"]),
        (join_fields(["free cash", "home"]), ["free", " cash", "\n", "home"]),
    ],
)
def test_the_words_join_into_the_text(engine, method, text, words):
    found = explain(engine, random_classifier(engine.base, method), text)
    assert [word.text for word in found.words] == words
    assert [abs(word.weight) > 0 for word in found.words] == [word != "\n" for word in words]


def test_a_long_text_takes_a_bounded_number_of_passes_over_what_was_read(engine):
    spec = random_classifier(engine.base, "linear").spec
    encoding = spec.encoding.model_copy(update={"max_tokens": 250})
    text = encoding.encode(engine.base.tokenizer, "free cash at home " * 500)
    ablation = Ablation(engine.base.tokenizer, spec, text)
    assert MAX_WORDS / 2 < len(ablation.texts) <= MAX_WORDS + 1
    assert sum(len(text.tokens) - len(one) for one in ablation.texts) == 250
    assert explain(engine, random_classifier(engine.base, "linear"), "free cash " * 500).truncated


def test_an_empty_text_and_an_unknown_label_are_refused(engine, toy):
    with pytest.raises(InputError, match="empty"):
        explain(engine, toy, " ")
    with pytest.raises(InputError, match="no label 'spam'"):
        explain(engine, toy, "free cash", "spam")


def test_a_notebook_shows_the_text_as_text():
    found = Explanation("<i>", 0.9, None, [Word("<script>", 2), Word(" no", -1)], truncated=False)
    assert "<script>" not in found._repr_html_()
    assert "<i>" not in found._repr_html_()
    assert found.top() == [("<script>", 2)]
