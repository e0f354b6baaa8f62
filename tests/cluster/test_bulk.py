"""Bulk prediction on Ray Data, through the job's entry point."""

import sys

import pandas as pd
import pytest

import gptclf
from tests.processes import started
from tests.support import ROOT, run_here, save_rows, toy_rows

SMALL_LOTS = "import runpy, gptclf.cluster.batch_predict as b; b.ROWS_AT_ONCE = 500; runpy.run_path(%r, run_name='__main__')"  # noqa: E501


def predicting(nodes, *arguments):
    command = [sys.executable, "-c", SMALL_LOTS % str(ROOT / "jobs/predict.py"), "toy", *arguments]
    return started(command, next(nodes.logs), env=nodes.env | {"RAY_ADDRESS": nodes.address})


@pytest.mark.cluster
def test_both_nodes_score_a_file_as_one_process_does_though_a_worker_dies(nodes, job, tmp_path):
    store, version = run_here(job)
    rows, output = save_rows(tmp_path / "new.csv", toy_rows(200, seed=3)), tmp_path / "out.parquet"
    options = rows, "--output", output, "--store", store
    with predicting(nodes, *options) as command:
        command.until(lambda: all(nodes.processes("ray::MapWorker")))
        command.until(lambda: nodes.processes("_Worker)).submit")[1])[0].kill()
        assert (command.wait(), len(command.progress.splitlines())) == (0, 5), command.progress
    scored = pd.read_parquet(output)
    assert scored.text.tolist() == pd.read_csv(rows).text.tolist()
    here = gptclf.load("toy", store=store).answers(scored.text)
    assert scored.predicted_label.tolist() == [answer.label for answer in here]
    assert scored.confidence.tolist() == pytest.approx([a.confidence for a in here], abs=0.02)

    before = output.read_bytes()
    store.folder.delete(version._weights_key(version.manifest()))
    with predicting(nodes, *options) as command:
        assert (command.wait(), "Traceback" in command.progress) == (1, False), command.progress
    assert ("cannot read s3://" in command.progress, output.read_bytes()) == (True, before)
