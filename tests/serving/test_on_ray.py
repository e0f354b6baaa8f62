"""Real Ray Serve and real clients: one replica that listens itself, and two behind the proxy."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from gptclf.pipeline import reaper as janitor
from gptclf.store.live import roll_back
from tests.processes import healthy, started
from tests.serving.harness import classify, metrics
from tests.support import GPTCLF, eventually, free_port, run_here, save_tiny_gpt

KEY = "a-key-for-this-test"


@pytest.mark.parametrize("count", [1, 2])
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
        logs = Path(replicas[0].environ()[janitor.TAG]).glob("session_latest/logs/**/*.*")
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
