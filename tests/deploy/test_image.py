"""Builds the image, and runs its own command and those of the compose file."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.deploy.compose import VARIABLES, services
from tests.deploy.images import HUB, NEEDS_ROOT, build, output, passed_on
from tests.processes import started
from tests.support import ROOT, eventually, program

pytestmark = [pytest.mark.cluster, NEEDS_ROOT]

TORCH = (ROOT / "constraints.txt").read_text().strip()


def succeeds(command):
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def no_network(tmp_path):
    """Gives the prefix that runs a command where there is only loopback."""
    hold = f"{program('ip')} link set lo up && echo up && exec sleep infinity"
    with started(["unshare", "--net", "sh", "-c", hold], tmp_path / "net.log") as holder:
        holder.until(lambda: holder.output)
        yield ["nsenter", "--net", f"--target={holder.process.pid}"]


def main_job(image):
    return [*image.config["Cmd"], "--json"]


def test_an_unknown_variant_stops_the_build(buildah):
    with pytest.raises(AssertionError, match=r"VARIANT must be cpu or cuda\n"):
        build(buildah, "VARIANT=gpu")


def test_the_cuda_variant_refuses_a_cpu_build_of_torch(buildah):
    if not any(Path(os.environ.get("PIP_FIND_LINKS", "/nowhere")).glob("torch-*+cpu*")):
        pytest.skip("needs torch's CPU wheel in $PIP_FIND_LINKS")
    with pytest.raises(AssertionError, match="VARIANT is cuda, but pip chose torch's cpu build"):
        build(buildah, "VARIANT=cuda")


def test_the_plain_image_downloads_its_base_and_runs_the_main_job(buildah, tmp_path):
    image = build(buildah)
    inside = image.runner(*passed_on("--env", *HUB))
    assert output(*inside, "id", "-u") == "1000"
    assert output(*inside, "sh", "-c", "cat ~/ray_bootstrap_config.yaml") == "{}"
    assert len(output(*inside, "bash", "-lc", "which ray python grep wget").split()) == 4
    installed = output(*inside, "pip", "freeze", "--all").lower().replace("_", "-").split()
    lock = (ROOT / "docker/requirements.lock").read_text().splitlines()
    assert {line for line in lock if line[0] != "#"} <= set(installed)
    assert f"{TORCH}+cpu" in installed

    with no_network(tmp_path) as offline:
        with pytest.raises(AssertionError, match="could not download"):
            output(*offline, *inside, *main_job(image))
        output(*inside, "gptclf", "prepare")
        assert json.loads(output(*offline, *inside, *main_job(image)))["promoted"]


def test_with_baked_weights_the_main_job_needs_no_network(buildah, tmp_path):
    image = build(buildah, "BAKE=gpt2")
    with no_network(tmp_path) as offline:
        assert json.loads(output(*offline, *image.runner(), *main_job(image)))["promoted"]


@pytest.fixture(scope="module")
def cuda_image(buildah):
    if not os.environ.get("TEST_CUDA_IMAGE"):
        pytest.skip("downloads 3 GB, so it needs TEST_CUDA_IMAGE=1")
    return build(buildah, "VARIANT=cuda", "BAKE=gpt2")


def test_the_cuda_image_has_no_operator_that_needs_a_compiler(cuda_image):
    inside = cuda_image.runner()
    assert output(*inside, "sh", "-c", "which cc gcc clang || true") == ""
    script = "from torch._native.registry import _dsl_name_to_lib_graph as found; print(*found)"
    overrides = ["python", "-c", script]
    assert output(*inside, *overrides) == "native"  # which is torch's own precompiled code
    assert "triton" in output(*inside, "env", "--unset=TORCH_DISABLE_NATIVE_JIT", *overrides)


def test_the_cuda_image_finds_a_driver_where_gke_mounts_it(cuda_image, tmp_path):
    (driver := tmp_path / "driver").mkdir()
    shutil.copy(next(Path("/usr/lib").glob("*/libz.so.1")), driver / "libcuda.so.1")  # any library
    inside = cuda_image.runner(f"--volume={driver}:/usr/local/nvidia/lib64:ro")
    load = ["python", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    assert succeeds([*inside, *load])
    assert not succeeds([*inside, "env", "--unset=LD_LIBRARY_PATH", *load])


def test_the_cuda_image_runs_the_main_job_on_the_cpu_without_a_gpu(cuda_image, tmp_path):
    inside = cuda_image.runner("--env=OMP_WAIT_POLICY=PASSIVE")  # the machine may be busy
    found = output(*inside, "python", "-c", "import torch; print(torch.__version__)")
    assert f"torch=={found}" == f"{TORCH}+cu130", "docs/containers.md names the driver for this"
    with (
        no_network(tmp_path) as offline,
        started([*offline, *inside, *main_job(cuda_image)], tmp_path / "job.log") as job,
    ):
        eventually(lambda: not job.running(), 1800)
    assert job.wait() == 0, job.progress
    assert "Falling back to the CPU" in job.progress
    assert json.loads(job.output)["promoted"]


def test_the_compose_files_commands_work_together(buildah, tmp_path):
    """A container for each service, with one store, and one loopback in place of their network."""
    found, store = services(), tmp_path / "store"
    built = found["ray"]["build"]["args"]
    image = build(buildah, *(f"{name}={value}" for name, value in built.items()))
    store.mkdir()
    os.chown(store, 1000, 1000)
    with no_network(tmp_path) as offline, ExitStack() as stack:

        def inside(name):
            options = [f"--env={key}={value}" for key, value in found[name]["environment"].items()]
            mode = "ro" if found[name]["volumes"][0].get("read_only") else "rw"
            return [*offline, *image.runner(f"--volume={store}:/store:{mode}", *options)]

        # Ray first: on a shared loopback, the server's embedded one would take its agent's port.
        for name in ("ray", "exporter", "server"):
            command = [*inside(name), *found[name]["command"]]
            running = stack.enter_context(started(command, tmp_path / f"{name}.log"))
            check = [*inside(name), *found[name]["healthcheck"]["test"][1:]]
            running.until(lambda check=check: succeeds(check))
        job = [word.replace("//ray:", "//127.0.0.1:") for word in found["job"]["entrypoint"]]
        assert json.loads(output(*inside("job"), *job, "--json"))["promoted"]

        key = f"--header=Authorization: Bearer {VARIABLES['GPTCLF_API_KEY']}"
        get = [*inside("exporter"), "wget", "--quiet", "-O-", key]
        passed = 'gptclf_gate_passed{classifier="sample"} 1'
        eventually(lambda: passed in output(*get, "http://127.0.0.1:9108/metrics"))
        eventually(lambda: "sample" in output(*get, "http://127.0.0.1:8000/health"))
