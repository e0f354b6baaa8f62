"""The words of the worst mistakes, as the report shows them."""

import pytest

from gptclf.gate.fitness import FitnessInputs, is_it_fit
from gptclf.gate.mistakes import MAX_EXPLAINED, with_word_weights
from gptclf.inference.explain import explain
from gptclf.records.data import row_hash
from gptclf.records.training import Evaluation, Prediction
from tests.support import random_classifier, row_of, run_here, save_rows, toy_rows

LONG, *SHORT = [row_of("word " * 99, "a"), *(row_of(f"free cash {n}", "a") for n in range(7))]


def weighed(engine, shown):
    classifier, rows = random_classifier(engine.base, "linear"), [LONG, *SHORT]
    answers = [Prediction(row_hash(row.text), "test", ("a",), ("b",), 1) for row in rows]
    scores = dict.fromkeys(("validation", "test", "test_unseen", "held_out"))
    texts = {row_hash(row.text): row.text for row in rows if shown}
    inputs = FitnessInputs(
        classifier.spec, Evaluation(**scores, unevaluated=[]), answers, texts=texts
    )
    fitness = with_word_weights(is_it_fit(inputs), engine, classifier, rows)
    return classifier, [row.weights for row in fitness.mistakes]


def test_the_first_mistakes_that_are_cheap_enough_are_weighed(engine, monkeypatch):
    monkeypatch.setattr("gptclf.gate.mistakes.MIN_WORK", 1000 * engine.base.model.config.size)
    classifier, weights = weighed(engine, shown=True)
    assert list(map(bool, weights)) == [False, *[True] * MAX_EXPLAINED, False, False]
    assert weights[1].words == explain(engine, classifier, SHORT[0].text, "b").words


def test_no_words_are_weighed_where_texts_may_not_be_shown(engine):
    assert not any(weighed(engine, shown=False)[1])


@pytest.mark.slow
def test_the_page_shades_words_as_text_and_the_stored_report_has_none(job, tmp_path):
    rows = [*toy_rows(5, seed=9), row_of("free prize <b> cash claim", "plans")]
    _, version = run_here(job, test=save_rows(tmp_path / "test.csv", rows))
    page = version.page(1).decode()
    assert all(part in page for part in ('for offer"> prize</mark>', "&lt;</mark>"))
    assert version.report(1).fitness.mistakes[0].weights is None
