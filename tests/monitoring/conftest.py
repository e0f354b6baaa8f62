import shutil

import pytest

from gptclf.store.store import Store
from tests.support import ROOT


@pytest.fixture(autouse=True)
def fresh_scrapes(monkeypatch):
    """On a busy machine, a scrape could give the survey before."""
    monkeypatch.setattr("gptclf.monitoring.collector.SECONDS_TO_WAIT", 60)
    monkeypatch.setattr("gptclf.monitoring.collector.SECONDS_COSTLY", 60)


@pytest.fixture
def store(tmp_path):
    """With `lora` and `linear`, each live in its one version. `linear` predates question 3."""
    store = Store.open(tmp_path / "released", create=True)
    for release, key in ("format-1-0.2.0", "classifiers/lora"), ("format-1", "classifiers/linear"):
        shutil.copytree(ROOT / "tests/store/released" / release / key, store.folder.path(key))
    return store
