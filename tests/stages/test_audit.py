"""Finding wrong labels, and the way from the audit's sheet to a run."""

import csv
import random
from pathlib import Path

import pytest
import torch

from gptclf.data.reader import labelled_records
from gptclf.records.config import RunConfig
from gptclf.stages.audit import audit_rows
from gptclf.stages.prepare import prepare
from gptclf.training.label_noise import LeaveOneOut
from tests.support import row_of, save_rows, toy_rows

ROWS = toy_rows()
SPAM, DATE = "free prize cash claim", "tomorrow home week tonight"


@pytest.fixture
def audited(tiny_folder):
    def audited(records):
        file = labelled_records(["text", "label"], records)
        return audit_rows(file, RunConfig(base=str(tiny_folder), device="cpu"))

    return audited


def pairs(rows):
    return [(row.text, row.labels[0]) for row in rows]


@pytest.mark.parametrize("most", [12_000, 100])
def test_flipped_labels_come_first_with_the_true_ones(audited, monkeypatch, most):
    monkeypatch.setattr("gptclf.stages.audit.MAX_TEXTS", most)
    found = audited([(SPAM, "thanks"), *pairs(ROWS), (DATE, "offer")])
    assert sorted(one.row for one in found) == list(range(1, 183))
    first = {one.row: one.suggested_label for one in found[:2] if one.doubtful}
    assert first == {1: "offer", 182: "plans"}


def test_right_labels_are_not_doubted(audited):
    assert not any(one.doubtful for one in audited(pairs(ROWS)))


def test_repeats_do_not_vouch_for_each_other(audited):
    found = audited([*pairs(ROWS), (SPAM, "thanks"), *[(SPAM.upper(), "Thanks")] * 2])
    assert [one.row for one in found if one.doubtful] == [181, 182, 183]


def test_a_missing_label_and_an_extra_one_are_found_among_several(audited):
    records = [(row.text, [*row.labels, *["chat"] * ("offer" not in row.labels)]) for row in ROWS]
    records += [(SPAM, ["offer", "plans"]), (DATE, ["plans"])]
    first = {one.row: one.suggested_label for one in audited(records)[:2]}
    assert first == {181: ["offer"], 182: ["chat", "plans"]}


def test_features_that_say_nothing_raise_no_doubt():
    features = torch.randn(300, 20, generator=torch.Generator().manual_seed(0))
    given = torch.eye(3).bool()[random.Random(0).choices(range(3), [8, 3, 1], k=300)]
    probs = LeaveOneOut(features).true_label_probs(given, torch.arange(300), exclusive=True)
    assert probs[given].min() > 0.8


def test_the_sheet_names_rows_and_serves_as_corrections(gptclf, job):
    formula = row_of(f"= {SPAM} {SPAM}", "thanks")
    save_rows(job["data"], [row_of("", "offer"), *ROWS, formula])
    code, output, _ = gptclf("audit", job["data"], "--base", job["base"])
    assert (code, "row 183: = free prize" in output) == (0, True)
    with Path("audit.csv").open(newline="") as file:
        header, first, *others = csv.reader(file)
    assert header == ["row", "text", "current_label", "suggested_label", "chance_wrong", "label"]
    assert (first[:4], len(others)) == (["183", f"'{formula.text}", "thanks", "offer"], 180)
    with Path("audit.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, [*first[:-1], "offer"], *others])
    dataset = prepare(RunConfig(**job, corrections="audit.csv")).dataset
    assert dataset.corrections == [row_of(formula.text, "offer")]
    assert sum(map(len, dataset.splits.values())) == 181


@pytest.mark.parametrize(
    ("rows", "output", "message"),
    [
        (ROWS, "rows.csv", "rows.csv exists"),
        (ROWS, "sheet.doc", "sheet.doc"),
        (ROWS[::10], "audit.csv", "needs 20 distinct texts"),
    ],
)
def test_bad_input_is_refused_before_the_base_is_sought(gptclf, tmp_path, rows, output, message):
    before = save_rows(tmp_path / "rows.csv", rows).read_bytes()
    code, _, said = gptclf("audit", "rows.csv", "--output", output, "--base", "./nowhere")
    assert (code, message in said) == (2, True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
