import re
import subprocess
import sys

import pandas as pd
import pytest

import gptclf
from gptclf import job as main_job
from tests.support import ROOT, run_here, toy_rows


def test_an_unknown_or_wrong_setting_is_bad_input(job):
    for wrong, message in ({"epoch": 3}, "epoch: unknown key"), ({"lr": 0}, "greater than 0"):
        with pytest.raises(gptclf.InputError, match=message):
            gptclf.train(**job, **wrong)
    with pytest.raises(gptclf.InputError, match="labels go with a list"):
        gptclf.train(**job, labels=["a"])


def test_rows_in_memory_inherit_their_columns_and_a_given_default_wins(job, monkeypatch):
    rows = [(row.text, row.text[::-1], row.labels[0]) for row in toy_rows()]
    frame = pd.DataFrame(rows, columns=["body", "text", "label"])
    frame.to_csv(job["data"])
    run_here(job, text_column="body", target_precision=0.5, seed=3, rank=4)
    monkeypatch.setattr(main_job, "run", lambda config, _, __, given: (config, given["train"]))
    config, found = gptclf.train(
        frame, name="toy", store=job["store"], target_precision=None, seed=0
    )
    assert found.text_columns == ["body"]
    assert (config.base, config.rank) == (job["base"], 4)
    assert (config.target_precision, config.seed) == (None, 0)


def test_the_documented_session_runs(job, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    tiny = {key: str(job[key]) for key in ("base", "suite")} | {"epochs": 2}
    code = code.replace('name="tickets"', f'name="tickets", **{tiny}')
    code += "print(result.promoted, report.passed, tickets.predict('claim free cash'))"
    (tmp_path / "tickets.csv").write_text("body,team" + job["data"].read_text()[10:])
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["True True offer"], done.stderr
