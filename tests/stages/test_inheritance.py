"""What a run takes over from the live version, as seen from the command line."""

import io
import json
import shutil
import sys

import pytest

from gptclf.gate.suite import stored_suite
from gptclf.records.config import RunConfig
from gptclf.records.version import Pointer
from gptclf.stages.inputs import inherit
from gptclf.stages.prepare import reread
from gptclf.store.store import Store
from tests.data.files import delimited, xlsx
from tests.support import ROOT, as_options, row_of, run_here, save_rows, save_tiny_gpt, toy_rows

ROWS = [(f"{row.text} café", row.labels[0]) for row in toy_rows(10)]


@pytest.fixture
def attempt(gptclf, job):
    """Prepares a version with only the options given, and returns the exit code and progress."""

    def attempt(*options, data=job["data"]):
        code, _, said = gptclf("prepare", data, "--name=toy", "--store", job["store"], *options)
        return code, said

    return attempt


@pytest.fixture
def again(attempt, job):
    """Returns the version that such an attempt prepares, and its progress."""

    def again(*options, **data):
        code, said = attempt(*options, **data)
        assert code == 0, said
        return Store.open(job["store"]).version("toy"), said

    return again


@pytest.fixture
def first(again, job):
    """Makes a version live without training it, as only its plan is inherited from."""

    def first(*options, **data):
        own = as_options({key: job[key] for key in ("data", "base", "suite", "device")})[1:]
        return make_live(again(*own, *options, **data)[0])

    return first


def make_live(version):
    pointer = Pointer(
        created=version.plan().created,
        action="promote",
        version=version.number,
        report=1,
        report_hash="",
    )
    version.folder.append("classifiers/toy/live", pointer.to_bytes())
    return version


def save_cases(path, *ids):
    case = {"max_tokens": 2, "checks": [{"type": "refuses"}]}
    path.write_text("".join(json.dumps(case | {"id": id, "prompt": id}) + "\n" for id in ids))
    return path


def own_cases(version):
    cases = stored_suite(Store(version.folder), version.plan().suite).categories
    return len(cases), [key for key in cases if not key.startswith("case-")]


def edit_plan(version, edit):
    path = version.folder.path(f"{version.key}/plan.json")
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def test_a_bare_run_inherits_through_generations_after_the_files_have_gone(job, again, tmp_path):
    gone = tmp_path / "gone"
    base, suite = (shutil.copytree(job[key], gone / key) for key in ("base", "suite"))
    cases = save_cases(gone / "own.jsonl", "mine")
    given = {"target_precision": 0.5, "early_exit": False, "examples": False, "seed": 3}
    _, live = run_here(job, base=str(base), suite=suite, cases=[cases], gpu_wait=5, **given)
    shutil.rmtree(gone)
    for number in (1, 2):
        version, said = again()
        plan = make_live(version).plan()
        assert (plan.base, plan.suite) == (live.plan().base, live.plan().suite)
        assert plan.config.given().items() >= (given | {"epochs": 2}).items()
        assert (plan.config.device, plan.config.gpu_wait) == ("auto", None)
        assert f"Inherited from toy version {number}" in said
        assert ("target_precision 0.5" in said, "iffers" in said) == (True, False)


def test_a_default_that_is_given_wins_and_one_setting_can_be_dropped(first, again, job, tmp_path):
    first("--seed=3", "--no-early-exit", "--target-precision=0.5", "--max-tokens=9", "--rank=4")
    (tmp_path / "job.yaml").write_text("max_tokens: null")
    options = "--seed=0", "--early-exit", "--reset=target-precision", "--config=job.yaml"
    version, said = again(*options)
    assert (
        "max_tokens not set (was 9); target_precision not set (was 0.5); early_exit on (was" in said
    )
    make_live(version)
    for config in version.plan().config, again()[0].plan().config:
        assert (config.seed, config.early_exit, config.rank) == (0, True, 4)
        assert (config.target_precision, config.max_tokens) == (None, None)
    for how in {"base": "gpt2"}, {"reset": ["base"]}, {"inherit": False}:
        assert inherit(RunConfig(name="toy", store=job["store"], **how)).base == "gpt2"


def test_an_inherited_base_is_the_same_weights(first, again, attempt, job, tmp_path):
    base = save_tiny_gpt(tmp_path / "base")
    live = first("--base", base)
    shutil.rmtree(live.folder.path("bases"))
    assert again()[0].plan().base == live.plan().base  # the store gets a new copy
    save_tiny_gpt(base, seed=1)
    assert again()[0].plan().base == live.plan().base
    shutil.rmtree(live.folder.path("bases"))
    code, said = attempt()
    assert (code, "give --base" in said) == (1, True)


@pytest.mark.parametrize("listed", [True, False], ids=["today", "as in 0.3.0"])
def test_own_cases_are_read_again_or_taken_from_the_store(first, again, job, tmp_path, listed):
    suite = shutil.copytree(job["suite"], tmp_path / "suite")
    cases = save_cases(tmp_path / "own.jsonl", "a")
    live = first("--suite", suite, "--cases", cases)
    if not listed:
        edit_plan(live, lambda plan: plan | {"added_cases": None})
    save_cases(cases, "a", "b")
    version, said = again()
    assert (own_cases(version), "8 cases, differs" in said) == ((8, ["a", "b"]), True)
    cases.unlink()
    assert own_cases(again()[0]) == (7, ["a"])
    shutil.rmtree(suite)
    assert own_cases(again("--cases", save_cases(tmp_path / "new.jsonl", "c"))[0]) == (7, ["c"])
    assert own_cases(again("--reset=cases")[0]) == (6, [])
    assert own_cases(again("--suite", job["suite"])[0]) == (7, ["a"])


def test_settings_that_do_not_fit_a_new_method_are_dropped_aloud(first, again, attempt):
    first("--method=lora", "--lr=0.01", "--rank=4", "--mix=0.1", "--epochs=1")
    for options, expected, dropped in [
        (["--mix=0.2"], ("lora", 0.01, 4, 0.2), None),
        (["--method=lora"], ("lora", 0.01, 4, 0.1), None),
        (["--method=full"], ("full", None, None, 0.1), "full: lr, rank\n"),
        (["--reset=method"], ("readout", None, 4, None), "readout: lr, mix\n"),
    ]:
        version, said = again(*options)
        config = version.plan().config
        assert (config.method, config.lr, config.rank, config.mix) == expected
        assert dropped in said if dropped else "Not inherited" not in said
    make_live(again("--method=full")[0])
    assert "rank and modules are for adapters, and full has none" in attempt("--rank=2")[1]


def test_inherited_mix_data_that_has_gone_is_never_left_out(first, attempt, tmp_path):
    (mix := tmp_path / "mix.csv").write_text("prompt,reply\nHi,Hello\n")
    first("--method=lora", "--mix-data", mix)
    mix.unlink()
    code, said = attempt()
    assert (code, "--reset mix-data" in said, attempt("--reset=mix-data")[0]) == (2, True, 0)


def test_inherited_pinned_rows_and_minimums_can_be_dropped(first, again, tmp_path):
    pinned = save_rows(tmp_path / "pinned.csv", [row_of("free prize", "offer")])
    live = first("--pinned", pinned, "--minimum=accuracy=0.5")

    def as_format_1(plan):  # which named no file for pinned rows that were inherited
        config = plan.pop("settings") | {"pinned": None}
        return plan | {"format": 1, "config": config}

    edit_plan(live, as_format_1)
    plan = again("--reset=minimum", "--minimum=f1=0.1")[0].plan()
    assert (plan.pinned, plan.minimums) == (live.plan().pinned, {"f1": 0.1})
    plan = again("--reset=pinned")[0].plan()
    assert (plan.pinned, plan.minimums) == (None, {"accuracy": 0.5})


DECOY = [("text", "body", "team"), *(("no", *row) for row in ROWS)]
MOVED = [row[::-1] for row in DECOY]
PLAIN = [("text", "label"), *ROWS]


@pytest.mark.parametrize(
    ("options", "earlier", "later", "words"),
    [
        ("--text-column=body --label-column=team", DECOY, MOVED, "column 'body'"),
        ("--text-column=1 --label-column=2", DECOY, MOVED, "column 'body'"),
        ("--text-column=body --label-column=team", DECOY, PLAIN, "column 'team' is not there"),
        ("--no-header --text-column=0 --label-column=1", ROWS, ROWS, "no header"),
        ("--encoding=mac-roman", *[delimited(PLAIN).encode("mac-roman")] * 2, "as mac-roman"),
        ("--encoding=mac-roman", delimited(PLAIN).encode("mac-roman"), PLAIN, "not in the inher"),
        ("--sheet=May", xlsx(May=PLAIN), xlsx(April=PLAIN[:9], May=PLAIN), "sheet 'May'"),
        ("--sheet=May", xlsx(May=PLAIN), xlsx(June=PLAIN), "sheet 'May' is not there"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_new_file_is_read_as_the_last_was_where_that_fits(
    first, again, tmp_path, monkeypatch, options, earlier, later, words
):
    earlier, later = (
        c if isinstance(c, bytes) else delimited(c).encode() for c in (earlier, later)
    )
    (file := tmp_path / "month").write_bytes(earlier)
    first(*options.split(), data=file)
    file.write_bytes(later)
    version, said = again(data=file)
    found = [(text, label) for rows in reread(version).splits.values() for text, (label,) in rows]
    assert (sorted(found), words in said) == (sorted(ROWS), True), said
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(later)))
    assert again(data="-")[0].assignments() == version.assignments()


@pytest.mark.parametrize(
    ("option", "earlier", "later"), [("--no-header", ROWS, PLAIN), ("--header", PLAIN, ROWS)]
)
def test_a_file_that_contradicts_the_inherited_header_is_refused(
    first, attempt, job, option, earlier, later
):
    job["data"].write_text(delimited(earlier))
    first(option)
    job["data"].write_text(delimited(later))
    code, said = attempt()
    assert (code, "Say which with --header" in said) == (2, True)


def test_a_setting_of_a_later_release_does_no_harm(first, again):
    live = first("--rank=4")
    edit_plan(live, lambda plan: plan | {"settings": plan["settings"] | {"colour": "red"}})
    version, said = again()
    assert (live.plan().config.rank, version.plan().config.rank) == (4, 4)
    assert "does not know them: colour" in said


@pytest.mark.parametrize("damage", ["{", "[]", {"lr": -1}, None], ids=str)
def test_a_damaged_live_plan_names_the_way_out(first, attempt, job, damage):
    live = first()
    path = live.folder.path(f"{live.key}/plan.json")
    if isinstance(damage, dict):
        edit_plan(live, lambda plan: plan | {"settings": damage})
    elif damage:
        path.write_text(damage)
    else:
        path.unlink()
    code, said = attempt()
    assert (code, "Give --no-inherit" in said) == (1, True)
    assert attempt("--no-inherit", "--base", job["base"], "--suite", job["suite"])[0] == 0


def test_a_version_that_an_earlier_release_wrote_is_inherited_from(gptclf, tmp_path):
    shutil.copytree(ROOT / "tests/store/released/format-1-0.2.0", tmp_path / "store")
    for plan in tmp_path.rglob("plan.json"):  # whatever this machine has at the paths of that run
        plan.write_text(plan.read_text().replace("/tmp/work", str(tmp_path / "gone")))
    assert gptclf("prepare", "store/rows.csv", "--name=readout", "--store=store")[0] == 0
    new, old = (Store.open("store").version("readout", number).plan() for number in (3, 2))
    assert (new.base, new.suite, new.pinned) == (old.base, old.suite, old.pinned)
    assert (new.spec.rank, new.config.epochs, new.minimums) == (2, 4, {"accuracy": 0.5})
    assert "method" not in new.settings


@pytest.mark.cluster
def test_the_copies_come_from_a_store_on_s3_too(job, first, again, bucket, tmp_path):
    job["store"], base = bucket, save_tiny_gpt(tmp_path / "base")
    live = first("--base", base, "--cases", cases := save_cases(tmp_path / "own.jsonl", "a"))
    shutil.rmtree(base)
    cases.unlink()
    version, _ = again()
    assert (version.plan().base, own_cases(version)) == (live.plan().base, (7, ["a"]))
