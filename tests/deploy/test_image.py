"""Builds the CPU image with buildah, and runs it. This takes no engine and no registry."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.deploy.compose import VARIABLES, services
from tests.processes import started
from tests.support import ROOT, eventually, program

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(os.geteuid() != 0, reason="buildah's chroot and `unshare -n` need root"),
]


def output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def succeeds(command):
    return subprocess.run(command, capture_output=True).returncode == 0


def passed_on(flag, *names):
    """Those of this machine's download settings, with any file or folder that one names."""
    options = []
    for name in names:
        if value := os.environ.get(name):
            if Path(value).exists():
                options.append(f"--volume={value}:/run/{name}:ro")
                value = f"/run/{name}"
            options.append(f"{flag}={name}={value}")
    return options


HUB = ["SSL_CERT_FILE", "HF_ENDPOINT", "HF_HUB_DISABLE_XET"]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """With storage of its own, and a Debian made here that stands in for the base image."""
    folder = tmp_path_factory.mktemp("images")
    driver = "overlay" if "overlay" in Path("/proc/filesystems").read_text() else "vfs"
    command = ["env", "BUILDAH_ISOLATION=chroot", program("buildah"), f"--root={folder}/root"]
    command += [f"--runroot={folder}/run", f"--storage-driver={driver}"]
    if driver == "overlay":  # which would leave a mount behind
        command += ["--storage-opt=overlay.skip_mount_home=true"]
    debian = [program("mmdebstrap"), "--variant=minbase", "--include=python3-venv,ca-certificates"]
    try:
        output(*debian, "bookworm", folder / "base.tar")
        output(*command, "add", empty := output(*command, "from", "scratch"), folder / "base.tar")
        output(*command, "commit", "--rm", empty, "localhost/base")
        yield command
    finally:
        output(*command, "rm", "--all")
        output(*command, "rmi", "--all", "--force")
        shutil.rmtree(folder)


def build_command(buildah, *arguments):
    options = passed_on("--build-arg", "PIP_CERT", "PIP_FIND_LINKS", "PIP_INDEX_URL", *HUB)
    if (links := os.environ.get("PIP_FIND_LINKS")) and any(Path(links).glob("torch-*+cpu*")):
        arguments += ("TORCH_CPU_INDEX=file:///run/PIP_FIND_LINKS",)  # so no index is asked
    options += [f"--build-arg={one}" for one in ("BASE_IMAGE=localhost/base", *arguments)]
    options += ["--layers", "--network=host", "--pull-never", "--tag=localhost/gptclf"]
    return [*buildah, "build", *options, "--file", ROOT / "docker/Dockerfile", ROOT]


@contextmanager
def no_network(tmp_path):
    """Gives the prefix that runs a command where there is only loopback."""
    hold = f"{program('ip')} link set lo up && echo up && exec sleep infinity"
    with started(["unshare", "--net", "sh", "-c", hold], tmp_path / "net.log") as holder:
        holder.until(lambda: holder.output)
        yield ["nsenter", "--net", f"--target={holder.process.pid}"]


def runner(buildah, *options):
    """The prefix that runs a command in a new container of the image that was built last."""
    name = output(*buildah, "from", "--pull-never", "localhost/gptclf")
    return [*buildah, "run", "--network=host", *options, name, "--"]


def main_job(buildah):
    image = json.loads(output(*buildah, "inspect", "--type=image", "localhost/gptclf"))
    return [*image["OCIv1"]["config"]["Cmd"], "--json"]


def test_an_unknown_variant_stops_the_build(buildah):
    with pytest.raises(AssertionError, match=r"VARIANT must be cpu or cuda\n"):
        output(*build_command(buildah, "VARIANT=gpu"))


def test_the_plain_image_downloads_its_base_and_runs_the_main_job(buildah, tmp_path):
    output(*build_command(buildah))
    inside = runner(buildah, *passed_on("--env", *HUB))
    assert output(*inside, "id", "-u") == "1000"
    assert output(*inside, "sh", "-c", "cat ~/ray_bootstrap_config.yaml") == "{}"
    assert len(output(*inside, "bash", "-lc", "which ray python grep wget").split()) == 4
    installed = output(*inside, "pip", "freeze", "--all").lower().replace("_", "-").split()
    lock = (ROOT / "docker/requirements.lock").read_text().splitlines()
    assert {line for line in lock if line[0] != "#"} <= set(installed)
    assert f"{(ROOT / 'constraints.txt').read_text().strip()}+cpu" in installed

    with no_network(tmp_path) as offline, pytest.raises(AssertionError, match="could not download"):
        output(*offline, *inside, *main_job(buildah))
    assert json.loads(output(*inside, *main_job(buildah)))["promoted"]


def test_with_baked_weights_the_main_job_needs_no_network(buildah, tmp_path):
    output(*build_command(buildah, "BAKE=gpt2"))
    with no_network(tmp_path) as offline:
        assert json.loads(output(*offline, *runner(buildah), *main_job(buildah)))["promoted"]


def test_the_compose_files_commands_work_together(buildah, tmp_path):
    """A container for each service, with one store, and one loopback in place of their network."""
    found, store = services(), tmp_path / "store"
    built = found["ray"]["build"]["args"]
    output(*build_command(buildah, *(f"{name}={value}" for name, value in built.items())))
    store.mkdir()
    os.chown(store, 1000, 1000)
    with no_network(tmp_path) as offline, ExitStack() as stack:

        def inside(name):
            options = [f"--env={key}={value}" for key, value in found[name]["environment"].items()]
            mode = "ro" if found[name]["volumes"][0].get("read_only") else "rw"
            return [*offline, *runner(buildah, f"--volume={store}:/store:{mode}", *options)]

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
