import pytest

from tests.serving.harness import start
from tests.support import run_here


@pytest.fixture
def client(job):
    return start(run_here(job)[0])


@pytest.fixture(autouse=True)
def fresh_scrapes(monkeypatch):
    """On a busy machine, a scrape could give the survey before."""
    monkeypatch.setattr("gptclf.monitoring.collector.SECONDS_TO_WAIT", 60)
    monkeypatch.setattr("gptclf.monitoring.collector.SECONDS_COSTLY", 60)
