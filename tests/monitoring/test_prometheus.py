"""With a real Prometheus, on the shipped config, rules and dashboard."""

import os
import re
import shutil
from contextlib import ExitStack

import httpx
import pytest
import torch

from gptclf.access import Access, hash_keys
from gptclf.monitoring.exporter import build_exporter
from gptclf.store.live import promote
from tests.monitoring.harness import KEY, dashboard, job_record, listening, prometheus, rules
from tests.processes import gptclf, healthy, started
from tests.serving.harness import classify, complete, start
from tests.support import GPTCLF, as_options, eventually, free_port, program, run_here

pytestmark = pytest.mark.slow

BAD = {"method": "last-block", "lr": 0.05}
REFUSED = "GptclfGateRefused", "GptclfSafetyRegression"


@pytest.fixture
def job(job, tmp_path):
    program("prometheus")
    suite = shutil.copytree(job["suite"], tmp_path / "suite")
    (suite / "first.jsonl").rename(suite / "safety.jsonl")
    return job | {"suite": suite}


@pytest.fixture
def watched(job, tmp_path):
    """A store with a live version, a client of its server, the exporter's port and Prometheus."""
    store, access = run_here(job)[0], Access(tuple(hash_keys([KEY])))
    client = start(store, access=access)
    client.headers["X-API-Key"] = KEY
    with (
        listening(build_exporter(str(store), access, "http://watch")) as exporter,
        listening(client.server.api) as server,
        prometheus(tmp_path, exporter, server) as watcher,
    ):
        yield store, client, exporter, watcher


def test_a_refusal_fires_once_leads_to_its_report_and_a_good_run_clears_it(job, watched):
    store, _, exporter, watcher = watched
    _, refused = run_here(job, **BAD)
    eventually(lambda: len(watcher.query("gptclf_gate_passed == 0")) == 2)
    for alert in watcher.until_firing(*REFUSED):
        assert alert["labels"]["classifier"] == "toy"
        assert alert["annotations"]["store"] == str(store)
        url = alert["annotations"]["report"].replace("watch", f"127.0.0.1:{exporter}")
        assert httpx.get(url, auth=("", KEY)).content == refused.page(1)
    run_here(job, seed=1)
    assert watcher.until_firing() == []


@pytest.mark.cluster
def test_every_query_of_the_dashboard_and_metric_of_the_rules_has_data(job, watched):
    store, client, _, watcher = watched
    promote(store, run_here(job, promoted=False, seed=1)[1], shadow=True)
    client.catalog.refresh()
    run_here(job, **BAD)
    client.server.replay.run_due()
    store.jobs("toy").add(job_record(None, "gate", device="cpu", seconds={"finetune": 3}))
    board = dashboard()
    queries = [target["expr"] for panel in board["panels"] for target in panel.get("targets", [])]
    assert len(queries) >= sum(panel["type"] != "row" for panel in board["panels"]) > 0
    queries += set(re.findall(r"gptclf[_:][\w:]+", str(rules() + rules("record"))))
    for variable in board["templating"]["list"][1:]:
        queries.append(re.fullmatch(r"label_values\((\w+), \w+\)", variable["query"])[1])

    def has_data(query, classifier):
        assert classify(client, ["claim free cash"] * 20).is_success
        assert complete(client, max_tokens=2).is_success
        values = {"namespace": ".*", "classifier": classifier, "__rate_interval": "1m"}
        found = watcher.query(re.sub(r"\$(\w+)", lambda match: values[match[1]], query))
        return any(series["value"][1] != "NaN" for series in found)

    for query in queries:
        print(query)  # pytest shows it if it fails
        eventually(lambda query=query: has_data(query, ".*") and has_data(query, "toy"), 30)


@pytest.mark.cluster
def test_trouble_with_jobs_and_serving_reaches_the_alerts(job, watched):
    store, client, _, watcher = watched
    store.jobs("toy").add(job_record(None, "finetune", ago=600, device="cpu", fallback=True))
    store.jobs("toy").add(job_record(None, "gate", idle=2000))
    with torch.no_grad():
        client.catalog.classifiers["toy"].engine.generator.final_norm.weight.neg_()
    client.server.replay.run_due()
    names = "GptclfBaseDiffers", "GptclfCpuFallback", "GptclfJobCrashed", "GptclfJobStuck"
    annotations = watcher.until_firing(*names)[0]["annotations"]
    assert (annotations["classifiers"], annotations["report"]) == (
        "toy",
        "http://watch/reports/toy",
    )

    def pending():
        return [alert["labels"]["alertname"] for alert in watcher.alerts("pending")]

    run_here(job, seed=1)  # which this server, with no chores, does not follow
    eventually(lambda: pending() == ["GptclfServedVersionDiffers"])
    shutil.rmtree(job["store"])
    eventually(lambda: pending() == ["GptclfStoreUnreadable"])


@pytest.mark.cluster
def test_the_real_commands_raise_the_alerts_and_clear_them(job, tmp_path):
    assert gptclf("run", *as_options(job))[0] == 0
    ports = {"exporter": free_port(), "serve": free_port()}
    with ExitStack() as stack:
        for name, port in ports.items():
            arguments = [*GPTCLF, name, "--port", port, "--store", job["store"]]
            keyed = os.environ | {"GPTCLF_API_KEY": KEY}
            command = stack.enter_context(started(arguments, tmp_path / f"{name}.log", env=keyed))
            command.until(lambda port=port: healthy(f"http://127.0.0.1:{port}"))
        watcher = stack.enter_context(prometheus(tmp_path, *ports.values()))

        assert gptclf("run", *as_options(job | BAD))[0] == 3
        eventually(lambda: len(watcher.query("gptclf_gate_passed == 0")) == 2)
        url = watcher.until_firing(*REFUSED)[0]["annotations"]["report"]
        assert "toy version 2" in httpx.get(url, auth=("", KEY)).text
        assert gptclf("run", *as_options(job | {"label_column": "mistyped"}))[0] == 2
        watcher.until_firing("GptclfJobCrashed", *REFUSED)

        assert gptclf("run", *as_options(job))[0] == 0
        eventually(lambda: watcher.query("gptclf_served_version == 3"))
        eventually(lambda: not watcher.alerts() and not watcher.alerts("pending"))
        assert watcher.query('gptclf_job_device{device="cpu"}')
        assert watcher.query('gptclf_job_stage_seconds{stage="finetune"} > 0')
