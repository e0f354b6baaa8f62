"""Ray's own autoscaler, with a head that has no core and workers that scale from zero."""

import tempfile
from contextlib import ExitStack

import pytest

from gptclf.store.store import Store
from tests.cluster.nodes import Nodes, ended
from tests.support import run_here

pytestmark = pytest.mark.cluster

HEAD, CPU, GPU = (0, 0), {"cpu": {"CPU": 2}}, {"gpu": {"CPU": 1, "GPU": 1}}


@pytest.fixture
def autoscaling(tmp_path, s3):
    def start(scalable, version=2):
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        nodes = stack.enter_context(Nodes(folder, tmp_path, 0, scalable, version))
        assert nodes.resources() == [HEAD]
        return nodes

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("version", [2, 1])
def test_a_job_gets_cores_and_does_not_wait_for_a_gpu_that_cannot_come(autoscaling, job, version):
    nodes = autoscaling(CPU, version)
    code, output, log = nodes.submit(job | {"device": "auto"})
    assert (code, output.get("promoted"), nodes.resources()) == (0, True, [HEAD, (2, 0)]), log
    assert log.count("Falling back to the CPU: Ray does not have a GPU") == 1
    (record,) = Store.open(job["store"]).jobs("toy")
    assert (record.device, record.fallback) == ("cpu", True)


@pytest.mark.parametrize("version", [2, 1])
def test_a_job_gets_a_gpu_node_though_a_cpu_node_would_do(autoscaling, job, version):
    nodes = autoscaling(CPU | GPU, version)
    code, output, log = nodes.submit(job | {"device": "auto"})
    assert (code, output.get("promoted"), nodes.resources()) == (0, True, [HEAD, (1, 1)]), log
    assert "Falling back" not in log


def test_more_workers_than_the_autoscaler_can_add_are_refused(autoscaling, job):
    code, output, _ = autoscaling(CPU).submit(job, "--workers=3")
    assert (code, "do not have 3 cores" in output["error"]) == (2, True)


@pytest.mark.parametrize(("scalable", "added"), [(CPU, (2, 0)), (CPU | GPU, (1, 1))])
def test_prediction_gets_a_worker(autoscaling, job, tmp_path, scalable, added):
    run_here(job)
    nodes = autoscaling(scalable)
    options = f"--output={tmp_path / 'out.csv'}", f"--store={job['store']}"
    address = f"--address={nodes.address}"
    with nodes.command("predict", "toy", job["data"], address, *options, env=nodes.env) as command:
        code, output, log = ended(command)
    # Ray Data may ask for a further node of its own accord.
    assert (code, output.get("rows"), added in nodes.resources()) == (0, 180, True), log
