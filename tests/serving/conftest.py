import pytest

from tests.serving.harness import start
from tests.support import run_here


@pytest.fixture
def client(job):
    return start(run_here(job)[0])
