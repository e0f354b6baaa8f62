from dataclasses import replace

import pytest
import torch

import gptclf
from gptclf.backends import CPU, backend_for
from gptclf.backends.cpu import Int8Linear
from gptclf.classifiers.tasks import MultiLabel, SingleLabel
from gptclf.errors import InputError
from gptclf.gate.precisions import check_precision, trial_texts
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages.gate import gate_version
from tests.support import dataset_of, row_of, run_here, save_rows, toy_rows

needs_int8 = pytest.mark.skipif(not backend_for(CPU).has_int8, reason="this is no x86 CPU")


def answers(*groups):
    """Each group is a number of texts, and the probability that they give the first class."""
    return torch.tensor([[chance, 1 - chance] for count, chance in groups for _ in range(count)])


@pytest.mark.parametrize("task", [SingleLabel("ab"), MultiLabel("ab", [0.5, 0.5])])
@pytest.mark.parametrize(
    ("after", "holds", "approved"),
    [
        (answers((165, 0.9), (4, 0.51), (1, 0.49)), True, True),  # one near-tie tips over
        (answers((164, 0.9), (1, 0.4), (5, 0.51)), True, False),  # one clear answer is lost
        (answers((165, 0.9), (5, 0.49)), True, False),  # as right, but with other answers
        (answers((165, 0.88), (5, 0.51)), True, False),
        (answers((165, 0.9), (5, 0.51)), False, False),
    ],
)
def test_a_precision_must_keep_accuracy_answers_and_confidence(task, after, holds, approved):
    before = answers((165, 0.9), (5, 0.51))
    assert check_precision("int8", task, before, after, holds).approved == approved


@pytest.mark.parametrize(("letters", "count"), [(1, 1000), (295, 200), (5000, 100)])
def test_a_trial_takes_unlearned_texts_first_and_is_bounded(letters, count):
    rows = [row_of(f"{number:05}" + "x" * letters, "ab"[number % 2]) for number in range(1200)]
    dataset = dataset_of(rows[60:], validation=rows[40:60], test=rows[:20])
    dataset = replace(dataset, unlabelled=[row.text for row in rows[20:40]])
    texts = trial_texts(dataset)
    assert (len(texts), sorted(texts[:40])) == (count, [row.text for row in rows[:40]])


@pytest.fixture
def judged(job, tmp_path):
    return job | {"validation": save_rows(tmp_path / "v.csv", toy_rows(40, seed=9)), "epochs": 4}


def served_in(store, *lowest):
    return Catalog(store, find_default_base(store, None), CPU, *lowest).classifiers["toy"].precision


@needs_int8
def test_an_approved_precision_is_used_unless_it_is_lower_than_asked(judged):
    store, version = run_here(judged)
    assert (served_in(store), served_in(store, "fp32")) == ("int8", "fp32")
    toy = gptclf.load("toy", store=store)
    assert (toy.precision, toy.predict("claim free cash")) == ("int8", "offer")
    assert gptclf.load("toy", store=store, precision="bf16").precision != "int8"
    assert "answers change" in version.page(1).decode()
    assert "int8" in gate_version(store, version).precisions  # with the rows gone
    with pytest.raises(InputError, match="int8, bf16, fp32"):
        gptclf.load("toy", store=store, precision="int4")


@needs_int8
def test_a_precision_that_harms_is_not_served(judged, monkeypatch):
    forward = Int8Linear.matmul
    monkeypatch.setattr(Int8Linear, "matmul", lambda self, x: forward(self, x).flip(1))
    store, version = run_here(judged)
    report = version.report(1)
    assert (report.passed, report.trials[0].approved) == (True, False)
    assert "int8" not in (served_in(store), gptclf.load("toy", store=store).precision)


@pytest.mark.skipif(backend_for(CPU).has_bf16, reason="training would use bf16 itself")
def test_a_precision_is_checked_on_all_kinds_of_text_if_there_are_enough(job, monkeypatch):
    monkeypatch.setattr("gptclf.stages.gate.native_precisions", lambda *_: ["bf16", "fp32"])
    with monkeypatch.context() as patch:
        patch.setattr("gptclf.stages.gate.MIN_TEXTS", 500)
        (few,) = run_here(job)[1].report(1).trials
    assert (few.precision, few.approved, few.loss) == ("bf16", False, None)
    store, version = run_here(job)
    (check,) = version.report(1).trials
    assert check.rows == few.rows > 150  # of which 18 are validation rows
    assert (check.approved, check.shift > 0) == (True, True)
    assert gate_version(store, version).trials == [check]  # with the rows gone
