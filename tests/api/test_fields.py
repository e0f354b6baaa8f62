"""A classifier of two text columns reads both, wherever its texts come from."""

import json
import re

import pandas as pd
import pytest

from gptclf import load
from gptclf.errors import InputError
from tests.serving.harness import classify, start
from tests.support import run_here, toy_rows

LONG = "see you at the station " * 30  # far over max_tokens
PAIRS = [(LONG, "claim free cash"), (LONG, "home tonight tomorrow")]
NAMED = [{"id": "7", "Claim": claim, "story": story} for story, claim in PAIRS]
LABELS = ["offer", "plans"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_folder, suite_folder):
    """Only the second field tells the label. One test row is wrong, so that a report shows it."""
    folder = tmp_path_factory.mktemp("fields")
    rows = [(row.labels[0], row.text, LONG) for row in toy_rows()]
    pinned = [(label, claim, story) for label, (story, claim) in zip(LABELS, PAIRS, strict=True)]
    test = [(row.labels[0], row.text, "hello") for row in toy_rows(1, seed=3)] + rows[::9]
    test += [("thanks", "free cash prize claim", "mislabelled")]
    job = {"name": "toy", "base": str(tiny_folder), "suite": suite_folder, "device": "cpu"}
    for key, own in {"data": rows, "pinned": pinned, "test": test}.items():
        job[key] = folder / f"{key}.csv"
        pd.DataFrame(own, columns=["label", "claim", "story"]).to_csv(job[key], index=False)
    job |= {"store": str(folder / "store"), "text_column": ["story", "claim"], "max_tokens": 32}
    return *run_here(job, examples=True), job


def test_training_and_the_gate_read_the_second_field(trained):
    _, version, _ = trained
    assert version.manifest().evaluation.validation.accuracy > 0.9
    assert version.latest_report().passed  # with its pinned rows
    page = re.sub(r"<[^<>]*>", "", version.page(1).decode())  # it shades a text word by word
    assert "mislabelled\nfree cash prize claim" in page
    assert "\x1f" not in page


def test_python_takes_fields_by_name_or_in_order(trained, tmp_path):
    store, _, job = trained
    toy = load("toy", store=store, precision="fp32")
    assert toy.text_columns == ("story", "claim")
    for many in PAIRS, tuple(PAIRS), map(list, PAIRS), NAMED, pd.DataFrame(NAMED):
        assert toy.predict(many) == LABELS
    assert [toy.predict(PAIRS[0]), toy.predict(NAMED[1])] == LABELS
    assert toy.predict([(None, " ")]) == [None]
    assert (toy.predict_proba(("a", "b")) == toy.predict_proba("a\nb")).all()
    assert (toy.predict_proba(("", "b")) != toy.predict_proba(("b", None))).any()
    assert toy.evaluate(job["pinned"]).accuracy == 1
    toy.predict_file(job["pinned"], tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["predicted_label"] for line in lines] == LABELS
    for wrong, words in [
        (("a", "b", "c"), r"2 fields \('story', 'claim'\), and got 3"),
        ([("a",)], "and got 1"),
        ({"story": "a", "calim": "b"}, "'claim' is missing"),
        (pd.DataFrame({"claim": ["a"]}), "'story' is missing"),
        ({"story": ["a"], "claim": ["b"]}, "one value"),
    ]:
        with pytest.raises(InputError, match=words):
            toy.predict(wrong)


def test_a_file_that_lacks_the_trained_columns_is_refused_unless_others_are_given(
    trained, gptclf, tmp_path
):
    frame = pd.DataFrame(PAIRS, columns=["text", "note"]).assign(label=LABELS)
    frame.to_csv(tmp_path / "renamed.csv", index=False)
    frame.rename(columns={"text": "story"}).to_csv(tmp_path / "half.csv", index=False)
    (tmp_path / "lines.txt").write_text("claim free cash\nhome tonight\n")
    store, columns = f"--store={trained[0]}", ["--text-column=text", "--text-column=note"]
    for command in "predict", "evaluate":
        for file in "renamed.csv", "half.csv", "lines.txt":
            code, output, shown = gptclf(command, "toy", file, store)
            assert (code, output, "--text-column" in shown) == (2, "", True), shown
    assert gptclf("predict", "toy", "renamed.csv", store, *columns, "--output=out.csv")[0] == 0
    assert list(pd.read_csv(tmp_path / "out.csv").predicted_label) == LABELS
    scores = json.loads(gptclf("evaluate", "toy", "renamed.csv", store, *columns, "--json")[1])
    assert scores["accuracy"] == 1
    assert gptclf("predict", "toy", "lines.txt", store, "--text-column=0")[0] == 0

    toy, whole = load("toy", store=trained[0]), ["a\nclaim free cash", "a\nhome tonight"]
    with pytest.raises(InputError, match="no column is 'story'"):
        toy.evaluate(frame)
    assert (
        toy.evaluate(whole, LABELS).rows == toy.evaluate(zip(whole, LABELS, strict=True)).rows == 2
    )


def test_every_route_takes_fields_by_name_or_in_order(trained):
    client = start(trained[0])
    hubs = [{"text_pair": claim, "text": story} for story, claim in PAIRS]

    def best(path, inputs):
        return [row[0]["label"] for row in client.post(path, json={"inputs": inputs}).json()]

    for many in PAIRS, NAMED:
        answers = classify(client, many).json()["data"]
        assert [(a["label"], a["truncated"]) for a in answers] == [(x, True) for x in LABELS]
        assert best("/predict", many) == best("/models/toy", many) == LABELS
    assert best("/models/toy", hubs) == LABELS
    assert best("/models/toy", hubs[1]) == ["plans"]
    assert classify(client, NAMED[1]).json()["data"][0]["label"] == "plans"
    for one in PAIRS[1], NAMED[1]:
        assert client.post("/predict", json={"inputs": one}).json()[0]["label"] == "plans"
    texts = [["", "b"], [None, "b"], ["b", ""], "\x1fb", "b"]
    probs = [classify(client, [text]).json()["data"][0]["probs"] for text in texts]
    assert probs[0] == probs[1] != probs[2] != probs[3] == probs[4]
    for response, words in [
        (classify(client, [PAIRS[0], ["a"]]), "In the text 1, the classifier reads 2 fields"),
        (classify(client, {"story": "a", "secret": "b"}), "'claim' is missing"),
        (classify(client, {"story": "", "claim": " "}), "text is empty"),
        (client.post("/predict", json={"inputs": ["a", "b", "c"]}), "got 3. A batch looks like"),
        (client.post("/models/toy", json={"inputs": {"text": "a"}}), "and got 1"),
    ]:
        assert (response.status_code, words in response.text) == (400, True), words
        assert "secret" not in response.text


def test_columns_with_no_names_go_by_position_and_one_column_takes_a_tuple_as_many(job, tmp_path):
    rows = [("a note", row.text, row.labels[0]) for row in toy_rows()]
    pd.DataFrame(rows).to_csv(tmp_path / "bare.csv", index=False, header=False)
    store, _ = run_here(job)
    columns = {"text_column": [0, 1], "label_column": 2, "header": False}
    run_here(job, name="bare", data=tmp_path / "bare.csv", **columns)
    bare, toy = (load(name, store=store) for name in ("bare", "toy"))
    assert (bare.text_columns, bare.predict(("a note", "claim free cash"))) == (("0", "1"), "offer")
    assert toy.predict(("claim free cash", "home tonight")) == LABELS
    for read in bare.predict_file, bare.evaluate:
        with pytest.raises(InputError, match="--text-column"):
            read(job["data"])
    assert bare.evaluate(tmp_path / "bare.csv", **columns).accuracy > 0.9
    assert bare.evaluate(["a note\nclaim free cash"], ["offer"]).rows == 1
    client, row = start(store), {"0": "a note", "1": "home tonight", "text": "claim free cash"}
    answers = classify(client, row, model=["toy", "bare"]).json()["data"]
    assert [answer["label"] for answer in answers] == LABELS
    assert classify(client, [["a", "b"]], model="toy").status_code == 400
