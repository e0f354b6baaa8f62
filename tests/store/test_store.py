import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gptclf.errors import DamagedError, GptclfError, InputError, RefusedError
from gptclf.inference.load import load_classifier
from gptclf.model.checkpoint import load_base
from gptclf.stages.gate import gate_version
from gptclf.store.folder import Folder
from gptclf.store.live import history, live, promote, roll_back
from gptclf.store.store import Store
from tests.support import flip_last_byte, row_of, run_here, save_rows, save_tiny_gpt, toy_rows

pytestmark = pytest.mark.slow


def contents(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_no_later_command_changes_a_stored_file(job):
    store, first = run_here(job)
    before = contents(job["store"])
    run_here(job, seed=1)
    gate_version(store, first)
    roll_back(store, "toy")
    with pytest.raises(InputError, match="trained already"):
        first.add_artifact(first.manifest(), b"", b"")
    assert before.items() <= contents(job["store"]).items()
    assert len(store.folder.names("bases")) == len(store.folder.names("baselines")) == 1


@pytest.mark.parametrize("examples", [True, False])
def test_users_texts_are_only_in_the_page_which_can_go_without_them(job, examples):
    # A page quotes mistakes, and no classifier can tell which rows have been given a wrong label.
    rows = [row if n % 6 else row_of(row.text, "plans") for n, row in enumerate(toy_rows())]
    save_rows(job["data"], rows)
    for seed in range(2):
        store, version = run_here(job, examples=examples, seed=seed)
    holding = {
        path.suffix
        for path, content in contents(job["store"]).items()
        # A page shades a text word by word.
        if any(row.text.encode() in re.sub(rb"<[^<>]*>", b"", content) for row in rows)
    }
    assert holding == ({".html"} if examples else set())
    Path(version.latest_page()).unlink()
    promote(store, version)


def test_writers_that_race_each_get_a_number(job):
    store, version = run_here(job)
    plan, assignments = version.plan(), version.assignments()
    with ThreadPoolExecutor(8) as pool:
        added = pool.map(lambda _: store.add_version("toy", plan, assignments).number, range(16))
        list(pool.map(lambda _: promote(store, version), range(16)))
        assert sorted(added) == list(range(2, 18))
    assert len(history(store, "toy")) == 17


def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(GptclfError, match="No space left"):
        Folder(tmp_path).create("a.json", b"{}")
    with pytest.raises(GptclfError, match="No space left"):
        Folder(tmp_path).create_copies("b", [Path(__file__)])
    assert list(tmp_path.iterdir()) == []


def test_only_a_version_that_passed_can_be_promoted(job):
    store, _ = run_here(job)
    _, ungated = run_here(job, gated=False)
    _, forgetful = run_here(job, method="last-block", lr=0.01, epochs=8)
    for version, message in (ungated, "not been gated"), (forgetful, "the gate refused"):
        with pytest.raises(RefusedError, match=message):
            promote(store, version)
    assert live(store, "toy").version == 1
    gate_version(store, forgetful, "route")
    promote(store, forgetful)
    assert (live(store, "toy").version, live(store, "toy").report) == (3, 2)


def test_a_report_speaks_only_for_the_bytes_it_judged(job):
    store, first = run_here(job, promoted=False)
    _, second = run_here(job, gated=False, seed=1)
    second.add_report(first.report(1), "")
    with pytest.raises(RefusedError, match="not the artifact"):
        promote(store, second)
    flip_last_byte(next(store.folder.path(first.key).glob("*.safetensors")))
    with pytest.raises(DamagedError, match="does not match its hash"):
        promote(store, first)
    assert live(store, "toy") is None


def test_a_classifier_is_not_loaded_onto_another_base(job, tmp_path):
    _, version = run_here(job, gated=False)
    other = load_base(save_tiny_gpt(tmp_path / "other", seed=1))
    with pytest.raises(DamagedError, match="another base"):
        load_classifier(version, version.manifest(), other)


def test_rollback_undoes_promotions_one_by_one(job):
    for _ in range(3):
        store, _ = run_here(job)
    run_here(job, promoted=False)
    assert [roll_back(store, "toy").number for _ in range(2)] == [2, 1]
    with pytest.raises(InputError, match="no earlier live version"):
        roll_back(store, "toy")
    with pytest.raises(InputError, match="never been live"):
        roll_back(store, "toy", to=4)
    assert roll_back(store, "toy", to=3).number == live(store, "toy").version == 3
    assert [entry.version for entry in history(store, "toy")] == [1, 2, 3, 2, 1, 3]


@pytest.mark.parametrize(
    ("name", "number", "message"),
    [("other", None, "It has: toy"), ("toy", 9, "no version 9"), ("../toy", 1, "cannot name")],
)
def test_an_unknown_name_or_version_is_refused(job, name, number, message):
    store, _ = run_here(job, gated=False)
    with pytest.raises(InputError, match=message):
        store.version(name, number)


def test_what_is_not_a_store_of_this_release_is_refused(tmp_path):
    with pytest.raises(InputError, match="no store at"):
        Store.open(tmp_path)
    with pytest.raises(InputError, match="s3://BUCKET"):
        Store.open("gs://bucket/store", create=True)
    (tmp_path / "store.json").write_text('{"format": 2}')
    with pytest.raises(DamagedError, match="newer gptclf"):
        Store.open(tmp_path)
