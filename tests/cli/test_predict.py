import json
import subprocess
import sys

import pytest

from gptclf.errors import UnreachableError
from gptclf.stages import inspection
from tests.support import GPTCLF, row_of, run_here, save_rows, toy_rows

pytestmark = pytest.mark.slow


def test_inspect_shows_columns_balance_lengths_and_repeats(gptclf, job, monkeypatch):
    extra = [("home " * 50, "Plans"), ("home", "plans"), ("HOME", "offer"), ("no label", "")]
    save_rows(job["data"], toy_rows(12) + [row_of(*row) for row in extra])
    options = job["data"], "--base", job["base"], "--max-tokens", 40, "--json"
    code, output, shown = gptclf("inspect", *options)
    found = json.loads(output)
    assert (code, found["rows"], found["usable_rows"]) == (0, 40, 39)
    assert (found["text_column"], found["label_column"]) == ("text", "label")
    assert found["labels"] == {"plans": 14, "offer": 13, "thanks": 12}
    assert (found["repeats"], found["conflicts"], found["cut_share"]) == (1, 1, 1 / 39)
    assert found["longest_tokens"] >= 50 > found["median_tokens"]
    for words in ("35.9%  plans", "'Plans' is read as 'plans'", "2.6% would be cut"):
        assert words in shown

    def offline(*_, **__):
        raise UnreachableError("no network")

    monkeypatch.setattr(inspection, "locate_base", offline)
    code, output, shown = gptclf("inspect", *options)
    assert (code, json.loads(output)["rows"], "unknown: no network" in shown) == (0, 40, True)


def test_predict_and_evaluate_take_a_text_or_a_file(gptclf, job, monkeypatch, tmp_path):
    run_here(job)
    monkeypatch.setenv("GPTCLF_STORE", job["store"])
    assert gptclf("predict", "toy", "Claim free cash.")[1].startswith("offer (")
    answers = json.loads(gptclf("predict", "toy", "--text=home", "--text=", "--json")[1])["answers"]
    assert [answer["label"] for answer in answers] == ["plans", None]
    assert json.loads(gptclf("predict", "toy", job["data"], "--output=o.xlsx", "--json")[1]) == {
        "name": "toy",
        "version": 1,
        "rows": 180,
        "output": "o.xlsx",
    }
    scores = json.loads(gptclf("evaluate", "toy", "o.xlsx", "--json")[1])
    assert (scores["rows"], min(scores["accuracy"], scores["macro_f1"]) > 0.9) == (180, True)
    for arguments, words in [
        (["new tickets.csv"], "cannot read"),
        (["hello"], "give --text"),
        ([job["data"], "--json"], "give --output"),
        ([job["data"], "--text=home"], "takes no FILE"),
        ([job["data"], "--output=o.pdf"], "must name a format"),
    ]:
        code, _, shown = gptclf("predict", "toy", *arguments)
        assert (code, words in shown) == (2, True), shown
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert "give a FILE" in gptclf("predict", "toy")[2]


def imports_of(*arguments, **options):
    command = [GPTCLF[0], "-X", "importtime", *GPTCLF[1:], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    timed = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    said = done.stderr.splitlines()[len(timed) :]
    return done, {line.split("|")[-1].strip() for line in timed}, said


def test_a_run_that_inherits_refuses_a_bad_file_before_torch_is_imported(job):
    run_here(job, method="linear")
    job["data"].write_bytes(bytes(range(256)))
    done, imported, said = imports_of("run", job["data"], "--name=toy", "--store", job["store"])
    assert (done.returncode, imported & {"torch", "ray"}) == (2, set())
    assert ("method linear" in said[0], "binary" in said[1]) == (True, True)


def test_a_pipe_is_scored_without_ray(job):
    run_here(job)
    lines = "free cash, claim\nhome tonight\n"
    done, imported, _ = imports_of("predict", "toy", "--store", job["store"], input=lines)
    rows = [line.rsplit(",", 2)[0] for line in done.stdout.splitlines()]
    assert rows == ["text,label", '"free cash, claim",offer', "home tonight,plans"]
    assert "ray" not in imported


@pytest.mark.parametrize("command", [["run"], ["inspect"], ["predict", "toy"], ["evaluate", "toy"]])
def test_a_bad_file_is_refused_in_one_line_before_torch_or_ray_is_imported(
    job, command, monkeypatch
):
    if command[1:]:
        run_here(job, method="linear")
    monkeypatch.setenv("GPTCLF_STORE", job["store"])
    job["data"].write_bytes(bytes(range(256)))
    done, imported, said = imports_of(*command, job["data"])
    assert (done.returncode, len(said), imported & {"torch", "ray"}) == (2, 1, set())


def test_a_repeated_option_is_never_dropped(gptclf, job, tmp_path):
    (path := tmp_path / "flags.csv").write_text("text,a,b\nhi,1,0\nyo,1,1\n")
    command = "inspect", path, "--base", job["base"], "--json"
    found = json.loads(gptclf(*command, "--label-column", "a", "--label-column", "b")[1])
    assert (found["label_column"], found["labels"]) == (["a", "b"], {"a": 2, "b": 1})
    for given in (*command, "--sheet=a", "--sheet=b"), ("run", path, "--test=a", "--test=b"):
        code, _, said = gptclf(*given)
        assert (code, "takes one value" in said) == (2, True)
