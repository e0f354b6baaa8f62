import re
import subprocess

import yaml

from gptclf.monitoring.collector import StoreCollector
from gptclf.monitoring.series import GAUGES
from tests.monitoring.harness import MONITORING, job_record, local_config, rules
from tests.support import ROOT, program

DOCS = ROOT / "docs/monitoring.md"
TESTS = sorted(MONITORING.glob("*.test.yaml"))


def promtool(*arguments, given=None):
    done = subprocess.run([program("promtool"), *arguments], input=given, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_the_rules_pass_their_tests():
    promtool("test", "rules", *TESTS)


def test_promtool_accepts_the_config(tmp_path):
    promtool("check", "config", "--syntax-only", MONITORING / "prometheus.yml")
    promtool("check", "config", local_config(tmp_path, 1, 2))


def test_promtool_accepts_the_metrics(store):
    store.jobs("lora").add(job_record(None, device="cpu", seconds={"gate": 1}))
    promtool("check", "metrics", given=StoreCollector(str(store)).scrape())


def test_each_alert_is_tested_both_ways_and_has_a_runbook_paragraph():
    tests = [test for file in TESTS for test in yaml.safe_load(file.read_text())["tests"]]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    tested = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert tested == {(rule["alert"], fires) for rule in rules() for fires in (True, False)}
    for rule in rules():
        assert f"\n### {rule['alert']}\n" in DOCS.read_text()
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{rule['alert'].lower()}"


def test_each_gauge_is_documented():
    assert GAUGES.keys() <= set(re.findall(r"`(\w+)`", DOCS.read_text()))
