import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from gptclf import audit, load, promote, rollback
from gptclf.errors import InputError
from gptclf.estimator import TextClassifier
from tests.support import row_of, run_here, save_rows, save_tiny_gpt, toy_rows

ROWS = toy_rows(20)
TEXTS, LABELS = [row.text for row in ROWS], [row.labels[0] for row in ROWS]


def test_a_predictor_is_pickled_without_weights_and_shows_its_labels_as_text(job, tmp_path):
    rows = [row_of(row.text, f"<{row.labels[0]}>") for row in toy_rows()]
    run_here(job, data=save_rows(tmp_path / "marked.csv", rows))
    toy = load("toy@1", store=job["store"])
    answers = toy.answers(["free cash", "", "ZEUS ZEUS ZEUS ZEUS?"])
    assert [answer.novelty is None for answer in answers] == [False, True, False]
    pickled = pickle.dumps(toy)
    assert len(pickled) < 50_000
    assert pickle.loads(pickled).answers(["free cash", "", "ZEUS ZEUS ZEUS ZEUS?"]) == answers
    assert "<td>&lt;offer&gt;</td>" in toy._repr_html_()
    assert toy.explain("free cash").label == "<offer>"
    with pytest.raises(InputError, match="give one text"):
        toy.explain(["free cash", "home"])


def test_a_version_is_explained_and_rolled_out(job, gptclf):
    store, _ = run_here(job, method="linear")
    code, output, _ = gptclf("explain", "toy@1", "--text", "the free cash", "--store", job["store"])
    first, _, *words = output.splitlines()
    assert (code, first.split()[0], "novelty" in first) == (0, "offer", True)
    assert [line.split()[-1] for line in words] == ["the", "free", "cash"]
    run_here(job, method="linear", promoted=False)
    assert promote("toy", 2, canary=10, store=store) == 2
    assert (load("toy", store=store).version, rollback("toy", store=store)) == (1, 1)
    assert (promote("toy@2", store=store), load("toy", store=store).version) == (2, 2)


def test_an_audit_puts_the_wrong_label_first(tiny_folder):
    texts, labels = [*TEXTS, "free prize cash claim"], [*LABELS, "plans"]
    assert audit(texts, labels, base=tiny_folder, progress=False)[0].suggested_label == "offer"


def test_the_estimator_is_cross_validated_in_a_pipeline(tiny_folder):
    frame = pd.DataFrame({"body": [text.upper() for text in TEXTS]})
    lower = FunctionTransformer(lambda frame: frame.map(str.lower))
    pipeline = make_pipeline(lower, TextClassifier(tiny_folder, device="cpu"))
    assert cross_val_score(pipeline, frame, LABELS, cv=2, error_score="raise").min() > 0.7


def test_the_estimator_keeps_the_type_and_order_of_its_classes_through_a_pickle(
    tiny_folder, tmp_path
):
    numbers = np.array([{"offer": 10, "plans": 2, "thanks": 1}[label] for label in LABELS])
    fitted = TextClassifier(tiny_folder, method="linear", epochs=1).fit(TEXTS, numbers)
    assert fitted.classes_.tolist() == [1, 2, 10]
    assert fitted.score(TEXTS, numbers) > 0.9
    probs = fitted.predict_proba(["free cash", ""])
    assert probs.sum(1) == pytest.approx([1, 1], abs=1e-5)
    assert pickle.loads(pickle.dumps(fitted)).predict_proba(["free cash", ""]) == pytest.approx(
        probs
    )
    moved = pickle.loads(pickle.dumps(fitted)).set_params(base=save_tiny_gpt(tmp_path, seed=1))
    with pytest.raises(InputError, match="not the base"):
        moved.predict(TEXTS)


def test_the_estimator_refuses_what_it_cannot_learn(tiny_folder):
    estimator = TextClassifier(tiny_folder)
    with pytest.raises(NotFittedError):
        estimator.predict(TEXTS)
    for texts, labels, cause in [
        ("one text", ["a"], "list of texts"),
        (TEXTS, LABELS[1:], "60 texts and 59 labels"),
        ([*TEXTS, "free prize"], [*LABELS, "OFFER"], "'OFFER' has no text, or is spelled as"),
    ]:
        with pytest.raises(InputError, match=cause):
            estimator.fit(texts, labels)
