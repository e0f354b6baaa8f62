import random
from collections import Counter

import pytest

from gptclf.data.dataset import build_dataset
from gptclf.data.reader import Labelled
from gptclf.data.splits import assign_splits
from gptclf.errors import InputError
from gptclf.records.data import Assignments, row_hash
from tests.support import dataset_of, row_of, toy_rows

HELD_OUT = ["validation", "test"]


def some_rows(draw):
    """Texts recur, in other spellings and with other labels."""
    spellings = draw.choices(["row {}", "ROW  {}"], k=draw.randint(30, 150))
    return [row_of(text.format(draw.randint(0, 80)), draw.choice("abc")) for text in spellings]


def split_of(splits):
    return {row_hash(row.text): split for split, rows in splits.items() for row in rows}


@pytest.mark.parametrize("seed", range(10))
def test_every_row_is_kept_and_no_text_straddles(seed):
    rows = some_rows(random.Random(seed))
    splits = assign_splits(rows, HELD_OUT, {}, seed)
    assert Counter(row for part in splits.values() for row in part) == Counter(rows)
    assert sum(len({row_hash(r.text) for r in part}) for part in splits.values()) == len(
        split_of(splits)
    )
    assert split_of(assign_splits(rows[::-1], HELD_OUT, {}, seed)) == split_of(splits)


def test_a_row_keeps_its_side_in_later_runs_even_after_an_absence():
    first_side, earlier = {}, {}
    for seed in range(30):
        splits = assign_splits(some_rows(random.Random(seed)), HELD_OUT, earlier, seed)
        for key, split in split_of(splits).items():
            assert first_side.setdefault(key, split) == split
        earlier = Assignments.of(splits, earlier).splits()


def test_each_class_gives_a_tenth_to_each_held_out_side_as_it_grows():
    rows = toy_rows(100)
    earlier = split_of(assign_splits(rows[::2], HELD_OUT, {}, 0))
    splits = assign_splits(rows, HELD_OUT, earlier, 1)
    for split, count in ("train", 80), ("validation", 10), ("test", 10):
        assert set(Counter(row.labels[0] for row in splits[split]).values()) == {count}


def test_the_seed_decides_the_split():
    assert assign_splits(toy_rows(), HELD_OUT, {}, 0) != assign_splits(toy_rows(), HELD_OUT, {}, 1)


def test_a_rare_class_goes_to_training_and_is_reported():
    rare = [row_of(f"odd {n}", "rare") for n in range(4)] * 3
    dataset = dataset_of(toy_rows() + rare)
    assert [row for row in dataset.splits["train"] if row.labels[0] == "rare"] == rare
    assert any("unevaluated" in note and "'rare'" in note for note in dataset.notes)


def test_a_class_of_two_rows_is_named_even_if_the_test_file_has_it():
    rare = [row_of("one", "rare"), row_of("two", "rare")]
    notes = dataset_of(toy_rows() + rare, test=[row_of("three", "rare")]).notes
    assert any("too few" in note and "'rare'" in note for note in notes)


def test_given_sides_are_used_as_they_are_and_their_overlap_is_counted():
    rows = toy_rows()
    dataset = dataset_of(rows, validation=rows[::30], test=[*rows[:2], row_of("new", "unheard")])
    assert dataset.splits["train"] == rows
    assert "2 test rows also occur in training" in dataset.notes
    assert any("'unheard'" in note for note in dataset.notes)


def test_labels_that_differ_in_case_are_one_class_and_conflicts_are_counted():
    rows = toy_rows()
    dataset = dataset_of([*rows, row_of("more", "OFFER"), row_of(rows[0].text, "plans")])
    assert dataset.labels == ["offer", "plans", "thanks"]
    assert "Read the label 'OFFER' as 'offer'" in dataset.notes
    assert any(note.startswith("1 texts recur with different labels") for note in dataset.notes)


@pytest.mark.parametrize(
    ("rows", "held_out", "message"),
    [
        (toy_rows()[:10], {}, "needs two classes"),
        ([row_of(f"text {n}", str(n)) for n in range(50)], {}, "is --label-column right"),
        (toy_rows(), {"test": [row_of("hi", "0"), row_of("yo", "1")]}, "not those of the training"),
    ],
)
def test_rows_that_cannot_make_a_classifier_are_refused(rows, held_out, message):
    with pytest.raises(InputError, match=message):
        dataset_of(rows, **held_out)


def test_rows_with_several_labels_are_split_by_their_rarest():
    rows = [row_of(f"text {n}", "common", *["rare"] * (n < 10)) for n in range(100)]
    dataset = dataset_of([*rows, row_of("no label applies")])
    assert (dataset.multi_label, dataset.labels) == (True, ["common", "rare"])
    assert [sum("rare" in r.labels for r in part) for part in dataset.splits.values()] == [8, 1, 1]


@pytest.mark.parametrize(("each", "blank", "guessed"), [(8, 30, 30), (8, 3, 0), (60, 30, 0)])
def test_few_shot_learns_from_the_training_rows_that_have_no_label(each, blank, guessed):
    file = Labelled(toy_rows(each), "", "", unlabelled=[f"text {n}" for n in range(blank)])
    assert len(build_dataset({"train": file}, {}, 0, few_shot=None).unlabelled) == guessed
