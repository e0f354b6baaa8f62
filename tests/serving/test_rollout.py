"""Named versions, shadows, canaries, drift counts, the review log and explanations, over HTTP."""

import csv
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress

import pytest

from gptclf.data.reader import read_labelled
from gptclf.errors import InputError, UnreachableError
from gptclf.inference.engine import Engine
from gptclf.inference.explain import explain
from gptclf.inference.limits import Limits
from gptclf.records.config import Reading
from gptclf.serving import named, review, shadow
from gptclf.serving.review import ReviewLog
from gptclf.store.live import live, promote, roll_back
from gptclf.store.store import Store
from tests.serving.harness import classify, complete, metrics, start, trial_store
from tests.support import (
    ROOT,
    eventually,
    flip_last_byte,
    run_here,
    save_rows,
    save_tiny_gpt,
    toy_rows,
)

TEXTS = [row.text for row in toy_rows()[::6]]


@pytest.fixture
def store(tmp_path, tiny_folder, suite_folder, tmp_path_factory):
    folder = trial_store(tmp_path_factory.getbasetemp(), tiny_folder, suite_folder)
    return Store.open(shutil.copytree(folder, tmp_path / "store"))


@pytest.fixture
def client(store):
    return start(store)


def try_out(client, number, **how):
    store = client.catalog.store
    promote(store, store.version("toy", number), "for a test", **how)
    client.catalog.refresh()


def answers(client, model="toy", texts=TEXTS):
    return classify(client, texts, model=model).json()["data"]


def outcomes(client):
    found = metrics(client).items()
    return {key[2]: n for key, n in found if key[0] == "gptclf_candidate_texts_total" and n}


def damage(store, number):
    flip_last_byte(next(store.folder.path(store.at("toy", number).key).glob("weights-*")))


def test_every_route_takes_a_version_that_passed(client):
    body = classify(client, model=["toy@2", "toy", "toy@3"]).json()
    assert body["version"] == {"toy@2": 2, "toy": 1, "toy@3": 3}
    assert len({tuple(answer["probs"]) for answer in body["data"]}) == 3
    for path in "/predict?model=toy@2", "/models/toy@2", "/?model=toy@2":
        assert client.post(path, json={"inputs": "cash"}).headers["x-classifier-version"] == "2"
    assert client.get("/info?model=toy@2").json()["model_id"] == "toy@2"
    assert complete(client, model="toy@2").status_code == 400
    assert classify(client).json()["version"] == 1


@pytest.mark.parametrize(
    ("model", "status", "message"),
    [
        ("toy@4", 404, "has not passed the gate"),
        ("toy@5", 404, "no toy version 5"),
        ("other@1", 404, "no other version 1"),
        ("toy@0", 404, "number must follow"),
        ("../toy@1", 404, "cannot name"),
        ("toy@3", 404, "could not be loaded"),
        ([f"toy@{n}" for n in range(1, 10)], 400, "at most 8 versions"),
    ],
)
def test_any_other_version_is_refused(store, client, model, status, message):
    damage(store, 3)
    response = classify(client, model=model)
    assert (response.status_code, message in response.text) == (status, True)
    assert str(store) not in response.text


def test_named_versions_are_few_and_go_when_idle_or_pruned(store, client, monkeypatch):
    def held():
        client.server.router.named.review()
        return [served.version for served in client.server.router.named.loaded()]

    monkeypatch.setattr(named, "MAX_NAMED", 1)
    monkeypatch.setattr(named, "SECONDS_BETWEEN_CHECKS", 0)
    for number in 1, 2, 3:
        assert classify(client, model=f"toy@{number}").is_success
    assert held() == [3]
    store.at("toy", 3).delete()
    assert (held(), classify(client, model="toy@3").status_code) == ([], 404)
    assert classify(client, model="toy@2").is_success
    monkeypatch.setattr(named, "SECONDS_UNTIL_UNLOADED", 0)
    assert held() == []


def test_an_outage_keeps_the_named_versions_and_says_503_for_others(store, client, monkeypatch):
    def out_of_reach(*_):
        raise UnreachableError("no answer")

    assert classify(client, model="toy@2").is_success
    monkeypatch.setattr(named, "SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr(store.folder, "exists", out_of_reach)
    client.server.router.named.review()
    assert [classify(client, model=f"toy@{n}").status_code for n in (1, 2, 3)] == [200, 200, 503]


@pytest.mark.cluster
def test_named_versions_hold_one_base_of_their_own(job, store, client, tmp_path):
    for seed in 1, 2:
        base = save_tiny_gpt(tmp_path / f"base-{seed}", seed=seed)
        version = run_here(job, base=str(base), epochs=6, promoted=False)[1]
        try_out(client, version.number, shadow=True)
    roll_back(store, "toy")
    client.catalog.refresh()
    for number in 2, 5, 6:
        assert classify(client, model=f"toy@{number}").json()["version"] == number
    assert [served.version for served in client.server.router.named.loaded()] == [2, 6]


def test_a_shadow_shares_the_pass_and_its_disagreement_is_counted(client, monkeypatch):
    before, passes, real = answers(client), [], Engine.outputs
    try_out(client, 4, shadow=True)
    monkeypatch.setattr(Engine, "outputs", lambda *given: passes.append(given[1]) or real(*given))
    assert classify(client).json()["version"] == 1
    assert [len(asks) for asks in passes] == [2]

    during = answers(client, texts=[*TEXTS, " "])[:-1]
    assert [one["labels"] for one in during] == [one["labels"] for one in before]
    pairs = zip(before, answers(client, "toy@4"), strict=True)
    differing = sum(
        one["label"] != other["label"].replace("promo", "offer") for one, other in pairs
    )
    assert 5 <= differing <= 15  # about a third of the texts are of the class that it replaces
    assert outcomes(client) == {"agreed": 1 + len(TEXTS) - differing, "disagreed": differing}


def test_a_shadow_that_needs_a_pass_of_its_own_scores_a_sample_afterwards(client, monkeypatch):
    monkeypatch.setattr(shadow, "REST_FACTOR", 1e9)
    try_out(client, 3, shadow=True)
    for _ in range(2):
        assert {one["version"] for one in answers(client)} == {1}
    eventually(lambda: sum(outcomes(client).values()) == 2 * len(TEXTS), 20)
    assert outcomes(client)["skipped"] == 2 * len(TEXTS) - shadow.SAMPLE_SIZE


def test_a_shadow_takes_no_room_in_the_queue(store):
    client = start(store, limits=Limits(texts=len(TEXTS)))
    try_out(client, 2, shadow=True)
    assert len(answers(client)) == sum(outcomes(client).values()) == len(TEXTS)
    assert classify(client, [*TEXTS, "one more"]).status_code == 429


def test_a_canary_answers_its_share_of_a_batch_also_after_a_restart(store, client):
    try_out(client, 4, canary=50)
    expected = [4 if live(store, "toy").candidate.takes(text) else 1 for text in TEXTS]
    assert set(expected) == {1, 4}
    body = classify(start(store), TEXTS).json()
    assert (body["version"], body["classes"][:3]) == (1, ["offer", "plans", "thanks"])
    assert sorted(body["classes"][3:]) == ["agenda", "promo"]
    assert [one["version"] for one in body["data"]] == expected
    for text, one in zip(TEXTS, body["data"], strict=True):
        alone = classify(client, text).json()
        assert alone["version"] == one["version"]
        scores = dict(zip(alone["classes"], alone["data"][0]["probs"], strict=True))
        assert one["probs"] == pytest.approx([scores.get(c, 0) for c in body["classes"]], abs=0.05)
    assert outcomes(client) == {"answered": expected.count(4)}
    other = client.post("/models/toy", json={"inputs": TEXTS})
    assert other.headers["x-versions"] == ",".join(map(str, expected))
    assert {one["version"] for one in answers(client, "toy@1")} == {1}
    described = {"version": 4, "role": "canary", "percent": 50, "refused": None}
    assert client.get("/health").json()["candidates"] == {"toy": described}


@pytest.mark.parametrize("how", [{"shadow": True}, {"canary": 100}])
def test_a_candidate_that_fails_leaves_the_answer_to_the_live_version(client, monkeypatch, how):
    def full(engine, asks):
        if any(classifier is candidate for classifier, _ in asks):
            raise MemoryError
        return real(engine, asks)

    try_out(client, 2, **how)
    candidate, real = client.catalog.trials["toy"].served.classifier, Engine.outputs
    monkeypatch.setattr(Engine, "outputs", full)
    assert classify(client).json()["version"] == 1
    assert classify(client, " ").status_code == 400
    assert outcomes(client) == {"failed": 1}


def test_fields_that_a_canary_cannot_read_go_to_the_live_version(client):
    try_out(client, 2, canary=100)
    trial = client.catalog.trials["toy"]
    client.catalog.trials["toy"] = trial._replace(served=replace(trial.served, columns=("body",)))
    for path in "/classify", "/explain":
        versions = [client.post(path, json={"input": text}) for text in ("a", {"text": "a"})]
        assert [response.json()["version"] for response in versions] == [2, 1]


def test_a_candidate_that_cannot_be_loaded_is_reported_and_tried_again(store, client, monkeypatch):
    promote(store, store.version("toy@2"), canary=100)
    damage(store, 2)
    client.catalog.refresh()
    assert classify(client).json()["version"] == 1
    assert "its hash" in client.get("/health").json()["candidates"]["toy"]["refused"]
    assert metrics(client)["gptclf_candidate_refused", "2", "toy"] == 1
    damage(store, 2)  # which mends it
    monkeypatch.setattr("gptclf.serving.catalog.SECONDS_BETWEEN_RETRIES", 0)
    client.catalog.refresh()
    assert classify(client).json()["version"] == 2


def test_no_request_fails_during_any_move(store, client):
    def keep_asking(model):
        seen = set()
        while not done.wait(0.01):
            seen.add(classify(client, TEXTS[:3], model=model).status_code)
        return seen

    moves = [
        (lambda: try_out(client, 2, shadow=True), 1),
        (lambda: try_out(client, 2, canary=100), 2),
        (lambda: roll_back(store, "toy"), 1),
        (lambda: try_out(client, 3, canary=100), 3),
        (lambda: try_out(client, 3), 3),
        (lambda: try_out(client, 2, shadow=True), 3),
        (lambda: roll_back(store, "toy", 1), 1),
    ]
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(keep_asking, ["toy", "toy@2"])
        try:
            for move, version in moves:
                move()
                client.catalog.refresh()
                assert classify(client).json()["version"] == version
        finally:
            done.set()
        assert list(statuses) == [{200}, {200}]
    assert not client.catalog.trials


def test_the_validation_rows_are_counted_as_their_reference_has_them(job, tmp_path):
    """They have a file of their own, so that the classifier does not go on to learn them."""
    held_out = toy_rows(6, seed=3)
    store, _ = run_here(job, validation=save_rows(tmp_path / "held-out.csv", held_out))
    client, texts = start(store), [row.text for row in held_out]
    novelty = [one["novelty"] for one in answers(client, texts=texts)]
    found = metrics(client)
    assert found["gptclf_version_texts_total", "1", "toy"] == len(texts)
    assert found["gptclf_reference_rows", "1", "toy"] == len(texts)
    shares = {key[1:]: n for key, n in found.items() if key[0] == "gptclf_reference_ratio"}
    assert len(shares) == 4 + 4 + 5  # labels or none, and the edges of confidence and of novelty
    for bucket, share in shares.items():  # rounding may move a row over an edge
        assert found["gptclf_drift_texts_total", *bucket] == pytest.approx(
            share * len(texts), abs=2
        )
    key = "gptclf_drift_texts_total", "1", "from 0.5", "novelty", "toy"
    assert 0 < found[key] == sum(value >= 0.5 for value in novelty) < len(texts)

    header = client.post("/models/toy", json={"inputs": [texts[0], " "]}).headers["x-novelty"]
    assert float(header.removesuffix(",")) == pytest.approx(novelty[0], abs=0.1)
    assert "x-novelty" not in client.post("/models/toy", json={"inputs": ["a"] * 257}).headers


def test_a_version_of_an_earlier_release_has_no_novelty_and_no_reference(tmp_path):
    released = ROOT / "tests/store/released/format-1"
    client = start(Store.open(shutil.copytree(released, tmp_path / "store")))
    assert classify(client, model="linear@1").json()["data"][0]["novelty"] is None
    assert "x-novelty" not in client.post("/models/linear", json={"inputs": "a"}).headers
    assert client.post("/explain", json={"model": "linear", "input": "Call me"}).is_success
    found = metrics(client)
    assert found["gptclf_version_texts_total", "1", "linear"] == 2
    assert not [key for key in found if key[0].startswith(("gptclf_drift", "gptclf_reference"))]


def test_the_review_log_keeps_odd_texts_once_in_a_sheet_that_run_reads(store, tmp_path):
    log, sheet = ReviewLog(tmp_path / "review"), tmp_path / "review/toy.csv"
    client = start(store, review=log)
    odd = ["=SUM(Zeus; 4821)", 'Q, "ünï"\n#!? 99 zzz']
    found = answers(client, texts=[*odd, *odd, " ", *TEXTS])
    log.flush()
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert ",".join(rows[0]) == "text,label,suggestion,confidence,novelty,version,time"
    worth = [one["novelty"] >= 0.95 or max(one["probs"]) < 0.7 for one in found[5:]]
    assert not all(worth)
    assert [row["text"] for row in rows] == [f"'{odd[0]}", odd[1], *compress(TEXTS, worth)]
    assert stat.S_IMODE(sheet.stat().st_mode) == 0o600

    sheet.write_bytes(sheet.read_bytes().replace(b'zzz",,', b'zzz",plans,'))
    labelled = read_labelled(str(sheet), store.version("toy@1").plan().columns or Reading())
    assert [(row.text, row.labels) for row in labelled.rows] == [(odd[1], ("plans",))]


def test_the_review_log_is_bounded_and_its_failure_fails_no_request(store, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MAX_FILE_BYTES", 500)
    monkeypatch.setattr(review, "MAX_CHARACTERS", 40)
    monkeypatch.setattr(review, "SURE", 2)
    log = ReviewLog(tmp_path / "review")
    client = start(store, review=log)
    answers(client, texts=[*TEXTS, "x" * 1000])
    log.flush()
    files = {path.name: path.read_bytes() for path in log.folder.glob("*.csv")}
    assert files.keys() == {"toy.csv", "toy+old.csv"}
    assert all(len(own) <= 500 and b"text,label" in own[:20] for own in files.values())
    assert b"\n" + b"x" * 40 + b"," in files["toy.csv"]

    shutil.rmtree(log.folder)
    log.folder.touch()
    assert classify(client, "something new").is_success
    log.flush()
    with pytest.raises(InputError, match="cannot keep a review log"):
        ReviewLog(log.folder)


def test_an_explanation_is_that_of_the_version_which_answers_the_text(client):
    def ask(**body):
        return client.post("/explain", json={"input": "you claim free cash now", **body})

    try_out(client, 2, canary=100)
    body, served = ask(label="thanks").json(), client.catalog.trials["toy"].served
    expected = explain(served.engine, served.classifier, "you claim free cash now", "thanks")
    assert (body["version"], body["label"]) == (2, "thanks")
    assert [word["text"] for word in body["words"]] == [word.text for word in expected.words]
    weights = [word["weight"] for word in body["words"]]
    assert weights == pytest.approx([word.weight for word in expected.words], abs=0.1)

    long = ask(model="toy@1", input={"text": "cash " * 5000}).json()
    assert (long["version"], long["truncated"], len(long["words"]) <= 64) == (1, True, True)
    for wrong in {"label": "spam"}, {"input": " "}, {"input": ["a", "b"]}, {"input": {"a": "b"}}:
        assert ask(**wrong).status_code == 400
    assert not [key for key, n in metrics(client).items() if "version_texts" in key[0] and n]
    assert "/explain" in client.get("/openapi.json").json()["paths"]
