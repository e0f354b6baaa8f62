import json
import shutil

import pytest

from gptclf.errors import InputError
from gptclf.pipeline.heartbeat import recorded
from gptclf.progress import SILENT
from gptclf.store import pruning
from gptclf.store.live import live, promote, roll_back
from gptclf.store.store import Store
from gptclf.store.version import Version
from tests.support import eventually, run_here


@pytest.fixture
def store(job):
    """Versions 1 to 3 went live in turn, and 4 to 6 were only prepared."""
    for _ in range(3):
        store, version = run_here(job, method="linear")
    for _ in range(3):
        store.add_version("toy", version.plan(), version.assignments())
    return store


def numbers(store):
    return [version.number for version in store.versions("toy")]


def test_the_live_version_its_rollback_target_the_newest_and_a_jobs_stay(store, gptclf):
    options = "prune", "--keep=1", "--store", store, "--json"
    with recorded(store.folder, "toy", "finetune", SILENT) as job:
        job.note(version=4)
        eventually(lambda: [record for record in store.jobs("toy") if record.version])
        listed = json.loads(gptclf(*options, "--dry-run")[1])["pruned"]
        assert ([one["version"] for one in listed], len(numbers(store))) == ([5, 1], 6)
        assert json.loads(gptclf(*options)[1])["pruned"] == listed
    assert numbers(store) == store.folder.numbers("classifiers/toy/versions")[::-1] == [6, 4, 3, 2]
    assert roll_back(store, "toy").number == 2
    with pytest.raises(InputError, match="no version 1"):
        roll_back(store, "toy")
    assert [v.number for v in pruning.prune(store, "toy", 0)] == [4, 3]
    assert (numbers(store), live(store, "toy").action) == ([6, 2], "rollback")


def test_a_move_that_races_with_pruning_wins_whole_or_not_at_all(store, monkeypatch, tmp_path):
    twin = Store.open(shutil.copytree(str(store), tmp_path / "twin"))
    mark, create = Version.mark_for_pruning, store.folder.create

    def overtaken(version):
        if version.number == 1:
            promote(twin, version, "just in time")
        mark(version)

    with monkeypatch.context() as patch:
        patch.setattr(Version, "mark_for_pruning", overtaken)
        pruning.prune(twin, "toy", 1)
    assert (numbers(twin), roll_back(twin, "toy", 1).number) == ([6, 3, 2, 1], 1)

    def too_late(key, content):  # the rollback has made its checks, and is about to write
        monkeypatch.setattr(store.folder, "create", create)
        pruning.prune(store, "toy", 1)
        return create(key, content)

    monkeypatch.setattr(store.folder, "create", too_late)
    with pytest.raises(InputError, match="no version 1"):
        roll_back(store, "toy", 1)
    store.version("toy", 2).mark_for_pruning()
    with pytest.raises(InputError, match="being pruned"):
        roll_back(store, "toy")
    assert live(store, "toy").version == 3
