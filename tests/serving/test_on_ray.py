"""Real Ray Serve and real clients: one replica that listens itself, and two behind the proxy."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from gptclf.cluster import reaper
from gptclf.inference.limits import DRAIN_SECONDS
from gptclf.store.live import roll_back
from tests.processes import healthy, started
from tests.serving.harness import classify, metrics
from tests.support import GPTCLF, eventually, free_port, run_here, save_tiny_gpt

pytestmark = pytest.mark.slow

KEY = "a-key-for-this-test"
BODY = b'{"input": "claim free cash"}'


@contextmanager
def half_sent(port):
    """A request that stays in flight until the test sends the rest of BODY."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.putrequest("POST", "/classify")
        connection.putheader("X-API-Key", KEY)
        connection.putheader("Content-Length", len(BODY))
        connection.endheaders(BODY[:5])
        yield connection


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.cluster)])
def test_replicas_serve_through_promotions_disconnects_and_a_kill(job, tmp_path, count):
    base = job["base"] = str(save_tiny_gpt(tmp_path / "long", n_positions=8192))
    store, _ = run_here(job, epochs=6)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [*GPTCLF, "serve", "--port", port, "--store", job["store"], "--replicas", count]
    http = httpx.Client(base_url=url, headers={"X-API-Key": KEY}, timeout=60)
    with started(command, tmp_path / "log", env=os.environ | {"GPTCLF_API_KEY": KEY}) as server:
        server.until(lambda: "Serving on" in server.progress and healthy(url))
        assert server.listening_on() == {"127.0.0.1"}

        hub = InferenceClient(f"{url}/models/toy", token=KEY)
        assert [one.label for one in hub.text_classification("claim free cash", top_k=1)] == [
            "offer"
        ]
        with pytest.raises(HfHubHTTPError, match="valid API key"):
            InferenceClient(f"{url}/models/toy", token="wrong").text_classification("a")
        api = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        ask = {"model": base, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}
        reply = api.chat.completions.create(**ask).choices[0].message.content
        chunks = InferenceClient(base_url=url, token=KEY).chat_completion(**ask, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply

        long = {"model": base, "prompt": "a private text", "max_tokens": 8000}
        with api.completions.create(**long, stream=True) as stream:
            assert next(stream).choices[0].finish_reason is None
        labels = "/v1/completions", base
        hung_up = ("gptclf_requests_total", *sorted([*labels, "499"]))
        eventually(lambda: metrics(http).get(hung_up) == 1, 20)
        with closing(HTTPConnection("127.0.0.1", port)) as waiting:
            waiting.request("POST", "/v1/completions", json.dumps(long), {"X-API-Key": KEY})
            eventually(lambda: metrics(http)["gptclf_queue_depth", *sorted(labels)] == 1, 20)
        eventually(lambda: metrics(http).get(hung_up) == 2, 20)
        eventually(lambda: metrics(http)["gptclf_queue_depth", *sorted(labels)] == 0, 20)
        assert metrics(http)["gptclf_generated_tokens_total", *sorted(labels)] < 8000

        def versions():
            with ThreadPoolExecutor(8) as pool:
                asked.extend(found := list(pool.map(lambda _: classify(http), range(24))))
            return {response.json()["version"] for response in found}

        asked = []
        for change, version in (
            (lambda: run_here(job, epochs=6), 2),
            (lambda: roll_back(store, "toy"), 1),
        ):
            change()
            eventually(lambda version=version: versions() == {version}, 5)
        time.sleep(1.5)
        assert metrics(http)["gptclf_requests_total", "/classify", "200", "toy"] == len(asked)
        assert http.get("/metrics").text.count("\ngptclf_replay_differing_cases{") == count
        assert metrics(http)["gptclf_replay_differing_cases", base] == 0

        server.running()
        replicas = [p for p in server.left_behind() if "ServeReplica" in " ".join(p.cmdline())]
        logs = Path(replicas[0].environ()[reaper.TAG]).glob("ray/session_latest/logs/**/*.*")
        written = b"".join(file.read_bytes() for file in logs if file.is_file())
        assert (b"Serving on" in written, b"private text" in written, KEY.encode() in written) == (
            True,
            False,
            False,
        )
        assert len(replicas) == count
        for replica in replicas:
            replica.kill()
        # Under the minute for which the dead replica's connections hold on to its port.
        eventually(
            lambda: not any(replica.is_running() for replica in replicas) and healthy(url), 50
        )
        eventually(lambda: classify(http).is_success)
        assert api.chat.completions.create(**ask).choices[0].message.content == reply

        # SIGTERM goes to the command, and a terminal sends Ctrl-C to its whole process group.
        with (
            half_sent(port) as upload,
            api.completions.create(**long | {"max_tokens": 600}, stream=True) as stream,
        ):
            assert next(stream).choices[0].finish_reason is None
            if count == 1:
                server.process.terminate()
            else:
                os.killpg(server.process.pid, signal.SIGINT)
            eventually(lambda: {classify(http).status_code for _ in range(8)} == {503}, 10)
            assert not healthy(url)
            upload.send(BODY[5:])
            assert json.load(upload.getresponse())["data"][0]["label"] == "offer"
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert (server.wait(), server.left_behind()) == (0, [])
        assert "Cutting off" not in server.progress


@contextmanager
def keyless_server(job, tmp_path, count, prelude="pass"):
    job["base"] = str(save_tiny_gpt(tmp_path / "long", n_positions=8192))
    run_here(job)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-c", f"{prelude}\nfrom gptclf.cli.app import main; main()", "serve"]
    command += ["--port", port, "--store", job["store"], "--replicas", count]
    with started(command, tmp_path / "log") as server:
        server.until(lambda: "Serving on" in server.progress and healthy(url))
        yield server, url


@contextmanager
def long_stream(url):
    body = {"prompt": ["a"] * 16, "max_tokens": 8000, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        yield


@pytest.mark.cluster
@pytest.mark.parametrize("count", [1, 2])
def test_a_keyless_server_refuses_other_sites_and_stops_promptly_when_idle(job, tmp_path, count):
    with keyless_server(job, tmp_path, count) as (server, url):
        for headers, status in (
            ({"Origin": url}, 200),
            ({"Origin": "http://other.example"}, 403),
            ({"Host": "a{b.other.example"}, 403),
        ):
            response = httpx.post(f"{url}/classify", content=BODY, headers=headers)
            assert response.status_code == status
        server.process.terminate()
        eventually(lambda: not server.running(), DRAIN_SECONDS / 2)
        assert (server.wait(), server.left_behind()) == (0, [])


@pytest.mark.cluster
def test_a_second_signal_ends_the_drain(job, tmp_path):
    with keyless_server(job, tmp_path, 1) as (server, url), long_stream(url):
        server.process.terminate()
        server.until(lambda: not healthy(url))
        server.process.terminate()
        eventually(lambda: not server.running(), DRAIN_SECONDS / 2)
        assert (server.wait(), server.left_behind()) == (130, [])
        assert "Traceback" not in server.progress


@pytest.mark.cluster
def test_the_drain_is_bounded(job, tmp_path):
    prelude = "from gptclf.serving import local; local.DRAIN_SECONDS = 1"
    with keyless_server(job, tmp_path, 2, prelude) as (server, url), long_stream(url):
        server.process.terminate()
        eventually(lambda: not server.running(), DRAIN_SECONDS / 2)
        assert (server.wait(), server.left_behind()) == (0, [])
        assert ("Cutting off" in server.progress, "Traceback" in server.progress) == (True, False)


ASSIGNED = """
import json, sys, torch
from gptclf.progress import SILENT
from gptclf.serving.local import serving
from gptclf.store.store import Store

torch.cuda.device_count = lambda: 2  # which the embedded Ray offers as logical GPUs
args = {"base": None, "device": "auto", "replicas": 2, "api_key_hashes": [], "no_auth": False}
with serving(Store.open(sys.argv[1]), "127.0.0.1", int(sys.argv[2]), args, SILENT):
    import ray

    def assigned(_):
        return ray.get_gpu_ids(), ray.get_runtime_context().get_assigned_resources()["CPU"]

    names = [a for a in ray.util.list_named_actors(True) if "SERVE_REPLICA" in a["name"]]
    found = ray.get([ray.get_actor(**name).__ray_call__.remote(assigned) for name in names])
    print(json.dumps([found, ray.cluster_resources()["CPU"]]))
"""


@pytest.mark.cluster
def test_two_replicas_get_a_logical_gpu_and_half_the_cores_each(job, tmp_path):
    run_here(job)
    command = [sys.executable, "-c", ASSIGNED, job["store"], free_port()]
    with started(command, tmp_path / "log") as program:
        assert program.wait() == 0, program.progress
    replicas, cores = json.loads(program.output)
    assert sorted(([*map(int, gpus)], cpus) for gpus, cpus in replicas) == [
        ([0], cores / 2),
        ([1], cores / 2),
    ]
