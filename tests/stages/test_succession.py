"""One version after another: question 3, inheritance, waivers and holds."""

import json
import random

import pytest

from gptclf.backends import CPU
from gptclf.data.dataset import labels_in
from gptclf.errors import InputError, RefusedError
from gptclf.records.config import RunConfig
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_version
from gptclf.stages.prepare import prepare, reread
from gptclf.store.live import history, live, promote, roll_back
from tests.support import flip_last_byte, row_of, run_here, save_rows, save_tiny_gpt, toy_rows

pytestmark = pytest.mark.slow


def relabelled(rows, old, new):
    return [row_of(row.text, new) if row.labels == (old,) else row for row in rows]


def test_a_classifier_of_shuffled_labels_is_refused(job):
    rows = toy_rows()
    labels = random.Random(0).sample([row.labels[0] for row in rows], len(rows))
    save_rows(job["data"], map(row_of, (row.text for row in rows), labels, strict=True))
    store, version = run_here(job)
    assert "no better than guessing" in version.latest_report().reasons[0]
    assert live(store, "toy") is None


def test_a_destroyed_class_is_refused_with_its_examples_and_can_be_accepted(job, tmp_path, gptclf):
    job["test"] = save_rows(tmp_path / "test.csv", toy_rows(30, seed=9))
    run_here(job)
    save_rows(job["data"], [*relabelled(toy_rows(), "thanks", "offer"), row_of("?", "thanks")])
    store, version = run_here(job)
    report = gate_version(store, version, None, reread(version))
    assert "on 'thanks'" in report.reasons[0]
    flipped = report.fitness.comparison.flipped[0]
    assert (flipped.live, flipped.candidate) == (["thanks"], ["offer"])
    assert flipped.text in version.page(1).decode()

    options = ["toy", "--store", job["store"]]
    assert (gptclf("promote", *options)[0], gptclf("promote", *options, "--accept", " ")[0]) == (
        3,
        2,
    )
    assert gptclf("promote", *options, "--accept", "merged on purpose")[0] == 0
    assert "accepted (merged on purpose), live" in gptclf("list", *options[1:])[1]
    assert Catalog(store, find_default_base(store, None), CPU).versions() == {"toy": 2}
    roll_back(store, "toy")
    roll_back(store, "toy", to=2)
    assert live(store, "toy").accepted == "merged on purpose"


def test_accept_waives_no_other_question(job):
    store, version = run_here(job, method="last-block", lr=0.05, minimums={"recall": 1})
    with pytest.raises(RefusedError, match="waives question 3 alone"):
        promote(store, version, "please")
    flip_last_byte(next(store.folder.root.glob("baselines/*")))
    gate_version(store, version, "route")
    with pytest.raises(RefusedError, match="waives question 3 alone"):
        promote(store, version, "please")


def test_rows_that_the_live_version_trained_on_are_not_compared(job, tmp_path):
    store, first = run_here(job)
    seen = save_rows(tmp_path / "seen.csv", reread(first).splits["train"])
    other = save_rows(
        tmp_path / "other.csv", [row_of(r.text + " ok", *r.labels) for r in toy_rows()]
    )
    _, second = run_here(job, data=other, test=seen, validation=seen)
    assert second.latest_report().fitness.comparison.status == "not compared"
    assert live(store, "toy").version == 1


def test_the_live_version_classifies_new_rows_on_its_own_base(job, tmp_path):
    run_here(job, base=str(save_tiny_gpt(tmp_path / "other", seed=1)))
    rows = [row_of(row.text + " ok", *row.labels) for row in toy_rows(20)]
    _, version = run_here(job, test=save_rows(tmp_path / "test.csv", rows))
    assert version.latest_report().fitness.comparison.overall.rows == 60 + 18


def test_versions_are_compared_after_their_data_has_gone(job):
    run_here(job)
    store, version = run_here(job, gated=False, seed=1)
    job["data"].unlink()
    assert gate_version(store, version).fitness.comparison.overall.rows == 36


def test_a_damaged_live_version_is_not_compared(job):
    store, first = run_here(job)
    flip_last_byte(next(store.folder.path(first.key).glob("predictions-*")))
    report = run_here(job)[1].latest_report()
    assert (report.waivable, "does not match its hash" in report.reasons[0]) == (True, True)


def test_a_version_never_replaces_one_that_it_was_not_compared_with(job):
    store, first = run_here(job, promoted=False)
    run_here(job)
    with pytest.raises(RefusedError, match="not compared with version 2"):
        promote(store, first)
    gate_version(store, first)
    assert promote(store, first)


def test_a_new_run_inherits_minimums_pinned_examples_and_class_order(job, tmp_path):
    pinned = save_rows(tmp_path / "pinned.csv", [row_of("free prize cash claim", "OFFER")])
    run_here(job, minimums={"accuracy": 0.5, "recall:Plans": 0.4}, pinned=pinned)
    pinned.unlink()
    save_rows(job["data"], toy_rows() + [row_of(f"{n} {n} {n}", "a new one") for n in range(30)])
    store, version = run_here(job, minimums={"accuracy": 0, "macro_f1": 0.3})
    assert version.manifest().spec.labels == ["offer", "plans", "thanks", "a new one"]
    assert version.plan().minimums == {"recall:plans": 0.4, "macro_f1": 0.3}
    assert (version.latest_report().fitness.pinned, live(store, "toy").version) == (1, 2)

    plan = prepare(RunConfig(**job, inherit=False))[1].plan()
    assert (plan.minimums, plan.pinned, plan.spec.labels[0]) == ({}, None, "a new one")
    save_rows(job["data"], toy_rows()[60:])
    with pytest.raises(InputError, match=r"pinned example has the label 'offer'.*--no-inherit"):
        prepare(RunConfig(**job))


@pytest.mark.parametrize("inherit", [True, False])
def test_the_live_spelling_of_a_label_wins(job, tmp_path, inherit):
    run_here(job, minimums={"recall:plans": 0.4})
    for split, rows in {"data": toy_rows(), "test": toy_rows(20, seed=9)}.items():
        rows = [row_of(row.text, row.labels[0].title()) for row in rows]
        job[split] = save_rows(tmp_path / f"{split}.csv", rows)
    pinned = save_rows(tmp_path / "pinned.csv", [row_of("free prize cash claim", "Offer")])
    minimums = {"recall:Plans": 0, "recall:Offer": 0.5}
    store, version, _, _ = prepare(
        RunConfig(**job, inherit=inherit, pinned=pinned, minimums=minimums)
    )
    dataset = reread(version)
    assert [labels_in(rows) for rows in dataset.splits.values()] == [
        {"offer", "plans", "thanks"}
    ] * 3
    finetune_version(store, version, dataset)
    report = gate_version(store, version, None, dataset)
    assert (report.passed, report.fitness.pinned) == (True, 1)
    assert version.plan().minimums == {"recall:offer": 0.5}


def test_a_version_prepared_in_another_spelling_is_compared_and_told_to_run_again(job, tmp_path):
    titled = save_rows(tmp_path / "titled.csv", relabelled(toy_rows(), "offer", "Offer"))
    store, early = run_here(job, data=titled, gated=False)
    run_here(job)
    report = gate_version(store, early, None, reread(early))
    (reason,) = report.reasons
    assert "('Offer' for 'offer'): train it again with `gptclf run`" in reason
    comparison = report.fitness.comparison
    assert (report.waivable, comparison.dropped, comparison.added) == (True, [], [])
    assert (comparison.overall.rows, comparison.overall.worse) == (36, False)
    _, again = run_here(job, data=titled)
    assert (live(store, "toy").version, again.plan().spec.labels[0]) == (3, "offer")


def test_a_wrong_pinned_example_refuses_and_is_shown(job, tmp_path):
    pinned = save_rows(tmp_path / "pinned.csv", [row_of("free prize cash claim", "plans")])
    store, version = run_here(job, gated=False, pinned=pinned)
    report = gate_version(store, version)
    assert (report.passed, report.fitness.pinned_wrong[0].text) == (False, "free prize cash claim")


@pytest.mark.parametrize(
    ("minimum", "message"), [("recall:nothing=0.5", "no training row does"), ("0.9", "SCORE=X")]
)
def test_a_minimum_that_cannot_be_measured_is_bad_input(gptclf, job, minimum, message):
    code, _, progress = gptclf("prepare", job["data"], "--minimum", minimum)
    assert (code, message in progress) == (2, True)


@pytest.mark.parametrize("command", ["release", "promote"])
def test_after_a_rollback_runs_wait_for_a_person(job, gptclf, command):
    for _ in range(2):
        store, _ = run_here(job)
    roll_back(store, "toy")
    assert run_here(job)[1].latest_report().passed
    listed = json.loads(gptclf("list", "--store", job["store"], "--json")[1])["versions"]
    assert [v["version"] for v in listed if v["live"] and v["held"]] == [1]
    for _ in range(2):
        assert gptclf(command, "toy", "--store", job["store"])[0] == 0
    run_here(job)
    assert live(store, "toy").version == 4
    assert roll_back(store, "toy").number == {"release": 1, "promote": 3}[command]
    assert history(store, "toy")[3].action == command
