"""Real clients against a real server on loopback. docs/generation.md says how to run them."""

import os

import pytest

from tests.monitoring.harness import listening
from tests.serving.harness import start_bare


@pytest.fixture(scope="session", autouse=True)
def stay_local():
    """These are read on import, so the tests import their clients late."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in os.environ.copy():
            if name.startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_")):
                patch.delenv(name)
        yield


@pytest.fixture(scope="package")
def url(tmp_path_factory, smollm_folder):
    with listening(start_bare(tmp_path_factory.mktemp("clients"), smollm_folder).app) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def model(smollm_folder):
    return str(smollm_folder)
