"""Runs that start with no labelled row, or with few."""

import csv
import json
from pathlib import Path

import pytest

import gptclf as library
from gptclf.data.dataset import build_dataset
from gptclf.data.reader import Labelled
from gptclf.data.unlabelled import MAX_TEXTS, as_unlabelled
from gptclf.errors import InputError
from gptclf.records.config import RunConfig
from gptclf.store.live import live
from gptclf.store.store import Store
from tests.support import WORDS, as_options, row_of, save_rows, toy_rows

CLASSES = ",".join(WORDS)
ROWS = toy_rows(each=40)
TRUTH = {row.text: row.labels[0] for row in ROWS}
DESCRIBED = [x for k, words in WORDS.items() for x in ("--description", f"{k}={' '.join(words)}")]


@pytest.fixture
def options(job, tmp_path):
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TRUTH)])
    save_rows(tmp_path / "test.csv", toy_rows(each=20, seed=1))
    del job["epochs"]
    return as_options(job)[1:]


def test_a_classifier_from_names_is_gated_and_then_improved_by_its_own_sheet(gptclf, options, job):
    unlabelled = ["--unlabelled", "texts.csv", "--test", "test.csv", "--json", *options]
    code, output, _ = gptclf(
        "run", "--labels", CLASSES, *DESCRIBED, "--to-label", "sheet.csv", *unlabelled
    )
    first = json.loads(output)
    assert (code, first["promoted"], first["test"]["accuracy"] > 0.8) == (0, True, True)
    assert first["test_unseen"]["rows"] == 60  # no test text was given a guessed label
    with Path("sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        sheet = list(csv.DictReader(file))
    assert [row["text"] for row in sheet] == first["to_label"]
    assert {(list(TRUTH)[int(row["id"])] == row["text"], row["label"]) for row in sheet} == {
        (True, "")
    }
    stored = b"".join(x.read_bytes() for x in Path(job["store"]).rglob("*.json"))
    assert not any(text.encode() in stored for text in first["to_label"] if len(text) > 20)

    # A person labels some of the sheet, and leaves the rest blank.
    done = [row_of(row["text"], TRUTH[row["text"]]) for row in sheet[:9]]
    save_rows(Path("done.csv"), done + [row_of(row["text"]) for row in sheet[9:]])
    code, output, said = gptclf("run", "done.csv", "--labels", CLASSES, *unlabelled)
    second = json.loads(output)
    assert (code, second["promoted"], "descriptions " in said) == (0, True, True)
    assert {row.text for row in done}.isdisjoint(second["to_label"])

    # A later run with labelled rows alone has no use for the inherited descriptions.
    assert gptclf("prepare", save_rows(Path("all.csv"), ROWS), *options)[0] == 0


def test_with_nothing_to_score_it_on_it_is_promoted_only_if_accepted(gptclf, options, job):
    unlabelled = ["--labels", CLASSES, "--unlabelled", "texts.csv", *options]
    assert gptclf("prepare", *unlabelled)[0] == 0
    store = ["--store", job["store"]]
    code, output, _ = gptclf("finetune", "toy", *store)
    assert (code, "its confidence is not calibrated" in output) == (0, True)
    code, output, _ = gptclf("gate", "toy", *store)
    assert (code, "no row is held out" in output, "--test FILE" in output) == (3, True, True)
    assert ("Not scored" in output, "Train for longer" in output) == (True, False)
    assert gptclf("promote", "toy", "--accept", "day one", *store)[0] == 0
    assert live(Store.of(job["store"]), "toy").version == 1

    assert gptclf("prepare", *unlabelled)[0] == 0
    with Path("texts.csv").open("a") as file:
        file.write("999,one more text\n")
    code, _, said = gptclf("finetune", "toy", *store)
    assert (code, "the unlabelled file has changed" in said) == (2, True)


def test_python_takes_names_and_texts_in_memory(job):
    del job["data"], job["epochs"]
    done = library.train(labels=list(WORDS), unlabelled=[*TRUTH, None, " "], **job, progress=False)
    assert (done.promoted, done.manifest.spec.labels) == (False, sorted(WORDS))
    assert len(set(done.to_label) & set(TRUTH)) == 30
    pairs = list(TRUTH.items())[:4]  # all of one class, so the others come from the names
    done = library.train(pairs, labels=list(WORDS), unlabelled=TRUTH.keys(), **job, progress=False)
    assert done.manifest.spec.labels == sorted(WORDS)
    with pytest.raises(InputError, match="one column"):
        library.train(labels=list(WORDS), unlabelled={"text": list(TRUTH)}, **job)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--labels a,b", "give --unlabelled FILE"),
        ("--unlabelled texts.csv", "give --labels A,B,C"),
        ("--unlabelled texts.csv --labels a", "at least 2"),
        ("--unlabelled texts.csv --labels a,A", "needs two classes"),
        ("--unlabelled texts.csv --labels a,,b", "at least 1 character"),
        ("--unlabelled texts.csv --labels 0,1", "give --description LABEL=WORDS"),
        ("--unlabelled texts.csv --labels a,b --description c=see", "'c', which is not a class"),
        ("--unlabelled texts.csv --labels a,b --description see", "give LABEL=WORDS"),
        ("test.csv --description offer=prize --epochs 2", "has a use for --description"),
        ("test.csv --method few-shot --epochs 2", "no use for lr, epochs"),
        ("test.csv --unlabelled texts.csv --method lora", "give --method few-shot"),
        ("test.csv --unlabelled test.csv", "at least 20 distinct texts"),
        ("test.csv --to-label sheet.csv", "give --unlabelled FILE"),
        ("--unlabelled texts.csv --labels a,b --to-label texts.csv", "may hold labels"),
        ("--unlabelled texts.csv --labels a,b --to-label sheet.doc", "sheet.doc"),
    ],
)
def test_bad_input_is_refused_before_any_version_is_made(gptclf, options, job, words, cause):
    before = Path("texts.csv").read_bytes()
    code, _, said = gptclf("run", *words.split(), *options)
    assert (code, cause in said) == (2, True), said
    assert (Path("texts.csv").read_bytes(), list(Path().glob("sheet*"))) == (before, [])
    assert not list(Path(job["store"]).glob("classifiers/*/versions/*"))


def test_the_unlabelled_file_needs_as_many_text_columns_as_the_labelled(job):
    rows = [{"subject": row.text, "body": row.text, "label": row.labels[0]} for row in ROWS]
    with pytest.raises(InputError, match="2 text columns, and the unlabelled have 1"):
        library.train(
            **job | {"data": rows}, unlabelled=TRUTH.keys(), text_column=list(rows[0])[:2]
        )


def dataset_with(rows, texts, named=(), blank=()):
    files = {
        "train": Labelled(rows, "", "", unlabelled=list(blank)),
        "unlabelled": as_unlabelled(texts, "", ["text"]),
    }
    return build_dataset(files, {}, 0, named=named, few_shot=None)


def test_the_texts_to_guess_are_distinct_new_bounded_and_in_no_order_of_the_files():
    few, texts = ROWS[::20], [f"text {n}" for n in range(30)]
    repeats = [few[0].text.upper(), "text 3"]
    found = dataset_with(few, texts + repeats, ["Offer", "new"], blank=["left blank"])
    assert sorted(found.unlabelled) == sorted([*texts, "left blank"])
    assert {"Offer", "new"} < set(found.labels)
    assert "offer" not in found.labels
    many = [f"text {n}" for n in range(MAX_TEXTS + 50)]
    forwards, backwards = (dataset_with(few, own).unlabelled for own in (many, many[::-1]))
    assert (len(forwards), forwards) == (MAX_TEXTS, backwards)


def test_few_rows_are_all_learned_from_and_gated_by_cross_validation(gptclf, options, job):
    def run(each, *more):
        save_rows(Path("few.csv"), [row for at, row in enumerate(ROWS) if at % 40 < each])
        code, output, _ = gptclf("run", "few.csv", "--json", *options, *more)
        found = json.loads(output)
        comparison = found["gate"]["fitness"]["comparison"]
        compared = comparison and comparison["overall"]["rows"]
        return code, found["training"]["rows"], found["cross_validated"], compared

    store = Store.of(job["store"], create=True)
    assert run(8, "--minimum", "accuracy=0.6") == (0, 24, "test", None)
    assert "By cross-validation" in Path(store.version("toy", 1).latest_page()).read_text()
    assert run(12, "--test", "test.csv")[:3] == (0, 36, "validation")
    assert run(32) == (0, 96, "test", 96)
    assert (
        gptclf("predict", "toy", "--text", "free cash", "--store", job["store"])[1][:5] == "offer"
    )
    assert gptclf("gate", "toy", "--store", job["store"])[0] == 0
    # With more rows it is `readout`, whose held-out rows may be any of the old ones.
    assert run(40, "--no-promote")[1:] == (96, None, 24)
    methods = [store.version("toy", number).plan().spec.method for number in (3, 4)]
    assert methods == ["few-shot", "readout"]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, None),
        ({"method": "readout"}, False),
        ({"epochs": 3}, False),
        ({"method": "few-shot"}, True),
    ],
)
def test_a_setting_of_another_method_keeps_that_method(settings, wanted):
    assert RunConfig(**settings).wants_few_shot is wanted


@pytest.mark.parametrize(
    ("classes", "each", "few_shot"), [(2, 32, True), (2, 33, False), (80, 8, True), (80, 9, False)]
)
def test_the_default_goes_by_the_rows_in_a_class_and_in_all(classes, each, few_shot):
    rows = [row_of(f"text {n}", f"class {n % classes}") for n in range(classes * each)]
    dataset = build_dataset({"train": Labelled(rows, "", "")}, {}, 0, few_shot=None)
    assert dataset.few_shot is few_shot


def test_few_shot_refuses_what_it_cannot_learn():
    def build(rows, few_shot):
        return build_dataset({"train": Labelled(rows, "", "")}, {}, 0, few_shot=few_shot)

    several = [*ROWS[::5], row_of("both", "offer", "plans")]
    assert not build(several, None).few_shot
    assert not build(ROWS[::20], None).cross_validated  # six rows could all be right by chance
    with pytest.raises(InputError, match="one label for each text"):
        build(several, True)
    with pytest.raises(InputError, match="up to 2,500 labelled rows"):
        build(ROWS * 21, True)


def test_guessing_is_only_for_few_rows_with_one_label_each():
    texts, many = [f"text {n}" for n in range(30)], toy_rows(each=80)
    found = dataset_with(many, texts)
    assert (found.unlabelled, any("are not used" in note for note in found.notes)) == ([], True)
    with pytest.raises(InputError, match="needs some of its own"):
        dataset_with(many, texts, named=["offer", "new"])
    with pytest.raises(InputError, match="one label for each text"):
        dataset_with([*ROWS[::20], row_of("both", "a", "b")], texts)
