import pytest

import gptclf
from gptclf.backends import CPU, backend_for
from gptclf.backends.cpu import Int8Linear
from gptclf.errors import InputError
from gptclf.gate.fitness import check_precision
from gptclf.records.training import Prediction
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages.gate import gate_version
from tests.support import run_here, save_rows, toy_rows

needs_int8 = pytest.mark.skipif(not backend_for(CPU).has_int8, reason="this CPU has no VNNI")


def answers(chosen, confidence=0.9):
    return [Prediction("", "validation", ("a",), (label,), confidence) for label in chosen]


@pytest.mark.parametrize(
    ("after", "holds", "approved"),
    [
        (answers("b" + "a" * 189 + "b" * 10), True, True),
        (answers("bb" + "a" * 188 + "b" * 10), True, False),  # a point of accuracy
        (answers("a" * 190 + "c" * 5 + "b" * 5), True, False),  # as right, but with other answers
        (answers("a" * 190 + "b" * 10, 0.88), True, False),
        (answers("a" * 190 + "b" * 10), False, False),
    ],
)
def test_a_precision_must_keep_accuracy_answers_and_confidence(after, holds, approved):
    before = answers("a" * 190 + "b" * 10)
    assert check_precision("int8", before, after, holds).approved == approved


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
    assert "validation answers change" in version.page(1).decode()
    assert "int8" in gate_version(store, version).precisions  # with the rows gone
    with pytest.raises(InputError, match="int8, bf16, fp32"):
        gptclf.load("toy", store=store, precision="int4")


@needs_int8
def test_a_precision_that_harms_or_cannot_be_tried_is_not_served(job, judged, monkeypatch):
    store, version = run_here(job)
    assert (version.report(1).trials[0].loss, served_in(store) != "int8") == (None, True)
    forward = Int8Linear.matmul
    monkeypatch.setattr(Int8Linear, "matmul", lambda self, x: forward(self, x).flip(1))
    store, version = run_here(judged)
    report = version.report(1)
    assert (report.passed, report.trials[0].approved) == (True, False)
    assert "int8" not in (served_in(store), gptclf.load("toy", store=store).precision)


@pytest.mark.skipif(backend_for(CPU).has_bf16, reason="training would use bf16 itself")
def test_a_precision_is_checked_on_validation_rows_if_there_are_enough(job, judged, monkeypatch):
    monkeypatch.setattr("gptclf.stages.gate.native_precisions", lambda *_: ["bf16", "fp32"])
    (few,) = run_here(job)[1].report(1).trials
    assert (few.precision, few.rows, few.approved, few.loss) == ("bf16", 18, False, None)
    store, version = run_here(judged)
    (check,) = version.report(1).trials
    assert check.rows == 116  # the other 4 validation rows also occur in training
    assert (check.approved, check.shift > 0) == (True, True)
    assert gate_version(store, version).trials == [check]  # with the rows gone
