import json
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import sync_playwright
from starlette.requests import Request

from gptclf.access import Access, hash_keys
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.inference.limits import Limits
from gptclf.records.classifier import Tokenization
from gptclf.serving.local import replica_resources
from tests.gate.test_page import QUIET
from tests.monitoring.harness import listening
from tests.serving.harness import SharedDict, classify, complete, metrics, start
from tests.serving.test_protocols import BODIES
from tests.support import Listener, eventually, run_here

pytestmark = pytest.mark.slow


def test_with_keys_only_health_and_the_docs_are_open(job, monkeypatch):
    monkeypatch.setenv("GPTCLF_API_KEY", "second, third")
    client = start(run_here(job)[0], access=Access.of(hash_keys(["first"]), no_auth=False))
    for path, body in BODIES.items():
        for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}:
            response = client.post(path, json=body, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        for headers in {"Authorization": "bearer first"}, {"X-API-Key": "third"}:
            assert client.post(path, json=body, headers=headers).status_code == 200
    closed = ("/metrics", "/v1/models", "/v1/models/a", "/info")
    codes = [client.get(path).status_code for path in (*closed, "/docs")]
    assert (codes, client.get("/health").json()) == ([401] * 4 + [200], {"status": "ok"})


def test_beyond_loopback_a_replica_with_no_key_answers_only_if_told_to(job):
    store = run_here(job)[0]
    assert classify(start(store, host="192.0.2.1")).status_code == 403
    assert classify(start(store, access=Access(no_auth=True), host="192.0.2.1")).status_code == 200


def refusal_on_loopback(hosts, origins=(), address="127.0.0.1"):
    headers = [(b"host", host.encode()) for host in hosts]
    headers += [(b"origin", origin.encode()) for origin in origins]
    request = Request({"type": "http", "headers": headers, "server": (address, 8000)})
    return str(Access().refusal(request) or "")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_with_no_key_the_host_must_be_a_loopback_name(address):
    for name in "localhost", "LOCALHOST", "127.0.0.1", "127.8.9.10", "[::1]", "[::ffff:127.0.0.1]":
        for host in name, f"{name}:8000":
            assert refusal_on_loopback([host], [], address) == ""
            assert refusal_on_loopback([host], [f"http://{host}"], address) == ""
    foreign = ["other.example", "a{b.other.example", "localhost.other.example", "0.0.0.0", "[::]"]
    foreign += ["127.0.0.1.other.example", "other.example@localhost", "localhost:1@other.example"]
    broken = ["", "localhost:x", "localhost/", "localhost\n", "[::1", "::1", "[localhost]", "é"]
    for hosts in [], ["localhost"] * 2, *([host] for host in foreign + broken):
        assert "Host" in refusal_on_loopback(hosts, [], address), hosts


def test_with_no_key_the_origin_must_be_the_servers_own():
    own = "http://localhost:8000"
    others = ["null", "", "http://other.example", "http://localhost:3000", f"{own}.other.example"]
    for origins in [own, own], *([origin] for origin in others):
        assert "Origin" in refusal_on_loopback(["localhost:8000"], origins), origins


def test_every_route_refuses_another_site_unless_there_is_a_key_or_no_auth(client):
    def responses(client, headers):
        paths = ["/health", "/metrics", "/v1/models", "/docs", "/openapi.json"]
        found = {path: client.get(path, headers=headers) for path in paths}
        return found | {p: client.post(p, json=body, headers=headers) for p, body in BODIES.items()}

    for headers in {"Host": "a{b.other.example"}, {"Origin": "http://other.example"}:
        refused = responses(client, headers)
        assert {response.status_code for response in refused.values()} == {403}
        assert refused["/predict"].json()["error_type"] == "Validation"
    headers = {"Host": "other.example", "Origin": "http://third.example", "X-API-Key": "key"}
    for access in Access(tuple(hash_keys(["key"]))), Access(no_auth=True):
        answered = responses(start(client.catalog.store, access=access), headers)
        assert {response.status_code for response in answered.values()} == {200}


def test_in_a_browser_the_docs_load_nothing_else_and_another_page_is_refused(client):
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    # The other site is this server too, under a name that points at loopback.
    rules = "--host-resolver-rules=MAP other.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"input\": \"a\"}'})"
    with listening(client.server.api) as port, sync_playwright() as playwright:
        args = [*QUIET[:-1], rules, "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=path, args=args).new_page()
        url, requested = f"http://127.0.0.1:{port}", []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(f"{url}/docs")
        assert (requested, page.locator("script").count()) == ([f"{url}/docs"], 0)
        headings = page.locator("h3").all_inner_texts()
        assert {"POST /classify", "POST /models/{name}", "GET /health"} <= set(headings)
        links = page.locator("a[href^='#']").all_inner_texts()
        assert {"ClassifyRequest"} <= set(links) <= set(headings)
        assert "Required" in page.locator("#PredictRequest ~ table").first.inner_text()

        for site, status in (url, 200), (url.replace("127.0.0.1", "other.example"), 403):
            assert page.goto(f"{site}/health").status == status
            with page.expect_response(f"{url}/classify") as posted:
                page.evaluate(post, f"{url}/classify")
            assert posted.value.status == status


@pytest.mark.parametrize(
    ("gpus", "replicas", "device", "each", "said"),
    [
        (2, 2, "auto", (16, 1), ""),
        (2, 4, "cuda", (8, 0.5), ""),
        (1, 3, "auto", (10.666, 0.333), ""),
        (2, 3, "auto", (10.666, 0.5), ""),
        (2, 1, "auto", (32, 1), "Using 1 of 2 GPUs. --replicas 2 would use all\n"),
        (4, 5, "auto", (6.4, 0.5), "Using 3 of 4 GPUs. --replicas 8 would use all\n"),
        (2, 2, "cpu", (16, 0), ""),
        (0, 2, "auto", (16, 0), ""),
    ],
)
def test_replicas_divide_all_the_cores_and_gpus(gpus, replicas, device, each, said):
    found = replica_resources({"CPU": 32, "GPU": gpus}, replicas, device, reporter := Listener())
    assert ((found["cpus"], found["gpus"]), reporter.said) == (each, said)


def test_cuda_with_no_gpu_is_an_error():
    with pytest.raises(InputError, match="CUDA is not available"):
        replica_resources({"CPU": 2}, 1, "cuda", Listener())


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
    monkeypatch.setattr(Engine, "step", lambda *a: (busy.set(), go.wait(30), real(*a))[-1])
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
    monkeypatch.setattr(Tokenization, "encode", broken)
    monkeypatch.setattr(Engine, "step", broken)
    secret = "my " + "secret"
    assert classify(client, secret).status_code == complete(client, secret).status_code == 500
    assert "error" in json.loads(complete(client, stream=True).text.removeprefix("data: "))
    classify(client, secret, model=secret)
    assert ("KeyError" in caplog.text, "secret" in caplog.text) == (True, False)
    assert "secret" not in client.get("/metrics").text
    assert metrics(client)["gptclf_requests_total", "", "/classify", "404"] == 1


def test_either_replica_gives_the_counts_of_both(job, monkeypatch):
    store, shared = run_here(job)[0], SharedDict()
    first, second = start(store, shared=shared), start(store, shared=shared)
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
        posted, *rest = json.loads(shared["r1"])
        shared["r1"] = json.dumps([posted - silence, *rest]).encode()
        found = metrics(first)
        assert (
            found["gptclf_served_version", "toy"],
            found["gptclf_texts_total", "/classify", "toy"],
        ) == (2, texts)
