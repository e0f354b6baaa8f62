import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gptclf.errors import GptclfError, InputError
from gptclf.progress import SILENT
from gptclf.stages.heartbeat import recorded
from gptclf.store import live as log
from gptclf.store.folder import Folder
from gptclf.store.live import live, promote, prune, roll_back
from gptclf.store.store import Store, Version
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
    assert (
        numbers(store) == store.folder.numbers("classifiers/toy/versions", "")[::-1] == [6, 4, 3, 2]
    )
    assert roll_back(store, "toy").number == 2
    with pytest.raises(InputError, match="no version 1"):
        roll_back(store, "toy")
    assert [v.number for v in prune(store, "toy", 0)] == [4, 3]
    assert (numbers(store), live(store, "toy").action) == ([6, 2], "rollback")


def test_a_move_that_races_with_pruning_wins_whole_or_not_at_all(store, monkeypatch, tmp_path):
    twin = Store.open(shutil.copytree(str(store), tmp_path / "twin"))
    create = store.folder.create

    def overtaken(key, content):  # pruning has chosen its versions, and is about to mark them
        del twin.folder.create
        promote(twin, twin.version("toy", 1), "just in time")
        return twin.folder.create(key, content)

    twin.folder.create = overtaken
    prune(twin, "toy", 1)
    assert (numbers(twin), roll_back(twin, "toy", 1).number) == ([6, 3, 2, 1], 1)

    def too_late(key, content):  # the rollback has made its checks, and is about to write
        monkeypatch.setattr(store.folder, "create", create)
        prune(store, "toy", 1)
        return create(key, content)

    monkeypatch.setattr(store.folder, "create", too_late)
    with pytest.raises(InputError, match="no version 1"):
        roll_back(store, "toy", 1)
    store.folder.create("classifiers/toy/versions/2/pruning", b"")  # as 0.3.0 marks it
    with pytest.raises(InputError, match="being pruned"):
        roll_back(store, "toy")
    assert live(store, "toy").version == 3


def test_prunes_at_once_all_end_cleanly(store):
    for number in range(300):
        store.folder.path(f"classifiers/toy/versions/1/gate/{number}.html").touch()
    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (start.wait(), prune(store, "toy", 1)), range(4)))
    assert store.folder.names("classifiers/toy/versions") == ["2", "3", "6"]
    assert store.folder.names("classifiers/toy/pruning") == []


def test_a_prune_that_ends_leaves_the_marks_of_another(store, monkeypatch):
    delete = Version.delete

    def interrupted(_):
        raise KeyboardInterrupt

    def meanwhile(version):
        monkeypatch.setattr(Version, "delete", interrupted)
        with pytest.raises(KeyboardInterrupt):
            prune(store, "toy", 1)
        with pytest.raises(InputError, match="being pruned"):
            roll_back(store, "toy", 1)
        monkeypatch.setattr(Version, "delete", delete)
        delete(version)

    monkeypatch.setattr(Version, "delete", meanwhile)
    prune(store, "toy", 1)
    assert numbers(store) == [6, 3, 2]


def test_a_killed_prune_is_finished_by_a_later_one(store):
    for number in 1, 4:
        store.folder.create(mark := f"classifiers/toy/pruning/{number}-killed", b"")
        os.utime(store.folder.path(mark), (0, 0))
    store.folder.delete("classifiers/toy/versions/4/plan.json")
    assert prune(store, "toy", 10) == []
    assert store.folder.names("classifiers/toy/versions") == ["1", "2", "3", "5", "6"]
    assert roll_back(store, "toy", 1).number == 1


def test_a_rollback_that_races_a_promotion_does_not_undo_both(store, monkeypatch):
    roll_back(store, "toy")
    write = log._write_entry

    def overtaken(*arguments):
        monkeypatch.setattr(log, "_write_entry", write)
        promote(store, store.version("toy", 3))
        return write(*arguments)

    monkeypatch.setattr(log, "_write_entry", overtaken)
    with pytest.raises(GptclfError, match="version 3 went live meanwhile"):
        roll_back(store, "toy")
    assert log.read_log(store, "toy").standing() == [1, 2, 3]


def test_what_killed_writers_left_is_removed_and_a_write_under_way_is_not(tmp_path, gptclf):
    files = Store.open(tmp_path / "store", create=True).folder
    old, slow, recent = (f"bases/.{digit * 32}/weights" for digit in "012")
    for key in old, slow, recent, "classifiers/.gitkeep":
        files.create(key, b"half")
    for key in old, f"{old}/..", f"{slow}/..", "classifiers/.gitkeep":
        os.utime(files.path(key.removesuffix("/weights/..")), (0, 0))
    assert "0" * 32 in gptclf("prune", "--store", files)[1]
    kept = list(map(files.exists, [old, slow, recent, "classifiers/.gitkeep"]))
    assert kept == [False, True, True, True]


def test_the_next_copy_of_a_base_removes_a_killed_one_and_fails_no_other(tmp_path):
    files, source = Folder(tmp_path), Path(__file__)

    def overtaken(staged):
        (staged / "weights").touch()  # this is all that a killed copy would leave
        files.create_copies("bases/other", [source])
        assert staged.exists()
        files.create_copies("bases/hash", [source])
        assert not staged.exists()
        (staged / "config").touch()

    files.create_folder("bases/hash", overtaken)
    assert set(files.walk("bases")) == {f"bases/{key}/{source.name}" for key in ("hash", "other")}
