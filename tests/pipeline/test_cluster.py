"""The job entry point, the RayJob's command and the Serve config, on a real Ray cluster."""

import os
import secrets
import shlex
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import ray
import yaml

from gptclf.errors import GptclfError, InputError
from gptclf.pipeline.resources import worker_resources
from gptclf.serving.app import build
from tests.processes import healthy, started
from tests.support import as_options, free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


@pytest.fixture
def cluster(tmp_path, job):
    port, dashboard = free_port(), free_port()
    env = os.environ | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "GPTCLF_STORE": job["store"],
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        command = [BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1"]
        command += [f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={temporary}"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--num-cpus=2"]
        command += [f"--ray-client-server-port={free_port()}"]
        with started(command, tmp_path / "head.log", env=env, cwd=ROOT) as head:
            head.until(lambda: "runtime started" in head.output + head.progress)
            yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, f"http://127.0.0.1:{dashboard}"


def test_the_manifests_job_promotes_and_the_serve_config_serves_it(cluster, job, tmp_path):
    env, dashboard = cluster
    _, manifest = yaml.safe_load_all((ROOT / "k8s/rayjob.yaml").read_text())
    assert (
        manifest["spec"]["rayClusterSpec"]["rayVersion"].split(".")[:2]
        == (ray.__version__.split(".")[:2])
    )
    del job["name"], job["store"]  # these come from the job file and the environment
    command = [BIN / "ray", "job", "submit", "--address", dashboard, "--"]
    command += [*shlex.split(manifest["spec"]["entrypoint"]), *as_options(job)]
    with started(command, tmp_path / "job.log", env=env) as submitted:
        assert submitted.wait() == 0, submitted.output + submitted.progress
    assert "Promoted spam version 1" in submitted.output

    config = yaml.safe_load((ROOT / "serve/config.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command, url = [BIN / "serve", "run", tmp_path / "serve.yaml"], f"http://127.0.0.1:{port}"
    with started(command, tmp_path / "serve.log", env=env, cwd=ROOT) as server:
        server.until(lambda: healthy(url))
        answer = httpx.post(f"{url}/classify", json={"input": "claim free cash"}).json()
    assert (answer["model"], answer["data"][0]["label"]) == ("spam", "offer")


def test_an_unknown_key_in_the_serve_config_is_an_error():
    with pytest.raises(InputError, match="stor: unknown key"):
        build({"stor": "typo"})


@pytest.mark.parametrize(
    ("nodes", "device", "expected"),
    [
        ([{"CPU": 16}, {"CPU": 4, "GPU": 2}], "auto", {"CPU": 4, "GPU": 1}),
        ([{"CPU": 16}, {"CPU": 4, "GPU": 2}], "cpu", {"CPU": 10}),
        ([{}, {"CPU": 8}], "auto", {"CPU": 8}),
        ([{}], "auto", None),
    ],
)
def test_a_worker_asks_only_for_what_one_node_has(monkeypatch, nodes, device, expected):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": n} for n in nodes])
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 10})
    if expected:
        assert worker_resources(device) == expected
    else:
        with pytest.raises(GptclfError, match="no node"):
            worker_resources(device)
