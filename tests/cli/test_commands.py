import json
import socket
import subprocess
import sys

import pytest

from gptclf import __version__
from gptclf import job as main_job
from gptclf.errors import InputError
from gptclf.progress import printable
from gptclf.records.config import load_config
from tests.support import as_options, run_here, save_tiny_gpt


@pytest.mark.parametrize(
    ("arguments", "shown", "slow"),
    [
        (["--help"], ["rollback", "Prepare, fine-tune", "Examples:"], {"gptclf.records.config"}),
        (["--version"], [f"gptclf {__version__}\n"], {"gptclf.records.config"}),
        (["run", "--help"], ["--method", "--early-exit / --no-early-exit", "Example:"], set()),
    ],
)
def test_help_imports_nothing_slow(arguments, shown, slow):
    command = [sys.executable, "-X", "importtime", "-m", "gptclf", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert [words for words in shown if words not in done.stdout] == []
    assert imported.isdisjoint({"torch", "ray", "rich", *slow})


def test_options_are_parsed_as_their_settings_and_only_given_ones_count(gptclf, monkeypatch):
    def stop(config, _):
        raise InputError(json.dumps(config.given()))

    monkeypatch.setattr(main_job, "run_prepare", stop)
    options = "--modules qkv,mlp_in --minimum recall:a=b=0.5 --minimum f1=0.1 --text-column 1"
    options += " --text-column b --no-header --examples --seed 0 --lr 1e-3 --reset max-tokens,mix"
    assert json.loads(gptclf("prepare", *options.split())[2].removeprefix("gptclf: ")) == {
        "modules": ["qkv", "mlp_in"],
        "minimums": {"recall:a=b": 0.5, "f1": 0.1},
        "text_column": ["1", "b"],
        "header": False,
        "examples": True,
        "seed": 0,
        "lr": 0.001,
        "reset": ["max_tokens", "mix"],
    }


def test_the_core_imports_without_ray():
    modules = "training.finetune", "gate.questions", "inference.scheduler", "store.live"
    code = f"import sys; sys.modules['ray'] = None; import gptclf.{', gptclf.'.join(modules)}"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_options_override_the_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text("name: a\nlr: 5e-5\ntext_column: 1\npromote: false\n")
    config = load_config(tmp_path / "job.yaml", {"name": "b", "lr": None})
    assert (config.name, config.lr, config.text_column, config.promote) == ("b", 5e-5, ["1"], False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch: 3", "epoch: unknown key"),
        ("lr: -1", "lr: Input should be greater than 0"),
        ("lr: .nan", "lr: Input should be a finite"),
        ("name: ../up", "cannot name a classifier"),
        ("encoding: klingon", "not a text encoding"),
        ("test: held-out.csv", "needs a training file"),
        ("data: nothing.csv", "cannot read"),
        ("- a list", "must hold keys and values"),
        ("name: [", "cannot read"),
        ("{method: full, rank: 4}", "are for adapters"),
        ("modules: q_proj", "'qkv', 'attn_out'"),
        ("mix: 0.1", "readout cannot forget"),
        ("minimums: {acuracy: 0.9}", "use accuracy"),
        ("minimums: {accuracy: 90}", "less than or equal to 1"),
        ("reset: device", "'device' is not one of"),
        ("cases: nothing.jsonl", "holds no cases"),
        ("pinned: nothing.csv", "cannot read"),
    ],
)
def test_bad_settings_exit_with_2_and_one_line(gptclf, tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    code, output, progress = gptclf("run", "--config", "job.yaml", "--json")
    assert (code, progress.count("\n")) == (2, 1)
    assert message in progress
    assert message in json.loads(output)["error"]
    assert not (tmp_path / "gptclf-store").exists()


def test_promote_list_and_rollback_use_the_store_in_the_environment(gptclf, job, monkeypatch):
    run_here(job)
    run_here(job, promoted=False)
    run_here(job, method="last-block", lr=0.05)
    monkeypatch.setenv("GPTCLF_STORE", job["store"])
    assert gptclf("promote", "toy")[0] == 3
    assert gptclf("promote", "toy", 2)[0] == 0
    listed = json.loads(gptclf("list", "--json")[1])["versions"]
    assert [(v["state"], v["live"]) for v in listed] == [
        ("refused", False),
        ("passed", True),
        ("passed", False),
    ]
    assert gptclf("rollback", "toy")[:2] == (0, "toy version 1 is live.\n")
    assert gptclf("finetune", "toy")[0] == 2


def test_a_stale_baseline_refuses_until_it_is_recorded_anew(gptclf, job, tmp_path):
    job["base"] = save_tiny_gpt(tmp_path / "base")
    assert gptclf("prepare", *as_options(job))[0] == 0
    save_tiny_gpt(tmp_path / "base", seed=1)
    assert gptclf("run", *as_options(job))[0] == 3
    same = [f"--{key}={job[key]}" for key in ("base", "suite", "store")]
    assert gptclf("baseline", *same)[0] == 0
    assert gptclf("prepare", *as_options(job))[0] == 0


def test_a_port_in_use_is_reported_before_ray_starts(gptclf, job):
    run_here(job)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, progress = gptclf(
            "serve", "--port", taken.getsockname()[1], "--store", job["store"]
        )
    assert (code, "already in use" in progress, "Ray" in progress) == (2, True, False)


def test_control_codes_in_a_label_stay_text():
    assert printable("é\x1b[2J\r") == "é\\x1b[2J\\r"
