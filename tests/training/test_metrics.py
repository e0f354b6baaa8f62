import pytest
import torch

from gptclf.classifiers.tasks import MultiLabel, SingleLabel
from gptclf.training.linear_fits import Examples, calibrate
from gptclf.training.metrics import calibration, calibration_error, score, wilson
from tests.support import row_of


def rows(*labels):
    return [row_of("", *own) for own in labels]


def two(*first):
    return torch.tensor([[p, 1 - p] for p in first])


def test_single_label_scores_match_a_worked_example():
    scores = score(SingleLabel("ab", [0.7, 0.7]), rows(*"aaabc"), two(0.9, 0.9, 0.4, 0.1, 0.8))
    assert scores.accuracy == 0.6
    assert scores.macro_f1 == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)
    assert (scores.classes["b"].precision, scores.classes["b"].recall) == (0.5, 1)
    assert (scores.abstention.coverage, scores.abstention.precision) == (0.8, 0.75)


def test_multi_label_scores_match_a_worked_example():
    probs = torch.tensor([[0.9, 0.3], [0.6, 0.1], [0.1, 0.3], [0.4, 0.1]])
    scores = score(MultiLabel("ab", [0.5, 0.2]), rows("ab", "a", "", "a"), probs)
    assert scores.accuracy == 0.5
    assert scores.macro_f1 == pytest.approx((4 / 5 + 2 / 3) / 2)


@pytest.mark.parametrize(
    ("right", "total", "expected"),
    [(50, 100, (0.4038, 0.5962)), (10, 10, (0.7225, 1)), (0, 0, (0, 1))],
)
def test_wilsons_interval(right, total, expected):
    assert wilson(right, total) == pytest.approx(expected, abs=1e-4)


def test_on_balanced_rows_the_bootstrap_agrees_with_wilson():
    probs = two(*[0.9] * 400, *[0.1] * 100, *[0.1] * 400, *[0.9] * 100)
    scores = score(SingleLabel("ab"), rows(*"a" * 500, *"b" * 500), probs)
    assert scores.macro_f1_interval == pytest.approx(scores.accuracy_interval, abs=0.004)


def test_calibration_error_weighs_each_bins_gap():
    confidence, right = torch.tensor([0.9, 0.9, 0.9, 0.5]), torch.tensor([True, True, False, True])
    assert calibration_error(calibration(confidence, right)) == pytest.approx((0.7 + 0.5) / 4)


def test_the_abstain_threshold_meets_its_precision_on_new_rows():
    torch.manual_seed(0)
    probs = torch.randn(20_000, 3).mul(2).softmax(1)
    targets = torch.eye(3).bool()[torch.multinomial(probs, 1)[:, 0]]
    threshold, *_ = SingleLabel("abc").fit_thresholds(probs[:10_000], targets[:10_000], 0.9)
    confidence, guesses = probs[10_000:].max(1)
    right = targets[10_000:].gather(1, guesses[:, None])[confidence >= threshold]
    assert right.float().mean() == pytest.approx(0.9, abs=0.015)  # three standard errors


def test_a_rare_labels_threshold_is_near_half_its_best_f1():
    """That is the optimum for calibrated probabilities."""
    torch.manual_seed(0)
    probs = (torch.randn(20_000, 1) * 1.5 - 4).sigmoid()
    targets = torch.bernoulli(probs).bool()
    (threshold,) = MultiLabel("a").fit_thresholds(probs, targets, None)
    chosen = probs >= threshold
    f1 = 2 * (chosen & targets).sum() / (chosen.sum() + targets.sum())
    assert threshold == pytest.approx(f1.item() / 2, abs=0.04)


def test_only_a_very_rare_class_is_lifted_and_by_at_most_ten_times():
    targets = torch.eye(4).bool().repeat_interleave(torch.tensor([919, 55, 25, 1]), 0)
    assert SingleLabel("abcd").rare_class_offsets(targets).exp().tolist() == pytest.approx(
        [1, 1, 2, 10]
    )


def test_blending_trusts_the_head_that_is_right():
    torch.manual_seed(0)
    targets = torch.eye(3).bool()[torch.randint(3, [300])]
    heads = torch.stack([torch.randn(300, 3) * 2, targets * 2 + torch.randn(300, 3)], 1)
    weights = calibrate(Examples(heads, targets), SingleLabel("abc"), torch.zeros(3)).weights
    assert weights[1] > 5 * weights[0] > 0
