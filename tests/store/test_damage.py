"""Each kind of file in a store is damaged in turn, and each command still does the right thing."""

import json
import os
import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptclf.backends import CPU
from gptclf.errors import DamagedError, GptclfError
from gptclf.monitoring.collector import Survey
from gptclf.records.config import RunConfig
from gptclf.records.version import Pointer
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages.prepare import prepare
from gptclf.store.live import Log, live, prune, roll_back
from gptclf.store.store import Store
from tests.monitoring.harness import job_record
from tests.support import run_here, save_rows, toy_rows

pytestmark = pytest.mark.slow

TOY = "classifiers/toy"


@pytest.fixture(scope="module")
def settings(tmp_path_factory, tiny_folder, suite_folder):
    """Those that made a store in which versions 1 to 3 went live in turn, and 4 only passed."""
    folder = tmp_path_factory.mktemp("sound")
    job = {"data": save_rows(folder / "rows.csv", toy_rows()), "store": str(folder / "store")}
    job |= {"name": "toy", "base": str(tiny_folder), "suite": suite_folder}
    job |= {"device": "cpu", "method": "linear"}
    for number in range(1, 5):
        store, _ = run_here(job, promoted=number < 4)
    store.jobs("toy").add(job_record())
    return job


@pytest.fixture
def store(settings, tmp_path):
    """It has no spare log entries, like one that 0.3.0 wrote."""
    ignore = shutil.ignore_patterns("*.copy")
    return Store.open(shutil.copytree(settings["store"], tmp_path / "store", ignore=ignore))


def damage(store, pattern):
    """A file that is not there is added as a stray."""
    path = next(store.folder.root.glob(pattern), store.folder.path(pattern))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{")
    os.utime(path, (0, 0))
    return path


def served(store):
    return Catalog(store, find_default_base(store, None), CPU).versions().get("toy")


def pruned(store):
    return [version.number for version in prune(store, "toy", 1)]


OLD_OR_STRAY = [  # and whether the exporter counts it
    (f"{TOY}/live/1.json", True),
    (f"{TOY}/jobs/1.json", True),
    (f"{TOY}/versions/1/plan.json", True),
    (f"{TOY}/versions/1/classifier.json", True),
    (f"{TOY}/versions/1/gate/1.json", True),
    (f"{TOY}/versions/2/plan.json", True),
    (f"{TOY}/versions/4/plan.json", True),
    (f"{TOY}/versions/4/classifier.json", True),
    (f"{TOY}/versions/4/gate/1.json", True),
    ("baselines/*.json", True),
    ("baselines/notes.txt", True),
    ("classifiers/toy (copy)/versions/1/plan.json", True),
    (f"{TOY}/versions/1/rows.json", False),
    (f"{TOY}/versions/1/weights-*", False),
    (f"{TOY}/versions/1/predictions-*", False),
    (f"{TOY}/versions/3/gate/1.html", False),
    (f"{TOY}/versions/9", False),
    (f"{TOY}/versions/old/plan.json", False),
    (f"{TOY}/live/9/notes", False),
    (f"{TOY}/live/09.json", False),
    (f"{TOY}/pruning/notes", False),
    ("classifiers/begun/versions/1/notes", False),
    ("classifiers/README", False),
]


@pytest.mark.parametrize(("pattern", "exported"), OLD_OR_STRAY)
def test_an_old_or_stray_file_breaks_nothing(settings, store, gptclf, pattern, exported):
    damage(store, pattern)
    samples, readable = Survey(str(store)).take()
    counted = sum(sample.value for sample in samples if sample.gauge == "damaged_records")
    assert (counted, readable) == ((1, False) if exported else (0, True))

    def command(*arguments):
        code, output, _ = gptclf(*arguments, "--store", store, "--json")
        assert code == 0
        return json.loads(output)

    listed = command("list")["versions"]
    assert [(row["version"], row["live"]) for row in listed] == [(n, n == 3) for n in (4, 3, 2, 1)]
    assert served(store) == 3
    store.folder.delete(prepare(RunConfig(**settings | {"store": str(store)}))[1].key)
    assert command("prune", "--keep=1")["pruned"] == [{"name": "toy", "version": 1}]
    assert command("rollback", "toy")["version"] == 2


def test_a_run_is_promoted_with_all_of_those_damaged(settings, store):
    for pattern, _ in OLD_OR_STRAY:
        damage(store, pattern)
    _, new = run_here(settings, store=str(store))
    assert (new.latest_report().fitness.comparison.live, served(store)) == (3, new.number)


def test_list_names_what_it_skipped(store, gptclf, caplog):
    path = damage(store, f"{TOY}/versions/1/gate/1.json")
    listed = json.loads(gptclf("list", "--store", store, "--json")[1])
    assert [row["state"] for row in listed["versions"]] == ["passed"] * 3 + ["damaged"]
    assert str(path) in listed["skipped"][0]
    assert caplog.text.count(str(path)) == 1


@pytest.mark.parametrize(
    ("pattern", "meanwhile"),
    [("plan.json", 3), ("weights-*", 2), ("classifier.json", 2), ("gate/1.json", 2)],
)
def test_a_damaged_live_version_can_be_left(store, pattern, meanwhile):
    damage(store, f"{TOY}/versions/3/{pattern}")
    assert (served(store), pruned(store), roll_back(store, "toy").number) == (meanwhile, [1], 2)


@pytest.mark.parametrize("pattern", ["weights-*", "classifier.json", "gate/1.json"])
def test_a_rollback_neither_takes_a_damaged_version_nor_chooses_another(store, pattern):
    damage(store, f"{TOY}/versions/2/{pattern}")
    with pytest.raises(GptclfError, match="give --to another"):
        roll_back(store, "toy")
    assert (live(store, "toy").version, roll_back(store, "toy", 1).number) == (3, 1)


@pytest.mark.parametrize("deleted", [False, True])
def test_a_damaged_last_entry_is_read_from_its_copy(store, deleted):
    roll_back(store, "toy")
    path = damage(store, f"{TOY}/live/4.json")
    if deleted:
        path.unlink()
    assert (served(store), roll_back(store, "toy").number) == (2, 1)


def test_a_lost_last_entry_is_not_guessed_at_and_a_rollback_mends_it(store):
    roll_back(store, "toy")
    for name in "4.json", "4.copy":
        damage(store, f"{TOY}/live/{name}")
    assert (served(store), pruned(store)) == (None, [])
    for work in live, roll_back:
        with pytest.raises(DamagedError, match="--to VERSION"):
            work(store, "toy")
    roll_back(store, "toy", 2)
    assert (served(store), pruned(store)) == (2, [])


def test_the_report_tells_what_a_promotion_replaced_if_that_entry_is_lost(store):
    damage(store, f"{TOY}/live/2.json")
    assert (pruned(store), roll_back(store, "toy").number, served(store)) == ([], 2, 2)
    with pytest.raises(DamagedError, match="is not known"):
        roll_back(store, "toy")


def test_a_fresh_job_record_that_cannot_be_read_may_be_a_running_jobs(store):
    damage(store, f"{TOY}/jobs/1.json").touch()
    assert pruned(store) == []
    assert "may still be running" in store.folder.skipped[0]


def test_the_rows_keep_their_sides_if_the_newest_list_is_damaged(store):
    before = store.earlier_splits("toy")
    damage(store, f"{TOY}/versions/4/rows.json")
    assert store.earlier_splits("toy") == before == store.version("toy", 3).assignments().splits()
    assert not Survey(str(store)).take()[1]


def test_a_damaged_record_that_is_named_by_its_hash_is_restored(store):
    (baseline,) = store.baselines()
    damage(store, "baselines/*.json")
    assert store.baselines() == []
    assert store.baseline(store.add_baseline(baseline)) == baseline


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 4)), min_size=1), st.integers(0, 30))
def test_a_lost_entry_never_adds_to_what_may_be_served_or_pruned(moves, lost):
    entries, fields = [], {"created": datetime.now(UTC), "report": 1, "report_hash": ""}
    for back, version in moves:
        known = any(entry.version == version for entry in entries)
        action = "rollback" if back and known else "promote"
        entries.append(Pointer(action=action, version=version, **fields))
    lost %= len(entries)
    whole = Log(entries, entries, whole=True)
    part = Log(entries[:lost] + entries[lost + 1 :], entries[lost + 1 :], whole=False)
    assert {one.version for one in part.fallbacks()} <= {one.version for one in whole.fallbacks()}
    if len(part.standing()) > 1:
        assert part.standing()[-2:] == whole.standing()[-2:]
