"""Where jobs are placed, with Ray's logical GPUs and a head that has no core to offer."""

import subprocess
import sys
import tempfile

import pytest
import torch

from gptclf.store.store import Store
from tests.cluster.nodes import Nodes, ended
from tests.processes import started
from tests.support import run_here

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, s3):
    logs = tmp_path_factory.mktemp("scheduling")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Nodes(folder, logs, 0) as cluster:
        yield cluster


def test_a_job_waits_for_a_gpu_node_and_trains_there(nodes, job):
    job |= {"device": "auto", "gpu_wait": 200, "epochs": 20}
    with nodes.node("--num-cpus=2"), nodes.submitting(job) as command:
        command.until(lambda: "Waiting up to 200 s for a GPU" in command.progress)
        groups = nodes.api("GET", "v0/placement_groups?detail=1")["data"]["result"]["result"]
        (request,) = [group for group in groups if group["state"] == "PENDING"]
        assert request["bundles"][0]["unit_resources"] == {"CPU": 1, "GPU": 1}  # for an autoscaler
        with nodes.node("--num-cpus=1", "--num-gpus=1"):
            command.until(lambda: "Epoch 1/" in command.progress)
            assert list(map(len, nodes.processes("ray::RayTrainWorker"))) == [0, 0, 1]
            code, _, log = ended(command)
    assert (code, "Falling back" in log) == (0, False)


def test_with_no_gpu_in_time_auto_falls_back_and_cuda_fails(nodes, job):
    with nodes.node("--num-cpus=2"):
        code, _, log = nodes.submit(job | {"device": "auto", "gpu_wait": 5})
        assert (code, log.count("Falling back to the CPU: a GPU did not come in 5 s")) == (0, 1)
        code, output, _ = nodes.submit(job | {"device": "cuda", "gpu_wait": 5})
    assert (code, "CUDA is not available" in output["error"]) == (1, True)
    failed, fallen = Store.open(job["store"]).jobs("toy")
    assert (fallen.device, fallen.fallback, failed.stage) == ("cpu", True, "wait")


def test_a_cluster_that_cannot_grow_is_not_waited_for(nodes, job):
    code, output, _ = nodes.submit(job)
    assert (code, "do not have a core" in output["error"]) == (2, True)
    with nodes.node("--num-cpus=2"):
        code, _, log = nodes.submit(job | {"device": "auto"})
    assert (code, "Ray does not have a GPU" in log, "for a GPU" in log) == (0, True, False), log


BUSY = """
import ray
from gptclf.cluster import resources
from gptclf.cluster.connect import connected

resources.CPU_WAIT = 5
with connected("auto"):
    ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
    resources.find_resources("cpu")
"""


def test_cores_that_stay_busy_are_waited_for_and_then_named(nodes):
    env = nodes.env | {"RAY_ADDRESS": nodes.address}
    with nodes.node("--num-cpus=1"):
        done = subprocess.run([sys.executable, "-c", BUSY], env=env, capture_output=True, text=True)
    assert "Ray did not have a core free within 5 s" in done.stderr


GATE = """
import sys, time, ray
from gptclf import run_gate

ray.init()
print(run_gate("toy", store=sys.argv[1], address="auto").passed, flush=True)
time.sleep(600)
"""


def test_the_gates_process_ends_though_its_caller_stays_connected(nodes, job):
    """An idle worker would keep its GPU's memory."""
    run_here(job := job | {"device": "auto"}, gated=False)
    env = nodes.env | {"RAY_ADDRESS": nodes.address}
    with (
        nodes.node("--num-cpus=1", "--num-gpus=1"),
        started([sys.executable, "-c", GATE, job["store"]], next(nodes.logs), env=env) as caller,
    ):
        (gate,) = caller.until(lambda: nodes.processes("ray::_gate_on_worker")[1])
        caller.until(lambda: "True" in caller.output)
        caller.until(lambda: not gate.is_running())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_cuda_fails_on_a_gpu_that_torch_cannot_use(nodes, job):
    with nodes.node("--num-cpus=1", "--num-gpus=1"):
        code, output, _ = nodes.submit(job | {"device": "cuda"})
    assert (code, "CUDA is not available" in output["error"]) == (2, True)


def test_a_folder_that_a_node_does_not_share_is_named(nodes, job, tmp_path):
    if subprocess.call(["unshare", "-m", "true"]):
        pytest.skip("needs the right to make a mount namespace")
    (store := tmp_path / "store").mkdir()
    hidden = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs empty "$0" && exec "$@"', store]
    with nodes.node("--num-cpus=1", within=hidden):
        code, output, _ = nodes.submit(job | {"store": store})
    assert (code, "does not see the store" in output["error"]) == (2, True)
