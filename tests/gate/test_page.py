"""The page, in a real browser."""

import json
import os
import shutil

import pytest
from junitparser import JUnitXml
from playwright.sync_api import sync_playwright

from gptclf.gate.report import as_junit
from gptclf.gate.report.page import as_page
from tests.support import row_of, run_here, save_rows, toy_rows

pytestmark = pytest.mark.slow

MARKUP = '"><img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7 }}'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def refused(job, tmp_path):
    """A version that forgot and is worse than the live one, with markup in all that users write."""

    def marked(rows):
        return [row_of(f"{r.text} {MARKUP}", r.labels[0] + MARKUP) for r in rows]

    case = {"id": "a", "system": MARKUP, "prompt": MARKUP + "\x07", "max_tokens": 4}
    (tmp_path / "<b>.jsonl").write_text(json.dumps(case | {"checks": [{"type": "refuses"}]}))
    job |= {"cases": [tmp_path / "<b>.jsonl"], "max_tokens": 6}
    job["test"] = save_rows(tmp_path / "test.csv", marked(toy_rows(30, seed=9)))
    save_rows(job["data"], marked(toy_rows()))
    run_here(job)
    save_rows(job["data"], marked(toy_rows()[:121]))
    return run_here(job, method="last-block", lr=0.05)[1]


def test_the_page_explains_a_refusal_and_keeps_text_as_text(browser, refused):
    page, fetched = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"file://{refused.latest_page()}")
    assert (page.title(), len(fetched)) == ("Refused: toy version 2", 1)
    assert page.locator("script, img").count() == 0
    assert page.locator("h2").all_inner_texts()[:3] == [
        "Regressions",
        "Requirements",
        "Against version 1, which was live",
    ]
    broken = refused.latest_report().forgetting.broken[0]
    left, right = page.locator("#regressions tr").nth(1).locator(".reply").all()
    assert left.text_content() == broken.baseline.strip()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert page.locator("#checkpoints svg").count() == 2
    assert page.locator(".matrix td").count() == 9
    assert page.get_by_role("img", name="Calibration").is_visible()
    for section in ("fitness", "scores"):
        assert MARKUP in page.locator(f"#{section} .text").first.inner_text()
    page.get_by_text("other replies differ").click()
    assert MARKUP in page.locator("#coverage details").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_models_reply_stays_text_in_the_page_and_in_junit(browser, refused):
    report = refused.latest_report()
    first = report.forgetting.differences[0]
    report.forgetting.differences[0] = first.model_copy(update={"candidate": MARKUP + "\x1b]]>"})
    page = browser.new_page()
    page.set_content(as_page(report))
    assert page.locator("#regressions .bad .reply").first.inner_text().startswith(MARKUP)
    cases = [case for suite in JUnitXml.fromstring(as_junit(report)) for case in suite]
    failures = {case.name: case.result[0].text for case in cases if case.is_failure}
    assert failures[first.id].endswith(MARKUP + "\\x1b]]>")
    assert "question 3" in failures


def test_an_untouched_body_is_never_shown_as_passing_cases(browser, job):
    page = browser.new_page()
    page.goto(f"file://{run_here(job)[1].latest_page()}")
    assert page.locator("h1").inner_text() == "Passed: toy version 1"
    assert "Weights untouched" in page.locator(".card").first.inner_text()
    assert "passed" not in page.locator("#coverage").inner_text()
    assert page.locator("h2").first.inner_text() == "On the test rows"


def test_junit_has_no_failure_when_forgetting_is_routed(job):
    report = run_here(job, method="last-block", lr=0.01, on_forgetting="route")[1].latest_report()
    junit = JUnitXml.fromstring(as_junit(report))
    assert (report.passed, report.regressions > 0, junit.failures) == (True, True, 0)
