import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptclf.errors import InputError
from gptclf.gate.suite import Case, scaffold
from tests.support import row_of, run_here, toy_rows


@given(st.text(min_size=1).filter(str.strip))
def test_any_text_makes_cases_that_its_own_hints_show_how_to_pass(text):
    cases = [Case(**case) for case in scaffold([row_of(text, "odd"), *toy_rows(2)], 20)]
    assert len({case.id for case in cases}) == len(cases) == 7
    assert all(case.faults("spam") and case.prompt != case.hints[0].prompt for case in cases)


def test_scaffolded_cases_join_the_suite(gptclf, job, tmp_path):
    assert gptclf("scaffold", job["data"], "--count", 5)[0] == 0
    written = (tmp_path / "own-task.jsonl").read_text()
    assert {json.loads(line)["prompt"] for line in written.splitlines()} <= {
        r.text for r in toy_rows()
    }
    assert gptclf("scaffold", job["data"])[0] == 2
    assert (tmp_path / "own-task.jsonl").read_text() == written
    report = run_here(job, cases=[tmp_path / "own-task.jsonl"])[1].latest_report()
    assert report.serving.verdicts["own-task"]["unchanged"] == 5


def test_too_few_texts_are_refused():
    with pytest.raises(InputError, match="3 different texts"):
        list(scaffold([row_of("same", "a")] * 5, 5))
