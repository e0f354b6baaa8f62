import os
import signal
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

from gptclf.backends import CPU
from gptclf.cli.app import main
from gptclf.errors import GptclfError
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.store.s3 import client
from tests import support
from tests.seaweed import seaweed

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return support.save_tiny_gpt(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load_base(tiny_folder)


@pytest.fixture(scope="session")
def engine(tiny):
    return Engine(tiny, CPU, torch.float32)


@pytest.fixture(scope="session", params=support.FAMILIES)
def family_folder(tmp_path_factory, request):
    return support.save_tiny_gpt(tmp_path_factory.mktemp(request.param), family=request.param)


@pytest.fixture(scope="session")
def family(family_folder):
    """An engine for a tiny base of each supported architecture."""
    return Engine(load_base(family_folder), CPU, torch.float32)


@pytest.fixture
def hasty_host():
    """The host program has let fp32 matmuls run in TF32 on a GPU, and in bf16 on a CPU."""
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def downloaded(base):
    try:
        return locate_base(base)
    except GptclfError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def gpt2_folder():
    return downloaded("gpt2")


@pytest.fixture(scope="session")
def smollm_folder():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return Engine(load_base(gpt2_folder), CPU)


@pytest.fixture(scope="session")
def suite_folder(tmp_path_factory, engine):
    return support.save_suite_passed_by(engine, tmp_path_factory.mktemp("suite"))


@pytest.fixture
def job(tmp_path, tiny_folder, suite_folder):
    """The settings of a quick run on the tiny base, with a store of its own."""
    return {
        "data": support.save_rows(tmp_path / "rows.csv", support.toy_rows()),
        "name": "toy",
        "base": str(tiny_folder),
        "suite": suite_folder,
        "store": str(tmp_path / "store"),
        "device": "cpu",
        "epochs": 2,
    }


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """With this file in its home, no Ray that a test starts asks a cloud metadata address."""
    home = Path(tmp_path_factory.mktemp("home"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("HOME", str(home))
        for name in os.environ.copy():
            if name.startswith(("AWS_", "GPTCLF_", "XDG_CACHE_HOME")):
                patch.delenv(name)
        # Nor does an S3 client, and none finds the developer's account.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        yield home


@pytest.fixture
def gptclf(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and gives its exit code, output and progress."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def s3(tmp_path_factory, own_home):
    """SeaweedFS, behind a link that a test can cut. Child processes find it too."""
    with seaweed(tmp_path_factory.mktemp("s3")) as link, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", link.url)
        client.cache_clear()
        client().create_bucket(Bucket="tests")
        yield link
    client.cache_clear()


@pytest.fixture
def bucket(s3):
    """A URI that nothing has used."""
    return f"s3://tests/{uuid4().hex}"


_SLOW_FIXTURES = {"gpt2_folder", "smollm_folder", "s3"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if not _SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
