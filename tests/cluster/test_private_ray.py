"""The main job's commands, in their own process and on a private Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

from gptclf import process
from gptclf.store.store import Store
from tests.processes import gptclf, started
from tests.support import (
    GPTCLF,
    as_options,
    eventually,
    flip_last_byte,
    free_port,
    run_here,
    save_rows,
    toy_rows,
)

pytestmark = pytest.mark.slow

LOCAL = "--address=local"
WITHOUT_RAY = [
    sys.executable,
    "-c",
    "import sys; sys.modules['ray'] = None; from gptclf.cli.app import main; main()",
]


def test_one_run_on_ray_and_the_stages_without_it_store_the_same(job, monkeypatch):
    # Sums depend on the number of threads, so each way gets one.
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job |= {"device": "cpu" if torch.cuda.is_available() else "auto"}
    code, whole, progress = gptclf("run", *as_options(job), "--no-promote", LOCAL)
    assert (code, whole["name"], whole["version"], whole["promoted"]) == (0, "toy", 1, False)
    assert (whole["gate"]["passed"], whole["gate"]["regressions"]) == (True, 0)
    assert min(whole["test"]["accuracy"], whole["test"]["macro_f1"]) > 0.8
    for words in ("new out_head: Linear(32, 3)", "on CPU", "Epoch 2/2", "100%", "untouched"):
        assert words in progress
    store = f"--store={job['store']}"
    here = partial(gptclf, program=WITHOUT_RAY)
    assert here("prepare", *as_options(job))[1]["version"] == 2
    assert here("finetune", "toy", store)[1]["test"] == whole["test"]
    assert here("gate", "toy", store)[1]["passed"]
    promoted = gptclf("promote", "toy", store)[1]
    assert promoted.items() >= {"name": "toy", "version": 2, "promoted": True}.items()
    weights = [file.name for file in Path(job["store"]).rglob("weights-*")]
    assert weights == weights[:1] * 2
    gated, trained, _, on_ray = Store.open(job["store"]).jobs("toy")
    assert [list(record.seconds) for record in (on_ray, trained, gated)] == [
        ["prepare", "wait", "finetune", "gate"],
        ["prepare", "finetune"],
        ["prepare", "gate"],
    ]
    fell_back = job["device"] == "auto"
    for record, number in (on_ray, 1), (trained, 2):
        assert (record.version, record.device, record.fallback) == (number, "cpu", fell_back)


LIBRARY = """
import os, torch, gptclf
{before}
def state():
    return dict(os.environ), torch.get_rng_state().tolist(), torch.get_num_threads()
import torch._dynamo  # which sets a variable of torch's own
found = state()
with torch.no_grad():
    done = gptclf.train(**{job})
assert state() == found, state()[0].items() ^ found[0].items()
print(done.promoted, done.manifest.training.workers)
"""


@pytest.mark.parametrize(
    ("before", "workers"), [("import ray", 1), pytest.param("", 2, marks=pytest.mark.cluster)]
)
def test_the_library_leaves_its_host_as_it_found_it(job, before, workers):
    job = {key: str(value) for key, value in job.items()} | {"workers": workers}
    code = LIBRARY.format(before=before, job=job)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == f"True {workers}\n", done.stderr
    assert ("Starting a private Ray" in done.stderr) == (workers > 1)


@pytest.mark.parametrize(
    ("quota", "threads"), [("250000 100000", "2"), ("50000 100000", "1"), ("max 100000", None)]
)
def test_a_command_keeps_to_its_containers_cpu_limit(tmp_path, monkeypatch, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(process, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "environ", {})
    process.configure_command()
    assert os.environ.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_idle_threads_soon_sleep_unless_the_user_says_otherwise(monkeypatch, own, spins):
    monkeypatch.setattr(os, "environ", own)
    process.configure_command()
    assert os.environ.get("GOMP_SPINCOUNT") == spins


@pytest.mark.parametrize("where", [[], pytest.param([LOCAL], marks=pytest.mark.cluster)])
def test_a_killed_run_resumes_when_the_command_is_repeated(job, tmp_path, where):
    options = [*as_options(job | {"epochs": 80}), *where]
    with started([*GPTCLF, "run", *options], tmp_path / "run.log") as run:
        run.until(lambda: "Epoch 3/" in run.progress)
        run.process.kill()
        run.wait()
        eventually(lambda: not run.left_behind())
    code, output, _ = gptclf("run", *options)
    assert (code, output["promoted"], len(output["training"]["epochs"])) == (0, True, 80)
    assert 10 <= output["training"]["resumed_at"] < 400


def test_a_ray_that_cannot_start_is_reported_in_one_line(job, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1.5}')
    code, output, _ = gptclf("run", *as_options(job), LOCAL)
    assert (code, "a private Ray did not start" in output["error"]) == (1, True)


@pytest.mark.cluster
def test_a_server_whose_base_has_changed_does_not_start(job):
    store, _ = run_here(job)
    flip_last_byte(next(store.folder.root.glob("bases/*/model.safetensors")))
    command = [*GPTCLF, "serve", "--port", str(free_port()), "--store", job["store"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "does not match its hash" in done.stderr


@pytest.mark.cluster
def test_a_workers_failure_arrives_as_its_own_message(job):
    code, output, progress = gptclf("run", *as_options(job), "--lr=1e30", LOCAL)
    assert (code, "diverged" in output["error"], "Traceback" in progress) == (1, True, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
@pytest.mark.parametrize(
    "where", [[], pytest.param([LOCAL, "--gpu-wait=1000"], marks=pytest.mark.cluster)]
)
def test_insisting_on_cuda_fails_and_does_not_wait_for_ever(job, where):
    code, output, _ = gptclf("run", *as_options(job | {"device": "cuda"}), *where)
    assert (code, "CUDA" in output["error"]) == (2, True)


@pytest.mark.parametrize(
    ("moment", "sent", "where"),
    [
        pytest.param("start", signal.SIGINT, [LOCAL], marks=pytest.mark.cluster),
        ("training", signal.SIGINT, [LOCAL]),
        pytest.param("training", signal.SIGTERM, [LOCAL], marks=pytest.mark.cluster),
        pytest.param("training", signal.SIGKILL, [LOCAL], marks=pytest.mark.cluster),
        ("training", signal.SIGINT, []),
    ],
)
def test_an_interrupted_run_leaves_no_process_and_promotes_nothing(
    job, tmp_path, moment, sent, where
):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary,
        started(
            [*GPTCLF, "run", *as_options(job | {"epochs": 100_000}), *where],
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
            assert [record.exit_code for record in Store.open(job["store"]).jobs("toy")] == [130]
        assert list(Path(temporary).glob("gptclf-*")) == []
    assert not Path(job["store"], "classifiers/toy/live").exists()


@pytest.mark.parametrize("serves", [pytest.param(False, marks=pytest.mark.cluster), True])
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
        else [*GPTCLF, "run", *as_options(job), LOCAL]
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
    code = "import ray; from gptclf.cluster.connect import connected; connected(None).__enter__()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "confine it to loopback" in done.stderr


@pytest.mark.cluster
def test_rows_beyond_rays_limit_for_a_function_are_trained_and_gated(job, tmp_path):
    """The held-out rows alone pass its 100 MiB."""
    long = [row._replace(text=row.text + " the" * 16_000) for row in toy_rows(600, seed=1)]
    job |= {"test": save_rows(tmp_path / "long.csv", long), "max_tokens": 16, "method": "linear"}
    assert job["test"].stat().st_size > 105 * 2**20
    code, output, progress = gptclf("run", *as_options(job), "--no-examples", LOCAL)
    assert (code, output.get("promoted")) == (0, True), progress
    assert gptclf("gate", "toy", f"--store={job['store']}", LOCAL)[1]["passed"]


@pytest.mark.cluster
def test_a_private_ray_predicts_as_one_process_does(job, tmp_path):
    run_here(job)
    options = "predict", "toy", job["data"], f"--store={job['store']}", "--output"
    assert gptclf(*options, tmp_path / "here.csv")[0] == 0
    code, _, progress = gptclf(*options, tmp_path / "ray.csv", LOCAL)
    assert (code, "1 workers of Ray Data" in progress) == (0, True), progress
    here, on_ray = (pd.read_csv(tmp_path / name) for name in ("here.csv", "ray.csv"))
    assert on_ray.predicted_label.tolist() == here.predicted_label.tolist()


@pytest.mark.cluster  # Ray takes its time to give up
def test_a_cluster_that_is_not_there_is_named(job):
    code, output, progress = gptclf("run", *as_options(job), f"--address=127.0.0.1:{free_port()}")
    assert (code, "cannot connect to Ray" in output["error"]) == (1, True)
    assert "Traceback" not in progress
