import csv
import inspect
import json

import numpy as np
import pandas as pd
import pytest

import gptclf
from gptclf.api.given import read_rows
from gptclf.errors import DamagedError, InputError
from gptclf.inference.engine import Engine
from gptclf.records.config import Reading
from gptclf.records.data import Row
from gptclf.stages import predict
from tests.support import Listener, flip_last_byte, row_of, run_here, save_rows, toy_rows


@pytest.fixture
def toy(job):
    run_here(job)
    return gptclf.load("toy", store=job["store"])


def test_a_string_gets_one_answer_and_a_column_gets_one_for_each_cell(toy):
    assert (toy.predict("claim free cash"), toy.predict([]), toy.version) == ("offer", [], 1)
    texts = pd.Series(["thanks lovely", None, " ", "home tonight", "thanks lovely"])
    assert toy.predict(texts) == ["thanks", None, None, "plans", "thanks"]
    probs = toy.predict_proba(iter(texts))
    assert np.isnan(probs[1:3]).all()
    assert [toy.labels[at] for at in probs[[0, 3]].argmax(1)] == ["thanks", "plans"]
    assert toy.predict_proba("home tonight") == pytest.approx(probs[3], abs=0.02)  # bf16
    assert (toy.predict_proba([]).shape, probs[0].sum()) == ((0, 3), pytest.approx(1))
    for wrong in (texts.to_frame(), [["two", "fields"]], [[["nested"]]], b"bytes"):
        with pytest.raises(InputError):
            toy.predict(wrong)


def test_a_text_that_recurs_is_scored_once(toy, monkeypatch):
    seen, run = [], Engine.bulk_outputs
    monkeypatch.setattr(Engine, "bulk_outputs", lambda *a: seen.append(len(a[2])) or run(*a))
    assert (toy.predict(["free cash", "home"] * 50), seen) == (["offer", "plans"] * 50, [2])


def test_a_file_keeps_its_order_and_columns_across_chunks(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(predict.in_chunks, "__defaults__", (7,))
    rows = toy_rows(10, seed=1)
    frame = pd.DataFrame({"id": [f"{n:03}" for n in range(31)], "note": "=a long remark on it"})
    frame["Text"] = [row.text for row in rows] + [""]
    frame.to_csv(tmp_path / "new.csv", index=False)
    assert toy.predict_file(tmp_path / "new.csv", tmp_path / "out.jsonl") == 31
    out = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [{key: row[key] for key in frame} for row in out] == frame.to_dict("records")
    assert [row["label"] for row in out] == toy.predict(frame["Text"])
    assert [row["confidence"] is None for row in out] == [False] * 30 + [True]
    with pytest.raises(InputError, match="give its address"):
        toy.predict_file(tmp_path / "new.csv", workers=2)


def test_evaluating_the_test_file_gives_the_runs_own_scores(job, tmp_path):
    rows = toy_rows(20, seed=5)
    rows[:3] = [row_of(row.text, "plans") for row in rows[:3]]
    _, version = run_here(job, test=save_rows(tmp_path / "test.csv", rows))
    toy, listener = gptclf.load("toy", store=job["store"]), Listener()
    ours, theirs = toy.evaluate(tmp_path / "test.csv"), version.manifest().evaluation.test
    assert (ours.accuracy, ours.macro_f1, ours.classes) == (0.95, theirs.macro_f1, theirs.classes)
    texts = [toy_rows()[0].text, "thanks lovely", "home"]
    scores = toy.evaluate(texts, ["OFFER", "Thanks", "other"], progress=listener)
    assert scores.accuracy == 2 / 3
    assert "unknown: 'other'" in listener.said
    assert "were trained on" in listener.said
    for labels, words in (["1", "2", "3"], "are not those of"), ([["a", "b"]] * 3, "one label"):
        with pytest.raises(InputError, match=words):
            toy.evaluate(texts, labels)


def test_later_files_are_read_by_the_training_files_columns(job, tmp_path):
    with job["data"].open("w", newline="") as file:
        rows = [("hello to you all", row.text, "x", row.labels[0]) for row in toy_rows()]
        csv.writer(file).writerows([("text", "body", "label", "team"), *rows])
    run_here(job, text_column="body", label_column="team")
    toy = gptclf.load("toy", store=job["store"])
    toy.predict_file(job["data"], tmp_path / "out.csv")
    scored = pd.read_csv(tmp_path / "out.csv")
    assert (
        toy.evaluate(job["data"]).accuracy == (scored.predicted_label == scored.team).mean() > 0.9
    )
    assert toy.evaluate(scored).accuracy > 0.9
    assert toy.evaluate(save_rows(tmp_path / "other.csv", toy_rows())).accuracy > 0.9


def test_multi_label_gives_lists_and_abstaining_gives_none(job, tmp_path):
    rows = toy_rows()
    both = [Row(f"{a.text} {b.text}", a.labels + b.labels) for a, b in zip(rows[:60], rows[60:])]  # noqa: B905
    data = save_rows(tmp_path / "tags.csv", rows + both)
    run_here(job, data=data, label_separator="|", name="tags", epochs=8)
    tags = gptclf.load("tags", store=job["store"])
    (answer,) = tags.answers(both[0].text)
    assert sorted(answer.label) == ["offer", "plans"]
    assert answer.confidence == pytest.approx(min(tags.predict_proba(both[0].text)[:2]), abs=1e-4)
    assert tags.evaluate(data).accuracy > 0.7
    run_here(job, target_precision=0.9)
    toy = gptclf.load("toy", store=job["store"])
    toy._scorer.manifest.spec.thresholds[:] = [1.0] * 3
    assert [(a.label, a.confidence > 0.3) for a in toy.answers("home")] == [(None, True)]


def test_only_the_live_version_loads_by_name_and_damage_is_refused(job):
    store, version = run_here(job, promoted=False)
    with pytest.raises(InputError, match="no live version"):
        gptclf.load("toy", store=store)
    with pytest.raises(InputError, match="device"):
        gptclf.load("toy", 1, store=store, device="gpu")
    assert gptclf.load("toy", 1, store=store).predict("free cash") == "offer"
    flip_last_byte(next(store.folder.path(version.key).glob("weights-*")))
    with pytest.raises(DamagedError):
        gptclf.load("toy", 1, store=store).predict("free cash")


TEXTS, LABELS = ["one text here", "NA", "a third text", "the last one"], [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (TEXTS, LABELS),
        (np.array(TEXTS), pd.Series(LABELS, dtype=float)),
        (zip(TEXTS, LABELS, strict=True), None),
        ({"text": TEXTS, "label": LABELS}, None),
        ([{"label": n, "text": text} for text, n in zip(TEXTS, LABELS, strict=True)], None),
        (pd.DataFrame({"Label": LABELS, "Message": TEXTS}, index=[9, 8, 7, 6]), None),
    ],
)
def test_every_way_of_holding_rows_gives_the_same_rows(data, labels):
    expected = [row_of(text, str(n)) for text, n in zip(TEXTS, LABELS, strict=True)]
    assert read_rows(data, labels, Reading(), "it").rows == expected


@pytest.mark.parametrize(
    ("data", "labels", "words"),
    [
        (TEXTS, LABELS[1:], "4 for text, 3 for label"),
        (TEXTS, None, "has no labels"),
        ("rows.csv", LABELS, "A file has its own"),
        (pd.DataFrame({"text": TEXTS}), LABELS, "not a whole DataFrame"),
        (None, LABELS, "no texts"),
        ([], None, "no row|empty"),
    ],
)
def test_rows_that_do_not_add_up_are_refused(data, labels, words, tmp_path):
    with pytest.raises(InputError, match=words):
        gptclf.train(data, labels, store=tmp_path)


def test_a_notebook_can_read_the_signatures():
    assert "GateReport" in str(inspect.signature(gptclf.run_gate))
    assert "NDArray" in str(inspect.signature(gptclf.Predictor.predict_proba))
