import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gptclf.classifiers.tasks import task_of
from gptclf.data.dataset import Dataset
from gptclf.gate.fitness import FitnessInputs, LiveVersion, is_it_fit, sign_test
from gptclf.records.classifier import ClassifierSpec, Tokenization
from gptclf.records.training import Prediction
from gptclf.training.metrics import evaluate
from tests.support import row_of

pytestmark = pytest.mark.slow


def judged(truths, answers, labels=None, **more):
    """The inputs of a classifier with these answers. A string is one label, a tuple several."""
    multi_label = isinstance(truths[0], tuple)
    rows, chosen = (
        [row_of(f"text {n}", *(own if multi_label else [own])) for n, own in enumerate(column)]
        for column in (truths, answers)
    )
    labels = labels or sorted({label for row in rows for label in row.labels})
    spec = ClassifierSpec(
        method="linear",
        labels=labels,
        multi_label=multi_label,
        thresholds=[0.5] * len(labels) if multi_label else None,
        encoding=Tokenization(start_token=0, max_tokens=1),
        depth=1,
    )
    dataset = Dataset(labels, multi_label, {"train": [], "validation": [], "test": rows}, [])
    probs = task_of(spec).targets([row.labels for row in chosen]).float()
    return FitnessInputs(spec, *evaluate(task_of(spec), dataset, probs[:0], probs), **more)


def live_version(*arguments):
    inputs = judged(*arguments)
    return LiveVersion(1, inputs.spec, inputs.predictions)


def against(truths, ours, theirs):
    return is_it_fit(judged(truths, ours, live_version=live_version(truths, theirs)))


def noisy(truths, accuracy, seed):
    pick = random.Random(seed)
    return [truth if pick.random() < accuracy else pick.choice(truths) for truth in truths]


@given(st.integers(0, 60), st.integers(0, 60))
def test_the_sign_test_is_the_binomial_tail(lost, won):
    tail = sum(math.comb(lost + won, k) for k in range(won + 1)) / 2 ** (lost + won)
    assert sign_test(lost, won) == pytest.approx(tail)


def test_guessing_is_refused_however_accurate_it_is():
    truths = ["ham"] * 970 + ["spam"] * 30
    majority = is_it_fit(judged(truths, ["ham"] * 1000))
    assert "no better than guessing" in majority.reasons[0]
    drawn = [is_it_fit(judged(truths, noisy(truths, 0, seed))).status for seed in range(40)]
    assert drawn.count("passed") <= 2  # the interval leaves 2.5% on this side


def test_a_useful_classifier_passes_though_less_accurate_than_the_commonest_class():
    truths = ["ham"] * 970 + ["spam"] * 30
    assert is_it_fit(judged(truths, ["ham"] * 930 + ["spam"] * 70)).status == "passed"


def test_choosing_every_one_of_several_labels_is_guessing():
    truths = [("a",), ("a", "b"), ("a",), ("b",)] * 50
    assert is_it_fit(judged(truths, [("a", "b")] * 200)).status == "failed"
    assert is_it_fit(judged(truths, truths)).status == "passed"


@pytest.mark.parametrize(
    ("minimums", "missed"),
    [
        ({"accuracy": 0.9, "recall:a": 1, "precision:b": 1, "recall:b": 0.8}, []),
        ({"accuracy": 0.91}, ["accuracy"]),
        ({"macro_f1": 0.9}, ["macro_f1"]),
        ({"recall": 0.85}, ["recall:b", "recall:untested"]),
        ({"precision:a": 0.85, "f1:a": 0.9}, ["precision:a"]),
    ],
)
def test_each_minimum_is_held_to_the_test_rows(minimums, missed):
    truths, answers = ["a"] * 50 + ["b"] * 50, ["a"] * 60 + ["b"] * 40
    fitness = is_it_fit(judged(truths, answers, ["a", "b", "untested"], minimums=minimums))
    assert [minimum.name for minimum in fitness.minimums if not minimum.met] == missed
    assert (fitness.status == "failed") == bool(missed)


def test_equally_good_versions_are_seldom_refused_and_one_destroyed_class_always_is():
    truths = [f"class {n}" for n in range(77)] * 20
    live = live_version(truths, noisy(truths, 0.9, -1))
    refusals = 0
    for seed in range(2, 22):
        answers = noisy(truths, 0.9, seed)
        refusals += is_it_fit(judged(truths, answers, live_version=live)).status == "failed"
    assert refusals <= 1
    # Better overall, so only the class's own test can see it.
    answers = [answer.replace("class 76", "class 0") for answer in noisy(truths, 0.99, 2)]
    comparison = is_it_fit(judged(truths, answers, live_version=live)).comparison
    assert [found.label for found in comparison.classes if found.worse] == ["class 76"]
    assert (comparison.status, comparison.overall.worse) == ("failed", False)
    assert (comparison.flipped[0].live, comparison.flipped[0].candidate) == (
        ["class 76"],
        ["class 0"],
    )


@pytest.mark.parametrize(
    ("rows", "lost", "worse"),
    [(100, 5, False), (100, 6, True), (2000, 19, False), (2000, 20, True)],
)
def test_a_loss_must_be_both_certain_and_large_enough(rows, lost, worse):
    truths = ["a", "b"] * (rows // 2)
    answers = (["b", "a"] * lost)[:lost] + truths[lost:]
    assert against(truths, answers, truths).comparison.overall.worse == worse


def test_too_few_shared_rows_is_not_compared_and_refuses():
    truths = ["a", "b"] * 50
    fitness = is_it_fit(judged(truths, truths, live_version=live_version(truths[:19], truths[:19])))
    assert (fitness.status, fitness.comparison.status) == ("failed", "not compared")


def test_repeats_of_a_row_count_once():
    inputs = judged(["a", "b"] * 5, ["a", "b"] * 5)
    repeated = inputs.predictions * 9
    twice = FitnessInputs(
        inputs.spec,
        inputs.evaluation,
        repeated,
        live_version=LiveVersion(1, inputs.spec, repeated),
    )
    assert is_it_fit(twice).comparison.status == "not compared"


def test_a_new_class_passes_but_cannot_hide_a_loss_on_the_old_ones():
    truths = ["a", "b"] * 30 + ["new"] * 100
    live = live_version(truths, ["a", "b"] * 80, ["a", "b"])
    grown = is_it_fit(judged(truths, truths, live_version=live))
    assert (grown.status, grown.comparison.added, grown.comparison.overall.rows) == (
        "passed",
        ["new"],
        60,
    )
    assert (
        is_it_fit(judged(truths, ["new"] * 10 + truths[10:], live_version=live)).status == "failed"
    )


def test_a_dropped_class_refuses():
    truths = ["a", "b"] * 30
    fitness = is_it_fit(
        judged(truths, truths, live_version=live_version(truths, truths, ["a", "b", "gone"]))
    )
    assert (fitness.status, fitness.comparison.dropped) == ("failed", ["gone"])


def test_among_several_labels_a_lost_one_refuses_and_a_moved_threshold_does_not():
    truths = [("a",)] * 40 + [("a", "b")] * 40 + [("c",)] * 3000
    eager = [("a", "b")] * 15 + truths[15:]
    wary = truths[:40] + [("a",)] * 15 + truths[55:]
    assert against(truths, wary, eager).status == "passed"
    assert "on 'b'" in against(truths, [("a",)] * 80 + truths[80:], eager).reasons[0]


def test_a_class_too_small_to_judge_is_named():
    truths = ["a", "b"] * 30 + ["rare"] * 3
    assert against(truths, truths, truths).comparison.too_small == ["rare"]


def test_with_no_row_held_out_nothing_passes():
    inputs = judged(["a", "b"], ["a", "b"])
    empty = Dataset(["a", "b"], False, {"train": [], "validation": [], "test": []}, [])
    nothing = evaluate(task_of(inputs.spec), empty, torch.empty(0, 2), torch.empty(0, 2))
    assert "no row is held out" in is_it_fit(FitnessInputs(inputs.spec, *nothing)).reasons[0]


def after_corrections(seed, share, harm):
    """Two runs that err on much the same rows. A share of the live one's mistakes are corrected."""
    pick, inputs = random.Random(seed), judged(*[["a", "b"] * 10] * 2)
    hardness = [pick.betavariate(0.08, 0.92) for _ in range(1000)]

    def answers(harm):
        wrong = [pick.random() < max(chance, harm) for chance in hardness]
        return [
            Prediction(str(n), "test", ("ab"[n % 2],), ("ab"[(n + own) % 2],), 1)
            for n, own in enumerate(wrong)
        ]

    live = LiveVersion(1, inputs.spec, answers(0))
    mistakes = [one for one in live.predictions if not one.right]
    corrected = {one.row: one.labels for one in mistakes if pick.random() < share}
    kept = [one for one in answers(harm) if one.row not in corrected]
    return replace(inputs, predictions=kept, live_version=live, corrected=corrected)


@pytest.mark.parametrize("share", [0.6, 1])
def test_corrected_mistakes_neither_refuse_an_equal_version_nor_excuse_a_worse(share):
    def refused(runs):
        return sum(is_it_fit(inputs).status == "failed" for inputs in runs)

    equal = [after_corrections(seed, share, 0) for seed in range(8)]
    assert refused(equal) == 0
    assert refused(replace(inputs, corrected={}) for inputs in equal) >= 5
    assert refused(after_corrections(seed, share, 0.07) for seed in range(4)) == 4


@pytest.mark.parametrize("new", ["c", "A"])
def test_a_renamed_class_is_compared_and_can_be_worse(new):
    truths, live = [new] * 30 + ["b"] * 30, live_version(*[["a"] * 30 + ["b"] * 30] * 2)
    same = is_it_fit(judged(truths, truths, live_version=live, rename={"a": new}))
    assert (same.reasons, same.comparison.renamed) == ([], {"a": new})
    worse = judged(truths, [new] * 15 + ["b"] * 45, live_version=live, rename={"a": new})
    assert f"on {new!r} (15 lost" in is_it_fit(worse).reasons[-1]
