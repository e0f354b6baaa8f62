"""Real GPT-2, real Ray and real clients, through the commands that users type."""

import os
import signal

import httpx
import openai
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.processes import gptclf, healthy, started
from tests.support import GPTCLF, eventually, free_port, reference_greedy


def test_a_classifier_is_served_beside_gpt2_and_one_that_forgets_is_refused(gpt2_folder, tmp_path):
    options = ["--name", "spam", "--store", tmp_path / "store"]
    code, first, _ = gptclf("run", *options, "--epochs", 3)
    assert (code, first["promoted"]) == (0, True)
    assert first["gate"]["forgetting"]["status"] == "weights untouched"
    assert (
        sum(counts["unchanged"] for counts in first["gate"]["serving"]["verdicts"].values()) == 80
    )

    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def classify():
        texts = ["You have won a free phone! Reply now to claim it", "See you at the cafe at six"]
        body = httpx.post(f"{url}/classify", json={"input": texts}, timeout=60).json()
        return body["version"], [answer["label"] for answer in body["data"]]

    with started(
        [*GPTCLF, "serve", "--port", port, *options[2:]], tmp_path / "serve.log"
    ) as server:
        server.until(lambda: healthy(url))
        assert classify() == (1, ["spam", "ham"])
        assert server.listening_on() == {"127.0.0.1"}

        code, second, progress = gptclf("run", *options, "--method", "last-block", "--lr", 1e-3)
        assert (code, second["promoted"], second["gate"]["passed"]) == (3, False, False)
        assert second["test"]["accuracy"] > 0.8
        broken = second["gate"]["forgetting"]["differences"][0]
        assert (broken["verdict"], broken["id"] in progress) == ("regressed", True)
        assert classify() == (1, ["spam", "ham"])
        assert 'gptclf_gate_passed{classifier="spam"} 0.0' in httpx.get(f"{url}/metrics").text

        assert gptclf("gate", "spam", "--on-forgetting", "route", *options[2:])[0] == 0
        assert gptclf("promote", "spam", *options[2:])[0] == 0
        eventually(lambda: classify()[0] == 2)

        tokenizer = AutoTokenizer.from_pretrained(gpt2_folder)
        prompt = "The best way to learn a language is"
        reference = AutoModelForCausalLM.from_pretrained(gpt2_folder)
        expected = tokenizer.decode(reference_greedy(reference, tokenizer.encode(prompt), 30))
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            reply = client.completions.create(model="gpt2", prompt=prompt, max_tokens=30)
        assert reply.choices[0].text == expected

        os.killpg(server.process.pid, signal.SIGINT)
        assert (server.wait(), server.left_behind()) == (0, [])
        assert "Traceback" not in server.progress
