import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from gptclf.errors import InputError
from gptclf.model.device import CPU
from gptclf.model.generation import Generation
from gptclf.serving.api import build_api
from gptclf.serving.catalog import Catalog, find_default_base
from gptclf.serving.protocol import MAX_BODY_BYTES, MAX_TEXTS
from gptclf.serving.router import Router
from gptclf.store.live import roll_back
from gptclf.store.store import Store
from tests.support import (
    METHODS,
    WORDS,
    finish,
    flip_last_byte,
    row_of,
    run_here,
    save_rows,
    save_tiny_gpt,
    toy_rows,
)


def start(store, base=None):
    catalog = Catalog(store, find_default_base(store, base), CPU)
    client = TestClient(build_api(Router(catalog)))
    client.catalog = catalog
    return client


@pytest.fixture
def client(job):
    return start(run_here(job)[0])


def classify(client, text="claim free cash", **more):
    return client.post("/classify", json={"input": text, **more})


def complete(client, prompt="See you", **more):
    return client.post("/v1/completions", json={"prompt": prompt, **more})


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_classify_answers_in_order_and_in_vllms_shape(client):
    body = classify(client, ["home tonight tomorrow " * 200, "claim free cash"]).json()
    assert (body["object"], body["model"], body["version"]) == ("list", "toy", 1)
    assert {"id", "created", "usage"} < body.keys()
    assert body["classes"] == ["offer", "plans", "thanks"]
    second = body["data"][1]
    assert (second["index"], second["label"], second["num_classes"]) == (1, "offer", 3)
    assert sum(second["probs"]) == pytest.approx(1)
    assert [answer["truncated"] for answer in body["data"]] == [True, False]
    assert classify(client, []).json()["data"] == []


def test_an_unsure_classifier_abstains_and_a_multi_label_one_lists(job):
    rows = toy_rows(150)
    unsure = [row_of(f"at the {n}", label) for n in range(40) for label in WORDS]
    save_rows(job["data"], rows + unsure)
    run_here(job, name="careful", target_precision=0.93)
    both = [
        row_of(f"{a.text} {b.text}", *a.labels, *b.labels)
        for a, b in zip(rows[:150], rows[150:300], strict=True)
    ]
    save_rows(job["data"], rows + both)
    client = start(run_here(job, name="tags", label_separator="|")[0])
    answers = classify(client, ["claim free cash", "at the 7"], model="careful").json()["data"]
    assert [answer["labels"] for answer in answers] == [["offer"], []]
    answers = classify(client, [both[0].text, rows[-1].text], model="tags").json()["data"]
    assert [sorted(answer["labels"]) for answer in answers] == [["offer", "plans"], ["thanks"]]


def test_completions_honour_their_parameters(client, engine):
    tokenizer = engine.base.tokenizer
    expected = finish(engine, Generation(tokenizer, tokenizer.encode("See you"), 9))
    body = complete(client, ["Hello", "See you"], max_tokens=9, n=1, stream=False, stop=None).json()
    choice = {"index": 1, "text": expected.text, "finish_reason": "length", "logprobs": None}
    assert (body["choices"][1], body["usage"]["completion_tokens"]) == (choice, 18)
    stopped = complete(client, stop=expected.text[:2]).json()["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    sampled = [complete(client, temperature=1, seed=seed).json()["choices"] for seed in (1, 1, -2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert complete(client, "").status_code == 200


def test_heads_of_every_method_share_a_base_that_generates_as_it_does_alone(job, tiny_folder):
    bare = start(Store.open(job["store"], create=True), str(tiny_folder))
    expected = complete(bare, max_tokens=30).json()["choices"]
    assert classify(bare).status_code == 404
    for method in METHODS:
        store, _ = run_here(job, name=method, method=method, lr=0.01, on_forgetting="route")
    client = start(store)
    assert len({served.engine for served in client.catalog.classifiers.values()}) == 1
    alone = {method: classify(client, model=method).json()["data"][0] for method in METHODS}

    def both(method):
        answer = classify(client, model=method).json()["data"][0]
        assert answer["probs"] == pytest.approx(alone[method]["probs"], abs=0.05)  # as documented
        return complete(client, max_tokens=30).json()["choices"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(both, METHODS * 6)) == [expected] * 30
    unnamed = classify(client)
    assert (unnamed.status_code, "last-block, linear, lora" in unnamed.text) == (400, True)


def test_classifiers_on_different_bases_each_get_their_own(job, tmp_path, client):
    before = classify(client).json()["data"]
    other = str(save_tiny_gpt(tmp_path / "other", seed=1, n_embd=48))
    run_here(job, name="another", base=other)
    client.catalog.refresh()
    assert classify(client, model="another").json()["data"][0]["label"] == "offer"
    assert classify(client, model="toy").json()["data"] == before
    assert complete(client, model=other).json()["choices"] != complete(client).json()["choices"]
    assert {model["id"] for model in client.get("/v1/models").json()["data"]} == {
        other,
        job["base"],
    }


def test_bad_requests_get_an_error_that_names_the_cause(client, job):
    post = client.post
    for response, status, words in [
        (classify(client, ""), 400, "text 0 is empty"),
        (classify(client, ["fine", " \n"]), 400, "text 1 is empty"),
        (classify(client, [1]), 400, "valid string"),
        (classify(client, ["a"] * (MAX_TEXTS + 1)), 400, "at most 1024"),
        (classify(client, "a" * MAX_BODY_BYTES), 413, "over the limit"),
        (classify(client, top_k=1), 400, "top_k: unknown key"),
        (classify(client, model="../../etc"), 404, "no such classifier"),
        (classify(client, model=job["base"]), 400, "is a base"),
        (post("/classify", content=b'{"input": '), 400, "Invalid JSON"),
        (post("/classify", content=b'{"input": "\\ud800"}'), 400, "Invalid JSON"),
        (post("/classify", content=b'{"input": "\xff"}'), 400, "Invalid JSON"),
        (post("/v1/completions", content=b"[]"), 400, "object"),
        (post("/v1/completions", content=b'{"prompt": "", "top_p": NaN}'), 400, "top_p"),
        (complete(client, model="toy"), 400, "is a classifier"),
        (complete(client, model="other"), 404, "no such base"),
        (complete(client, "a " * 999), 400, "320 tokens"),
        (complete(client, max_tokens=320), 400, "320 tokens"),
        (complete(client, max_tokens=0), 400, "max_tokens"),
        (complete(client, stream=True), 400, "stream is not supported"),
        (complete(client, logprobs=0), 400, "logprobs is not supported"),
        (client.get("/classify"), 405, "Not Allowed"),
    ]:
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (status, status), words
        assert words in error["message"]
        assert error.keys() == {"message", "type", "param", "code"}


def test_the_server_follows_promotion_and_rollback(job, client):
    store, _ = run_here(job, seed=1)
    client.catalog.refresh()
    assert classify(client).json()["version"] == 2
    roll_back(store, "toy")
    client.catalog.refresh()
    assert client.get("/health").json()["classifiers"] == {"toy": 1}


def test_a_refusal_shows_in_the_metrics_while_the_live_version_serves(job, client):
    assert metrics(client)["gptclf_gate_passed", "toy"] == 1
    assert metrics(client)["gptclf_gate_weights_untouched", "toy"] == 1
    run_here(job, method="last-block", lr=0.05)
    client.catalog.refresh()
    found = metrics(client)
    assert (found["gptclf_gate_passed", "toy"], found["gptclf_gate_version", "toy"]) == (0, 2)
    assert found["gptclf_gate_regressions", "toy"] == 5
    assert found["gptclf_gate_cases", "first", "forgetting", "regressed", "toy"] == 3
    assert found["gptclf_live_version", "toy"] == found["gptclf_served_version", "toy"] == 1
    assert classify(client).json()["version"] == 1


@pytest.mark.parametrize("pattern", ["weights-*", "classifier.json", "gate/1.json"])
def test_a_changed_byte_is_not_loaded_and_the_previous_version_serves(job, client, pattern):
    store, version = run_here(job, seed=1)
    flip_last_byte(next(store.folder.path(version.key).glob(pattern)))
    client.catalog.refresh()
    assert classify(client).json()["version"] == 1
    assert "toy" in client.get("/health").json()["refused"]
    assert classify(start(store)).status_code == 404


def test_a_repaired_version_is_loaded_after_a_pause(job, client, monkeypatch):
    store, version = run_here(job, seed=1)
    weights = next(store.folder.path(version.key).glob("weights-*"))
    for _ in ("damaged", "repaired"):
        flip_last_byte(weights)
        client.catalog.refresh()
        assert classify(client).json()["version"] == 1
    monkeypatch.setattr("gptclf.serving.catalog.SECONDS_BETWEEN_RETRIES", 0)
    client.catalog.refresh()
    assert (classify(client).json()["version"], client.catalog.refused) == (2, {})


def test_a_pointer_to_a_refused_version_is_not_followed(job, client):
    store, version = run_here(job, method="last-block", lr=0.05)
    forged = client.catalog.classifiers["toy"].pointer.model_copy(
        update={"version": 2, "report_hash": version.report_hash(1)}
    )
    store.folder.append("classifiers/toy/live", forged.to_bytes())
    client.catalog.refresh()
    assert "the gate refused" in client.catalog.refused["toy"]
    assert classify(client).json()["version"] == 1


def test_a_store_that_vanishes_does_not_stop_what_is_loaded(job, client):
    shutil.rmtree(job["store"])
    client.catalog.refresh()
    assert classify(client).status_code == complete(client).status_code == 200
    assert metrics(client)["gptclf_store_readable",] == 0


def test_an_empty_store_needs_a_base(job):
    with pytest.raises(InputError, match="give --base"):
        start(Store.open(job["store"], create=True))
