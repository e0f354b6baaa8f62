"""The manifests' own commands, Serve config and probes, on a Ray of two nodes on this machine."""

import os
import re
import secrets
import shlex
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from gptclf.access import KEYS_VARIABLE
from gptclf.cluster import reaper
from tests.cluster.nodes import Nodes
from tests.deploy.manifests import container, render, serve_config, spec
from tests.processes import healthy, started
from tests.support import ROOT, as_options, eventually, free_port, run_here

pytestmark = pytest.mark.cluster

BIN = Path(sys.executable).parent
KEY = secrets.token_hex(16)


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """Gives a head without cores and a worker, and the local port for each of a pod's."""

    def start(store, gpus=0):
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        monkeypatch.chdir(ROOT)  # as the image's working folder, it holds jobs/ and serve/
        monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
        monkeypatch.setenv("GPTCLF_STORE", str(store))
        monkeypatch.setenv(KEYS_VARIABLE, KEY)
        monkeypatch.setenv(reaper.TAG, folder)  # keeps a replica's own port on loopback
        nodes = stack.enter_context(Nodes(folder, tmp_path, head_cpus=0))
        stack.enter_context(nodes.node("--num-cpus=4", f"--num-gpus={gpus}"))
        head = " ".join(nodes.running[0].process.cmdline())
        agent = re.search(r"agent-listen-port=(\d+)", head)[1]
        return nodes, {52365: agent, 8000: free_port(), 9108: free_port()}

    with ExitStack() as stack:
        yield start


def client(url, secret):
    headers = {"Authorization": f"Bearer {secret}"}
    return httpx.Client(base_url=url, headers=headers, timeout=120)


def probes_pass(pod, ports):
    """Without a key, as the kubelet asks."""
    named = {port["name"]: port["containerPort"] for port in pod["ports"]}
    asked = [pod[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    urls = [f"http://127.0.0.1:{ports[named.get(a['port'], a['port'])]}{a['path']}" for a in asked]
    with suppress(httpx.TransportError):
        return all(httpx.get(url).is_success for url in urls)
    return False


@contextmanager
def under_load(http):
    def ask():
        while not done.is_set():
            http.post("/v1/completions", json={"prompt": "a", "max_tokens": 300}).raise_for_status()

    done = threading.Event()
    with ThreadPoolExecutor(40) as pool:
        asking = [pool.submit(ask) for _ in range(40)]
        try:
            yield
        finally:
            done.set()
    for one in asking:
        one.result()


def deploy(objects, nodes, ports):
    """Through Ray's API, as KubeRay does. Gives a client of the server."""
    config = serve_config(objects)
    config["http_options"] = {"host": "127.0.0.1", "port": ports[8000]}
    ray = client(nodes.url, nodes.env["RAY_AUTH_TOKEN"])
    ray.put("/api/serve/applications/", json=config).raise_for_status()
    assert eventually(lambda: replicas(nodes), 240) == 1
    for pod in ("rayservice-head", "rayservice-replicas"):
        eventually(lambda pod=pod: probes_pass(container(objects, pod), ports))
    return client(f"http://127.0.0.1:{ports[8000]}", KEY)


def replicas(nodes):
    application = nodes.api("GET", "serve/applications/")["applications"]["gptclf"]
    assert application["status"] != "DEPLOY_FAILED", application
    found = application["deployments"].get("gptclf", {}).get("replicas", [])
    return sum(replica["state"] == "RUNNING" for replica in found)


def submit(objects, nodes, log, *more):
    command = [BIN / "ray", "job", "submit", f"--address={nodes.url}", "--"]
    command += [*shlex.split(spec(objects, "RayJob")["entrypoint"]), *more]
    with started(command, log, env=nodes.env) as job:
        eventually(lambda: not job.running(), 900)
        assert job.wait() == 0, job.output + job.progress


def test_a_first_install_starts_empty_and_then_serves_its_job(two_nodes, gpt2_folder, tmp_path):
    objects, store = render("cpu"), tmp_path / "volume"
    store.mkdir()
    nodes, ports = two_nodes(store)
    exporter = container(objects, "exporter")
    command = [*exporter["command"], "--host=127.0.0.1", f"--port={ports[9108]}"]
    with started(command, tmp_path / "exporter.log", env=nodes.env) as running:
        running.until(lambda: probes_pass(exporter, ports))

    http = deploy(objects, nodes, ports)
    assert http.get("/health").json()["classifiers"] == {}
    assert httpx.get(f"{http.base_url}/metrics").status_code == 401
    submit(objects, nodes, tmp_path / "job.log")
    eventually(lambda: http.post("/classify", json={"input": "Win cash"}).is_success)
    assert 'gptclf_gate_passed{classifier="spam"} 1' in http.get("/metrics").text


def test_the_gpu_overlay_trains_and_scales_under_load_on_logical_gpus(job, two_nodes, tmp_path):
    objects = render("gpu")
    nodes, ports = two_nodes(job.pop("store"), gpus=2)
    del job["name"], job["device"]  # which are the manifest's to choose
    submit(objects, nodes, tmp_path / "job.log", *as_options(job))
    with under_load(deploy(objects, nodes, ports)):
        eventually(lambda: replicas(nodes) == 2, 300)


def test_the_example_serve_config_serves_a_store(job, two_nodes, tmp_path):
    run_here(job, epochs=6)
    nodes, ports = two_nodes(job["store"])
    env = nodes.env | {"RAY_ADDRESS": nodes.address}
    config = yaml.safe_load((ROOT / "serve/config.yaml").read_text())
    config["http_options"]["port"] = ports[8000]
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command, http = (
        [BIN / "serve", "run", tmp_path / "serve.yaml"],
        client(f"http://127.0.0.1:{ports[8000]}", KEY),
    )
    with started(command, tmp_path / "serve.log", env=env, cwd=ROOT) as server:
        server.until(lambda: healthy(str(http.base_url)))
        answer = http.post("/classify", json={"input": "claim free cash"}).json()
    assert (answer["model"], answer["data"][0]["label"]) == ("toy", "offer")
