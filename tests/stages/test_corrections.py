"""Corrections and renamed classes: what is trained on, inherited, stored and compared."""

import pytest

from gptclf import api
from gptclf.cluster.submit import pack
from gptclf.data.dataset import labels_in
from gptclf.data.renaming import one_after_another
from gptclf.errors import InputError
from gptclf.gate.report.words import gate_lines
from gptclf.records.config import RunConfig, load_config
from gptclf.records.data import row_hash
from gptclf.stages.prepare import prepare, reread
from tests.stages.test_inheritance import make_live
from tests.stages.test_succession import relabelled
from tests.support import Listener, row_of, run_here, save_rows, toy_rows

pytestmark = pytest.mark.slow

NEW = row_of("a text that only the corrections have", "plans")


@pytest.fixture
def prepared(job):
    """Prepares a version and makes it live, untrained. Returns it, its rows and what was said."""

    def prepared(**settings):
        listener = Listener()
        _, version, dataset, _ = prepare(RunConfig(**job | settings), listener)
        return make_live(version), dataset, listener.said

    return prepared


@pytest.fixture
def fixes(tmp_path):
    return lambda *rows: save_rows(tmp_path / "fixes.csv", rows)


def rows_of(dataset, text):
    return [
        (split, row.labels)
        for split, rows in dataset.splits.items()
        for row in rows
        if row_hash(row.text) == row_hash(text)
    ]


def test_a_correction_is_trained_on_in_place_of_every_older_row(prepared, fixes):
    _, before, _ = prepared()
    texts = [rows[0].text for rows in before.splits.values()]  # all of the class "offer"
    rows = [row_of(texts[0], "plans"), *(row_of(text.upper(), "Thanks") for text in texts), NEW]
    version, dataset, said = prepared(corrections=fixes(*rows))
    assert [rows_of(dataset, text) for text in texts] == [[("train", ("thanks",))]] * 3
    assert rows_of(dataset, NEW.text) == [("train", ("plans",))]
    assert dataset.splits["test"] == before.splits["test"][1:]
    assert "4 corrections go to training; 3 of them overrule an older label" in said
    assert reread(version).splits == dataset.splits


def test_a_corrected_text_leaves_a_test_file_too(prepared, fixes, tmp_path):
    test = save_rows(tmp_path / "test.csv", [*toy_rows(3, seed=9), row_of(NEW.text, "offer")])
    _, dataset, _ = prepared(test=test, corrections=fixes(NEW))
    assert rows_of(dataset, NEW.text) == [("train", ("plans",))]


def test_an_inherited_file_is_read_again_and_a_new_one_replaces_it(prepared, fixes):
    first = row_of(toy_rows()[0].text, "plans")
    prepared(corrections=fixes(first))
    fixes(first, NEW)
    assert prepared()[1].corrections == [first, NEW]
    _, dataset, said = prepared(corrections=fixes(NEW))
    assert (dataset.corrections, "1 corrections of version 2 no longer" in said) == ([NEW], True)
    assert not prepared(reset=["corrections"])[1].corrections


def test_corrections_outlive_their_file_while_the_data_has_their_texts(prepared, fixes, job):
    first = row_of(toy_rows()[0].text, "plans")
    path = fixes(first, NEW)
    version, _, _ = prepared(corrections=path)
    stored = b"".join(file.read_bytes() for file in version.folder.root.rglob("*.json"))
    assert NEW.text.encode() not in stored
    path.unlink()
    with pytest.raises(InputError, match=r"1 of the 2 are in no other file.*--reset corrections"):
        prepared()
    save_rows(job["data"], [*toy_rows(), row_of(NEW.text, "offer")])
    for _ in range(2):
        version, dataset, _ = prepared(rename={"plans": "dates"})
        assert dataset.corrections == relabelled([first, NEW], "plans", "dates")
        assert reread(version).splits == dataset.splits


def test_a_changed_file_of_corrections_is_noticed_between_stages(prepared, fixes):
    version, _, _ = prepared(corrections=fixes(NEW))
    fixes(row_of(NEW.text, "offer"))
    with pytest.raises(InputError, match="the corrections file has changed"):
        reread(version)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("text,label\nhello there,ofer\n", {}, "the label 'ofer', and no row of DATA does"),
        ("text,label\nhello,offer|plans\n", {"label_separator": "|"}, "has 2 labels"),
    ],
)
def test_a_slip_in_a_correction_changes_no_class(prepared, tmp_path, content, settings, message):
    (path := tmp_path / "fixes.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        prepared(corrections=path, **settings)


def test_an_empty_cell_never_corrects_a_text_to_no_label(prepared, fixes, job):
    rows = [row_of(row.text, *row.labels, "any") for row in toy_rows()]
    save_rows(job["data"], rows)
    _, dataset, said = prepared(corrections=fixes(row_of(rows[0].text), NEW), label_separator="|")
    assert (dataset.corrections, "set aside 1 with no label" in said) == ([NEW], True)


def test_submit_carries_both_settings(job, fixes, tmp_path, monkeypatch):
    (folder := tmp_path / "upload").mkdir()
    path = fixes(NEW)
    pack(RunConfig(**job, corrections=path, rename=["offer=spam"]), folder, Listener())
    path.unlink()
    monkeypatch.chdir(folder)
    dataset = prepare(load_config(folder / "job.yaml", {})).dataset
    assert (dataset.corrections, dataset.labels) == ([NEW], ["plans", "spam", "thanks"])


def test_the_report_names_the_corrections_that_are_still_wrong(job):
    _, first = run_here(job)
    tested = reread(first).splits["test"][0]
    # These differ only where they are cut, so one must be wrong.
    twins = [(f"{'free ' * 20}{label}{' cash' * 20}", label) for label in ("offer", "plans")]
    done = api.train(**job, max_tokens=20, corrections=[(tested.text, "offer"), *twins])
    fitness = done.report.fitness
    assert (done.promoted, fitness.corrections, fitness.comparison.overall.rows) == (True, 3, 35)
    (hopeless,) = fitness.corrections_wrong
    assert hopeless.text in dict(twins)
    assert "2 of 3 corrections learned" in "".join(gate_lines(done.report, ""))
    assert hopeless.text in done.version.page(1).decode()
    assert hopeless.text not in done.version.report(1).model_dump_json()
    with pytest.raises(InputError, match="inherited corrections"):  # and no wait for a pipe
        prepare(RunConfig(**job))


def test_validation_rows_that_were_learned_have_stored_answers_to_compare(job):
    _, version = run_here(job, gated=False)
    manifest = version.manifest()
    assert manifest.training.learned_validation
    stored = {one.row for one in version.predictions(manifest)}
    assert stored >= set(version.assignments().rows["validation"]) != set()


def test_few_shot_is_not_compared_on_new_texts_that_were_corrected(job, fixes):
    del job["epochs"]
    save_rows(job["data"], toy_rows(12))
    run_here(job)
    _, version = run_here(job, corrections=fixes(NEW, toy_rows(12)[0]))
    assert version.plan().spec.method == "few-shot"
    assert version.latest_report().fitness.comparison.overall.rows == 36


def test_a_renamed_class_keeps_its_place_requirements_and_comparison(job, tmp_path, gptclf):
    pinned = save_rows(tmp_path / "pinned.csv", [row_of("free prize cash claim", "offer")])
    store, _ = run_here(job, pinned=pinned, minimums={"recall:offer": 0.5})
    rows = toy_rows()
    save_rows(job["data"], relabelled(rows[:30], "offer", "spam") + rows[30:])
    options = "--name", "toy", "--store", job["store"], "--rename", "Offer=spam"
    code, output, _ = gptclf("run", job["data"], *options)
    assert (code, "renamed classes: 1" in output) == (0, True)
    plan, fitness = store.version("toy").plan(), store.version("toy").latest_report().fitness
    assert (plan.spec.labels, plan.minimums) == (["spam", "plans", "thanks"], {"recall:spam": 0.5})
    assert (fitness.pinned, fitness.comparison.overall.rows) == (1, 36)


def test_renames_are_inherited_and_add_up(prepared):
    prepared(rename={"offer": "spam"})
    assert prepared()[1].labels == ["plans", "spam", "thanks"]
    version, dataset, _ = prepared(rename={"spam": "junk", "thanks": "Plans"})
    assert dataset.labels == ["plans", "junk"] == version.plan().spec.labels
    assert labels_in(reread(version).splits["test"]) == {"plans", "junk"}
    assert prepared(rename={"junk": "Junk"})[1].labels == ["plans", "Junk"]
    assert one_after_another({"a": "b"}, {"b": "a"}) == {"b": "a"}


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"ofer": "spam"}, "'ofer', which is not a class"),
        ({"offer": "plans", "plans": "offer"}, "both an old name and a new one"),
    ],
)
def test_a_mistyped_or_ambiguous_rename_is_refused(prepared, rename, message):
    with pytest.raises(InputError, match=message):
        prepared(rename=rename)
