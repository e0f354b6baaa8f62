"""Real GPT-2, real Ray and real clients, through the commands that users type.

gptclf is installed as they would install it: in a clean environment, away from the checkout.
"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import httpx
import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import processes
from tests.processes import healthy, started
from tests.support import ROOT, as_options, eventually, free_port, reference_greedy

pytestmark = pytest.mark.slow

HOME = os.environ["HOME"]
run = partial(subprocess.run, check=True)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """It has the source as a git repository, and a venv with the wheel of that installed."""
    place = tmp_path_factory.mktemp("install")
    shutil.copytree(ROOT, place / "source", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = ["git", "-C", place / "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in ["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]:
        run([*git, *step])
    run([sys.executable, "-m", "venv", "--without-pip", place / "venv"])
    # torch and its CUDA libraries are gigabytes, so pip is to find them installed already.
    (packages,) = place.glob("venv/lib/*/site-packages")
    for pattern in ("torch", "torchgen", "functorch", "torch-*", "nvidia*", "triton*", "cuda*"):
        for path in Path(sysconfig.get_path("purelib")).glob(pattern):
            (packages / path.name).symlink_to(path)
    pip(place, "wheel", "--no-deps", "--wheel-dir", place, place / "source")
    pip(place, "install", "--no-compile", "-c", ROOT / "constraints.txt", *place.glob("*.whl"))
    yield place
    shutil.rmtree(place)


@pytest.fixture
def installed(place, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # these tests run last, with every core
    monkeypatch.chdir(tmp_path)
    return [place / "venv/bin/gptclf"]


def pip(place, *arguments):
    """With the user's own home folder, which has pip's settings and its cache."""
    command = [sys.executable, "-m", "pip", "-q", "--python", place / "venv/bin/python", *arguments]
    run(command, env=os.environ | {"HOME": HOME, "PYTHONPATH": ""})


def files(place):
    """Those of the package, with their hashes."""
    (record,) = place.glob("venv/lib/*/site-packages/gptclf-*.dist-info/RECORD")
    lines = record.read_text().splitlines()
    return {line for line in lines if not line.startswith(("gptclf-", "../../../bin/gptclf,"))}


@pytest.mark.parametrize("forgets", [False, pytest.param(True, marks=pytest.mark.cluster)])
def test_a_classifier_is_served_beside_gpt2_and_one_that_forgets_is_refused(
    installed, gpt2_folder, tmp_path, forgets
):
    gptclf = partial(processes.gptclf, program=installed)
    options = ["--name", "spam", "--store", tmp_path / "store"]
    code, first, progress = gptclf("run", *options, "--epochs", 3)
    assert (code, first["promoted"], "Recording the baseline" in progress) == (0, True, False)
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
        [*installed, "serve", "--port", port, *options[2:]], tmp_path / "serve.log"
    ) as server:
        server.until(lambda: healthy(url))
        assert classify() == (1, ["spam", "ham"])
        assert server.listening_on() == {"127.0.0.1"}

        if forgets:
            forgetful = ["--method", "last-block", "--lr", 1e-3, "--reset", "epochs"]
            code, second, progress = gptclf("run", *options, *forgetful)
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


@pytest.mark.cluster
def test_a_git_url_installs_the_same_one_package_and_it_works(place, installed, job, tmp_path):
    from_wheel = files(place)
    url = f"git+{(place / 'source').as_uri()}"
    pip(place, "install", "--no-compile", "--no-deps", "--force-reinstall", url)
    assert files(place) == from_wheel
    assert {line.partition("/")[0] for line in from_wheel} == {"gptclf"}

    gptclf, port = partial(processes.gptclf, program=installed), free_port()
    assert gptclf("run", *as_options(job))[1]["promoted"]
    store = f"--store={job['store']}"
    for output in ("out.xlsx", "out.parquet"):  # whose libraries are imported only when needed
        assert gptclf("predict", "toy", job["data"], "--output", output, store)[1]["rows"] == 180
        assert gptclf("inspect", output, "--base", job["base"])[1]["rows"] == 180
    with started([*installed, "serve", "--port", port, store], tmp_path / "serve.log") as server:
        server.until(lambda: healthy(f"http://127.0.0.1:{port}"))
        answer = httpx.post(f"http://127.0.0.1:{port}/classify", json={"input": "free cash"})
    assert answer.json()["data"][0]["label"] == "offer"
