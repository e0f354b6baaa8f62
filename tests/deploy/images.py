"""Builds the image with buildah. This takes no engine and no registry."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support import ROOT, program

NEEDS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="chroot and `unshare -n` need root")
HUB = ["SSL_CERT_FILE", "HF_ENDPOINT", "HF_HUB_DISABLE_XET"]


def output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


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


@contextmanager
def buildah_in(folder):
    """The command, with its storage in the folder. The base image is Debian with this Python."""
    driver = "overlay" if "overlay" in Path("/proc/filesystems").read_text() else "vfs"
    command = ["env", "BUILDAH_ISOLATION=chroot", program("buildah"), f"--root={folder}/root"]
    command += [f"--runroot={folder}/run", f"--storage-driver={driver}"]
    if driver == "overlay":  # which would leave a mount behind
        command += ["--storage-opt=overlay.skip_mount_home=true"]
    debian = [
        program("mmdebstrap"),
        "--variant=minbase",
        "--include=ca-certificates,libsqlite3-0,libffi8",
    ]
    try:
        if "localhost/base" not in output(*command, "images"):
            output(*debian, "bookworm", archive := folder / "base.tar")
            output(*command, "add", empty := output(*command, "from", "scratch"), archive)
            output(*command, "add", empty, sys.base_prefix, "/usr/local")  # Debian's is too old
            output(*command, "commit", "--rm", empty, "localhost/base")
        yield command
    finally:
        output(*command, "rm", "--all")


def build(buildah, *arguments):
    options = passed_on("--build-arg", "PIP_CERT", "PIP_FIND_LINKS", "PIP_INDEX_URL", *HUB)
    wheel = f"torch-{version('torch').partition('+')[0]}+cpu*"
    if (links := os.environ.get("PIP_FIND_LINKS")) and any(Path(links).glob(wheel)):
        arguments += ("TORCH_CPU_INDEX=file:///run/PIP_FIND_LINKS",)  # so no index is asked
    options += [f"--build-arg={one}" for one in ("BASE_IMAGE=localhost/base", *arguments)]
    options += ["--layers", "--network=host", "--pull-never"]
    said = output(*buildah, "build", *options, "--file", ROOT / "docker/Dockerfile", ROOT)
    return Image(buildah, said.split()[-1])


class Image:
    def __init__(self, buildah, name):
        self.buildah, self.name = buildah, name
        self.config = json.loads(output(*buildah, "inspect", "--type=image", name))["OCIv1"][
            "config"
        ]

    def _new_container(self):
        return output(*self.buildah, "from", "--pull-never", self.name)

    def runner(self, *options):
        """The prefix that runs a command in a new container."""
        return [*self.buildah, "run", "--network=host", *options, self._new_container(), "--"]

    def new_root(self):
        """A folder with a fresh copy of the image's files."""
        return output(*self.buildah, "mount", self._new_container())
