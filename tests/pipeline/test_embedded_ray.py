import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.processes import gptclf, started
from tests.support import GPTCLF, as_options, eventually, flip_last_byte, free_port, run_here


def test_the_stages_one_at_a_time_store_what_one_run_does(job, tmp_path):
    code, whole, progress = gptclf("run", *as_options(job), "--no-promote")
    assert (code, whole["name"], whole["version"], whole["promoted"]) == (0, "toy", 1, False)
    assert (whole["gate"]["passed"], whole["gate"]["regressions"]) == (True, 0)
    assert min(whole["test"]["accuracy"], whole["test"]["macro_f1"]) > 0.8
    for words in ("new out_head: Linear(32, 3)", "on CPU", "Epoch 2/2", "100%", "untouched"):
        assert words in progress
    store = f"--store={job['store']}"
    assert gptclf("prepare", *as_options(job))[1]["version"] == 2
    assert gptclf("finetune", "toy", store)[1]["test"] == whole["test"]
    assert gptclf("gate", "toy", store)[1]["passed"]
    assert gptclf("promote", "toy", store)[1] == {"name": "toy", "version": 2, "promoted": True}
    weights = [file.name for file in Path(job["store"]).rglob("weights-*")]
    assert weights == weights[:1] * 2


def test_a_killed_run_resumes_when_the_command_is_repeated(job, tmp_path):
    options = as_options(job | {"epochs": 80})
    with started([*GPTCLF, "run", *options], tmp_path / "run.log") as run:
        run.until(lambda: "Epoch 3/" in run.progress)
        run.process.kill()
        run.wait()
        eventually(lambda: not run.left_behind())
    code, output, _ = gptclf("run", *options)
    assert (code, output["promoted"], len(output["training"]["epochs"])) == (0, True, 80)
    assert 10 <= output["training"]["resumed_at"] < 400


def test_a_server_whose_base_has_changed_does_not_start(job):
    store, _ = run_here(job)
    flip_last_byte(next(store.folder.root.glob("bases/*/model.safetensors")))
    command = [*GPTCLF, "serve", "--port", str(free_port()), "--store", job["store"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "does not match its hash" in done.stderr


def test_a_workers_failure_arrives_as_its_own_message(job):
    code, output, progress = gptclf("run", *as_options(job), "--lr=1e30")
    assert (code, "diverged" in output["error"], "Traceback" in progress) == (1, True, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_insisting_on_cuda_fails_and_does_not_wait_for_ever(job):
    code, output, _ = gptclf("run", *as_options(job | {"device": "cuda"}))
    assert (code, "CUDA" in output["error"]) == (2, True)


@pytest.mark.parametrize(
    ("moment", "sent"),
    [
        ("start", signal.SIGINT),
        ("training", signal.SIGINT),
        ("training", signal.SIGTERM),
        ("training", signal.SIGKILL),
    ],
)
def test_an_interrupted_run_leaves_no_process_and_promotes_nothing(job, tmp_path, moment, sent):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary,
        started(
            [*GPTCLF, "run", *as_options(job | {"epochs": 100_000})],
            tmp_path / "run.log",
            env=os.environ | {"TMPDIR": temporary},
        ) as run,
    ):
        run.until(lambda: run.started if moment == "start" else "Epoch 1/" in run.progress)
        assert run.listening_on() <= {"127.0.0.1"}
        # Ctrl-C reaches the whole group, and `kill` one process.
        (os.killpg if sent == signal.SIGINT else os.kill)(run.process.pid, sent)
        code = run.wait()
        if sent == signal.SIGKILL:
            eventually(lambda: not run.left_behind(), seconds=20)
        else:
            assert (code, run.left_behind(), "Traceback" in run.progress) == (130, [], False)
        assert list(Path(temporary).glob("gptclf-*")) == []
    assert not Path(job["store"], "classifiers/toy/live").exists()


@pytest.mark.parametrize("serves", [False, True])
def test_ray_stays_on_loopback_and_leaves_the_home_folder_alone(job, tmp_path, serves):
    """The only test without the file that stops Ray's look-ups, so it has no network at all."""
    tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    if not tools or subprocess.call(["unshare", "-n", "true"]):
        pytest.skip("needs strace, ip, and the right to make a network namespace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    command = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace]
    command += (
        [*GPTCLF, "serve", "--store", job["store"]]
        if serves
        else [*GPTCLF, "run", *as_options(job)]
    )
    if serves:
        run_here(job)
    with started(command, tmp_path / "run.log", env=os.environ | {"HOME": str(home)}) as run:
        if serves:
            run.until(lambda: "Serving on" in run.progress)
            run.process.children()[0].terminate()  # the server, under strace
        assert (run.wait(), run.left_behind()) == (0, []), run.progress
    calls = re.findall(r'connect\(.*htons\((\d+)\).*?"([\d.:a-f]+)"', trace.read_text())
    assert {address.removeprefix("::ffff:") for _, address in calls} - {"::1"} == {"127.0.0.1"}
    assert "53" not in {port for port, _ in calls}
    assert list(home.iterdir()) == []


def test_a_ray_that_was_imported_too_early_to_confine_is_not_started():
    code = "import ray; from gptclf.pipeline.cluster import connected; connected(None).__enter__()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "confine it to loopback" in done.stderr


@pytest.mark.cluster  # Ray takes its time to give up
def test_a_cluster_that_is_not_there_is_named(job):
    code, output, progress = gptclf("run", *as_options(job), f"--address=127.0.0.1:{free_port()}")
    assert (code, "cannot connect to Ray" in output["error"]) == (1, True)
    assert "Traceback" not in progress
