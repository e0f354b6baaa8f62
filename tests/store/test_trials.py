"""Shadows, canaries and NAME@VERSION, as the store and the commands see them."""

import json
import shutil

import pytest

from gptclf.errors import InputError, NotComparedError, RefusedError
from gptclf.records.version import split_version
from gptclf.store.live import approval_of, live, promote, prune, release, roll_back
from gptclf.store.store import Store
from tests.serving.harness import trial_store


@pytest.fixture
def store(tmp_path, tiny_folder, suite_folder, tmp_path_factory):
    folder = trial_store(tmp_path_factory.getbasetemp(), tiny_folder, suite_folder)
    return Store.open(shutil.copytree(folder, tmp_path / "gptclf-store"))


def state(store):
    pointer = live(store, "toy")
    return pointer.version, pointer.candidate and (
        pointer.candidate.version,
        str(pointer.candidate),
    )


def test_a_version_goes_from_shadow_to_canary_to_live(store, gptclf, tiny_folder):
    def listed():
        return {row["version"]: row for row in json.loads(gptclf("list", "--json")[1])["versions"]}

    assert "toy version 2 shadows the live version" in gptclf("promote", "toy@2", "--shadow")[1]
    assert state(store) == (1, (2, "shadow"))
    assert [number for number, row in listed().items() if row["shadow"]] == [2]
    told = json.loads(gptclf("promote", "toy", 2, "--canary", 10, "--json")[1])
    assert (told["promoted"], told["canary"], listed()[2]["canary"]) == (False, 10, 10)
    assert (listed()[1]["live"], listed()[1]["base"]) == (True, str(tiny_folder))
    assert "passed, canary for 10% of the texts" in gptclf("list")[1]

    code, _, error = gptclf("promote", "toy")
    assert (code, "as in toy@2" in error) == (2, True)
    assert gptclf("promote", "toy@2")[0] == 0
    assert state(store) == (2, None)
    assert b"candidate" not in store.folder.read("classifiers/toy/live/4.json")
    assert (roll_back(store, "toy").number, state(store)) == (1, (1, None))


def test_a_rollback_ends_the_trial_alone(store):
    promote(store, store.version("toy@2"))
    promote(store, store.version("toy@3"), "to try it", canary=50)
    assert (roll_back(store, "toy").number, state(store)) == (2, (2, None))
    promote(store, store.version("toy@3"), "to try it", shadow=True)
    assert (roll_back(store, "toy", 1).number, state(store)) == (1, (1, None))
    with pytest.raises(InputError, match="no earlier live version"):
        roll_back(store, "toy")


def test_a_trial_holds_automatic_promotions_and_outlasts_a_release(store):
    roll_back(store, "toy", 1)
    promote(store, store.version("toy@2"), shadow=True)
    assert release(store, "toy")
    assert not promote(store, store.version("toy@3"), automatic=True)
    assert state(store) == (1, (2, "shadow"))
    assert promote(store, store.version("toy@3"))
    assert state(store) == (3, None)


def test_a_trial_needs_what_a_promotion_needs_and_its_waiver_lasts(store):
    with pytest.raises(RefusedError, match="the gate refused"):
        promote(store, store.version("toy@4"), shadow=True)
    with pytest.raises(RefusedError, match="the gate refused"):
        approval_of(store, store.version("toy@4"))
    promote(store, store.version("toy@2"))
    with pytest.raises(NotComparedError):
        promote(store, store.version("toy@3"), canary=5)

    promote(store, store.version("toy@4"), "a new class", shadow=True)
    promote(store, store.version("toy@4"), canary=5)
    promote(store, store.version("toy@4"))
    assert (state(store), live(store, "toy").accepted) == ((4, None), "a new class")
    roll_back(store, "toy")
    assert approval_of(store, store.version("toy@4")).accepted == "a new class"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("promote toy@1 --shadow", "is live already"),
        ("promote toy@2 --shadow --canary 5", "only one of them"),
        ("promote toy@2 --canary 0", "above 0"),
        ("promote toy@2 --canary nan", "above 0"),
        ("promote toy@2 --canary 101", "at most 100"),
        ("promote toy@2 3", "two versions"),
        ("promote toy@latest", "number must follow"),
        ("promote toy@9", "no version 9"),
        ("rollback toy@1", "with --to"),
        ("prune toy@1", "cannot name a classifier"),
    ],
)
def test_a_wrong_move_is_refused(store, gptclf, arguments, message):
    code, _, error = gptclf(*arguments.split())
    assert (code, message in error, state(store)) == (2, True, (1, None))


def test_a_trial_needs_a_live_version(store):
    store.folder.delete("classifiers/toy/live")
    with pytest.raises(InputError, match="has no live version"):
        promote(store, store.version("toy@2"), shadow=True)


def test_pruning_spares_a_candidate_and_a_marked_version_cannot_become_one(store):
    store.folder.create("classifiers/toy/pruning/3-mark", b"")
    with pytest.raises(InputError, match="being pruned"):
        promote(store, store.version("toy@3"), shadow=True)
    promote(store, store.version("toy@2"), canary=1)
    assert [version.number for version in prune(store, "toy", 1)] == [3]
    assert state(store) == (1, (2, "canary for 1% of the texts"))


def test_a_canary_takes_its_share_and_keeps_it_as_the_share_grows(store):
    texts, taken = [f"text {n}" for n in range(4000)], {}
    for percent in 10, 50, 100:
        promote(store, store.version("toy@2"), canary=percent)
        candidate = live(store, "toy").candidate
        taken[percent] = set(filter(candidate.takes, texts))
        assert len(taken[percent]) / 40 == pytest.approx(percent, abs=2)
        assert all(candidate.takes(f" {text.upper()}") for text in taken[percent])
    assert taken[10] < taken[50] < taken[100] == set(texts)


def test_a_name_is_taken_apart():
    assert split_version("toy") == ("toy", None)
    assert split_version("toy", 3) == split_version("toy@3") == split_version("toy@3", 3)
