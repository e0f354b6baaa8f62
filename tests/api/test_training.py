import re
import subprocess
import sys

from gptclf.api.training import Settings
from gptclf.config import RunConfig
from tests.support import ROOT


def test_the_typed_settings_are_those_of_a_job_file():
    assert {*Settings.__annotations__, "data", "validation", "test"} == {*RunConfig.model_fields}


def test_the_documented_session_runs_and_starts_ray_twice(job, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    tiny = {key: str(job[key]) for key in ("base", "suite")} | {"epochs": 2}
    code = code.replace('name="tickets"', f'name="tickets", **{tiny}')
    code += "print(result.promoted, report.passed, tickets.predict('claim free cash'))"
    (tmp_path / "tickets.csv").write_text("body,team" + job["data"].read_text()[10:])
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["True True offer"], done.stderr
