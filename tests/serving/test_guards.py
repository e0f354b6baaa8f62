import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gptclf.access import Access, hash_keys
from gptclf.inference.engine import Engine
from gptclf.inference.scheduler import Limits
from tests.serving.harness import Board, classify, complete, metrics, start
from tests.serving.test_protocols import BODIES
from tests.support import eventually, run_here


def test_with_keys_only_health_and_the_docs_are_open(job, monkeypatch):
    monkeypatch.setenv("GPTCLF_API_KEY", "second, third")
    client = start(run_here(job)[0], access=Access.of(hash_keys(["first"]), no_auth=False))
    for path, body in BODIES.items():
        for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}:
            response = client.post(path, json=body, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        for headers in {"Authorization": "bearer first"}, {"X-API-Key": "third"}:
            assert client.post(path, json=body, headers=headers).status_code == 200
    codes = [client.get(p).status_code for p in ("/metrics", "/v1/models", "/v1/models/a", "/docs")]
    assert (codes, client.get("/health").json()) == ([401, 401, 401, 200], {"status": "ok"})


def test_beyond_loopback_a_replica_with_no_key_answers_only_if_told_to(job):
    store = run_here(job)[0]
    assert classify(start(store, host="192.0.2.1")).status_code == 403
    assert classify(start(store, access=Access(no_auth=True), host="192.0.2.1")).status_code == 200


@pytest.mark.parametrize(
    ("options", "message"), [(["--host", "0.0.0.0"], "--no-auth"), (["--api-key", ""], "empty")]
)
def test_the_command_refuses_to_be_open_by_accident(gptclf, job, options, message):
    run_here(job)
    code, _, progress = gptclf("serve", "--store", job["store"], *options)
    assert (code, message in progress) == (2, True)


def test_a_full_queue_gives_429_in_each_shape_and_those_queued_are_answered(job, monkeypatch):
    client = start(run_here(job)[0], limits=Limits(requests=2, texts=3, generations=1))
    go, busy, real = threading.Event(), threading.Event(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda *a: (busy.set(), go.wait(30), real(*a)))
    with ThreadPoolExecutor() as pool:
        queued = [pool.submit(complete, client)]
        busy.wait(30)
        assert classify(client, ["a"] * 4).status_code == 429
        queued += [pool.submit(classify, client) for _ in range(2)]
        eventually(lambda: metrics(client).get(("gptclf_queue_depth", "/classify", "toy")) == 2)
        refused = {path: client.post(path, json=body) for path, body in BODIES.items()}
        go.set()
    assert {(r.status_code, r.headers["retry-after"]) for r in refused.values()} == {(429, "1")}
    assert refused["/predict"].json()["error_type"] == "Overloaded"
    assert refused["/v1/completions"].json()["error"]["type"] == "RateLimitError"
    assert [future.result().status_code for future in queued] == [200] * 3
    assert metrics(client)["gptclf_queue_depth", "/classify", "toy"] == 0


def test_a_failure_is_logged_and_counted_without_the_text(client, monkeypatch, caplog):
    def broken(self, classifier, text):
        raise KeyError(text)

    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", True)
    monkeypatch.setattr(Engine, "encode", broken)
    monkeypatch.setattr(Engine, "step", broken)
    secret = "my " + "secret"
    assert classify(client, secret).status_code == complete(client, secret).status_code == 500
    assert "error" in json.loads(complete(client, stream=True).text.removeprefix("data: "))
    classify(client, secret, model=secret)
    assert ("KeyError" in caplog.text, "secret" in caplog.text) == (True, False)
    assert "secret" not in client.get("/metrics").text
    assert metrics(client)["gptclf_requests_total", "", "/classify", "404"] == 1


def test_either_replica_gives_the_counts_of_both(job, monkeypatch):
    store, board = run_here(job)[0], Board()
    first, second = start(store, board=board), start(store, board=board)
    classify(first, ["claim free cash", "free prize " * 300])
    classify(second, "home tonight tomorrow")
    complete(second, max_tokens=3)
    run_here(job, seed=1)
    first.catalog.refresh()
    second.server.replicas.post()
    found = metrics(first)
    read = {("gptclf_store_read_timestamp_seconds",): None}
    assert found | read == metrics(second) | read
    assert found["gptclf_served_base", job["base"], "toy"] == 2
    assert found["gptclf_requests_total", "/classify", "200", "toy"] == 2
    assert found["gptclf_request_seconds_count", "/classify", "toy"] == 2
    assert found["gptclf_batch_size_sum", "/classify", "toy"] == 3
    assert found["gptclf_confidence_count", "/classify", "toy"] == 3
    assert found["gptclf_truncated_texts_total", "/classify", "toy"] == 1
    assert found["gptclf_predictions_total", "/classify", "offer", "toy"] == 2
    assert found["gptclf_generated_tokens_total", *sorted(["/v1/completions", job["base"]])] == 3
    assert found["gptclf_served_version", "toy"] == 1

    for silence, texts in (60, 3), (600, 2):
        posted, *rest = json.loads(board["r1"])
        board["r1"] = json.dumps([posted - silence, *rest]).encode()
        found = metrics(first)
        assert (
            found["gptclf_served_version", "toy"],
            found["gptclf_texts_total", "/classify", "toy"],
        ) == (2, texts)
