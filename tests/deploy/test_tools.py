"""`.ci/tools`, with a PATH that holds only what each test puts there."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

QUICK = "weed kubectl kube-apiserver etcd docker-compose promtool ip strace chromium"


@pytest.fixture
def tools(tmp_path):
    for folder in (".ci", "bin"):
        (tmp_path / folder).mkdir()
    script = shutil.copy(ROOT / ".ci/tools", tmp_path / ".ci")
    for name in ("bash", "dirname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))

    def call(present, *arguments):
        for name in present.split():
            (tmp_path / "bin" / name).touch(0o755)
        env = {"PATH": str(tmp_path / "bin")}
        done = subprocess.run([script, *arguments], env=env, capture_output=True, text=True)
        return done.returncode, done.stderr

    return call


def test_with_everything_there_no_installer_is_needed(tools):
    assert tools(QUICK, "--quick") == (0, "")


@pytest.mark.parametrize(
    ("present", "arguments", "message"),
    [
        (QUICK.replace("weed", ""), [], "needs micromamba to install: seaweedfs."),
        (QUICK, [], "needs apt-get to install: buildah mmdebstrap bubblewrap."),
        (QUICK, ["--quik"], "usage:"),
    ],
)
def test_a_failure_says_what_is_missing(tools, present, arguments, message):
    code, said = tools(present, *arguments)
    assert code
    assert message in said
