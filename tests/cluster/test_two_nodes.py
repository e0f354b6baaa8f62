"""Jobs on a real cluster of two nodes, with the store on SeaweedFS."""

import os
import signal
import time
from itertools import pairwise

import psutil
import pytest

from gptclf.store.live import history
from gptclf.store.store import Store
from tests.cluster.nodes import ended
from tests.stages.test_faults import whole
from tests.support import METHODS, eventually, run_here, save_rows, toy_rows

pytestmark = pytest.mark.cluster

WORKER = "ray::RayTrainWorker"


def test_two_workers_resume_after_one_is_killed_and_match_one_worker(nodes, job, tmp_path):
    job |= {"data": save_rows(tmp_path / "my rows; $(x).csv", toy_rows()[1:]), "epochs": 25}
    with nodes.submitting(job, "--workers=2") as command:
        command.until(lambda: "Epoch 3/" in command.progress)
        (on_head,), (on_second,) = nodes.processes(WORKER)
        listening = [s for s in on_head.net_connections() if s.status == psutil.CONN_LISTEN]
        assert {s.laddr.ip.removeprefix("::ffff:") for s in listening} == {"127.0.0.1"}
        on_second.kill()
        code, output, log = ended(command)
    assert (code, output["promoted"], "Restarting training" in log) == (0, True, True), log
    training = output["training"]
    assert (training["workers"], training["rows"] % 2, len(training["epochs"])) == (2, 1, 25)
    assert training["resumed_at"] >= 10
    store = Store.open(job["store"])
    (record,) = store.jobs("toy")
    assert (record.exit_code, record.version, record.device, record.fallback) == (
        0,
        1,
        "cpu",
        False,
    )
    assert list(record.seconds) == ["prepare", "wait", "finetune", "gate", "promote"]
    alone = run_here(job, name="alone")[1].manifest().evaluation.test
    assert output["test"]["accuracy"] == pytest.approx(alone.accuracy, abs=1 / 18)  # one row
    assert whole(store) == 1


@pytest.mark.parametrize("method", METHODS[1:])
def test_every_method_trains_on_two_nodes(nodes, job, method):
    job |= {"method": method, "epochs": 8, "lr": 0.01, "on_forgetting": "route"}
    code, output, log = nodes.submit(job, "--workers=2")
    assert (code, output["training"]["workers"]) == (0, 2), log
    alone = run_here(job, name="alone")[1].manifest().evaluation.test
    assert output["test"]["accuracy"] == pytest.approx(alone.accuracy, abs=0.112)  # two rows


def test_a_gate_that_dies_runs_again(nodes, job):
    def gates():
        return [process for node in nodes.processes("ray::_gate_on_worker") for process in node]

    with nodes.submitting(job) as command:
        command.until(gates)[0].kill()
        command.until(lambda: "Restarting the gate (1 of 3): a worker died" in command.progress)
        code, output, _ = ended(command)
    assert (code, output["promoted"]) == (0, True)


def test_a_detached_job_that_is_refused_gives_3_to_whoever_attaches(nodes, job):
    code, output, _ = nodes.submit(job | {"method": "last-block", "lr": 0.1}, "--detach")
    assert (code, list(output)) == (0, ["job"])
    with nodes.command("attach", output["job"], "--address", nodes.url) as command:
        code, output, log = ended(command)
    assert (code, output["gate"]["passed"], "REFUSED" in log) == (3, False, True)
    assert [record.exit_code for record in Store.open(job["store"]).jobs("toy")] == [3]


def test_every_file_of_a_folder_reaches_the_job(nodes, job, tmp_path):
    for n, row in enumerate(toy_rows(20)):
        file = tmp_path / "classes" / row.labels[0].replace("plans", "venv") / f"{n}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(row.text)
    (tmp_path / "classes/.gitignore").write_text("1*.txt")
    code, _, log = nodes.submit(job | {"data": tmp_path / "classes"})
    assert (code, "classes: 60 rows" in log) == (0, True), log


def test_bad_input_on_the_cluster_gives_2_and_a_bug_is_not_retried(nodes, job):
    code, output, _ = nodes.submit(job | {"label_column": "absent"})
    assert (code, "absent" in output["error"]) == (2, True)
    code, output, _ = nodes.submit({key: job[key] for key in job if key != "store"})
    assert (code, "which Ray deletes" in output["error"]) == (2, True)
    code, output, log = nodes.submit(job | {"lr": 1e30}, "--workers=2")
    assert (code, "diverged" in output["error"], "Restarting" in log) == (1, True, False)


def test_a_wrong_token_an_unknown_job_and_an_absent_cluster_are_named(nodes):
    cases = [
        (nodes.url, {"RAY_AUTH_TOKEN": "wrong"}, 2, "wants its token"),
        (nodes.url, {"RAY_AUTH_TOKEN": ""}, 2, "wants its token"),
        (nodes.url, {"RAY_ADDRESS": "http://127.0.0.1:9"}, 2, "does not know"),
        ("http://127.0.0.1:9", {}, 1, "cannot reach Ray"),
        (nodes.address, {}, 2, "must be the URL"),
    ]
    for address, env, expected, words in cases:
        with nodes.command("attach", "x", "--address", address, env=nodes.client | env) as command:
            code, output, _ = ended(command)
        assert (code, words in output["error"]) == (expected, True), output


@pytest.mark.parametrize("by", ["someone else", "Ctrl-C"])
def test_a_stopped_job_is_no_success(nodes, job, by):
    with nodes.submitting(job | {"epochs": 10_000}) as command:
        command.until(lambda: "Epoch 1/" in command.progress)
        name = command.progress.partition("Submitted ")[2].split()[0]
        if by == "Ctrl-C":
            os.killpg(command.process.pid, signal.SIGINT)
            assert command.wait() == 130
        else:
            nodes.api("POST", f"jobs/{name}/stop")
            code, output, _ = ended(command)
            assert (code, "was stopped" in output["error"]) == (1, True)
    eventually(lambda: nodes.api("GET", f"jobs/{name}")["status"] == "STOPPED")
    eventually(lambda: nodes.processes(WORKER) == [[], []])


def test_a_driver_killed_at_each_stage_leaves_the_live_version_and_a_rerun_finishes(nodes, job):
    store, _ = run_here(job)
    job |= {"epochs": 30}
    for earlier, stage in enumerate(["prepare", "wait", "finetune", "gate"]):

        def reached(earlier=earlier, stage=stage):
            records = list(store.jobs("toy"))
            begun = stage != "finetune" or "Epoch 3/" in command.progress
            return len(records) > earlier and records[0].stage == stage and begun

        with nodes.submitting(job) as command:
            command.until(reached)
            nodes.processes("gptclf run")[0][-1].kill()
            code, output, _ = ended(command)
        assert (code, "crashed" in output["error"], whole(store)) == (1, True, 1)
        assert next(iter(store.jobs("toy"))).exit_code is None
    code, output, _ = nodes.submit(job, "--workers=2")  # which needs every core to be free again
    assert (code, whole(store)) == (0, output["version"])


def test_a_job_outlasts_the_loss_of_s3_in_each_stage(nodes, job, s3):
    with nodes.submitting(job) as command:
        for words in ("new out_head", "Connecting", "Epoch 1/", "Classifying"):
            command.until(lambda words=words: words in command.progress)
            with s3.cut():
                time.sleep(2)
        code, output, _ = ended(command)
    assert (code, output["promoted"], whole(Store.open(job["store"]))) == (0, True, 1)


def test_two_jobs_of_one_name_both_store_a_version_and_each_meets_the_one_it_replaces(nodes, job):
    store, _ = run_here(job)
    with nodes.submitting(job) as first, nodes.submitting(job | {"epochs": 3}) as second:
        assert [ended(command)[0] for command in (first, second)] == [0, 0]
    entries = history(store, "toy")
    assert sorted(entry.version for entry in entries) == [1, 2, 3]
    for before, entry in pairwise(entries):
        report = store.version("toy", entry.version).report(entry.report)
        assert report.fitness.comparison.live == before.version
