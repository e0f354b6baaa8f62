"""What a submitted job is sent. tests/cluster submits real ones."""

from types import SimpleNamespace

import pytest
import yaml

from gptclf.cluster import submit
from gptclf.errors import GptclfError, InputError, UnreachableError
from gptclf.progress import SILENT
from gptclf.records.config import RunConfig, load_config
from tests.support import ROOT, Listener


def test_the_job_finds_every_local_file_under_its_own_name(job, tmp_path, monkeypatch):
    (sent := tmp_path / "sent").mkdir()
    (cases := tmp_path / "own-task.jsonl").write_text("{}")
    more = {"validation": "s3://bucket/v.csv", "test": "/cluster/t.csv", "cases": [cases]}
    config, listener = RunConfig(**job | more | {"store": None, "promote": False}), Listener()
    monkeypatch.setenv("GPTCLF_STORE", "s3://bucket/store")
    submit.pack(config, sent, listener)
    monkeypatch.chdir(sent)
    moved = {"data": str(sent / "data/rows.csv"), "cases": [sent / "cases-0" / cases.name]}
    moved |= {"suite": sent / "suite" / job["suite"].name, "store": "s3://bucket/store"}
    assert load_config(sent / "job.yaml", {}) == config.model_copy(update=moved)
    assert (sent / "data/rows.csv").read_bytes() == job["data"].read_bytes()
    assert listener.said.startswith("/cluster/t.csv is not on this machine")


def test_exactly_the_given_settings_are_sent_even_at_their_defaults(tmp_path):
    given = {"name": "toy", "base": "gpt2", "method": "readout", "pinned": None, "cases": []}
    for sent in (given, {"name": "toy"}):
        submit.pack(RunConfig(**sent), tmp_path, SILENT)
        assert yaml.safe_load((tmp_path / "job.yaml").read_text()) == sent
        assert load_config(tmp_path / "job.yaml", {}).model_fields_set == set(sent)


def test_a_pipe_or_too_large_a_file_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.setattr(submit, "MAX_UPLOAD_BYTES", 100)
    for data, words in ("-", "standard input"), (job["data"], "put the data on S3"):
        with pytest.raises(InputError, match=words):
            submit.pack(RunConfig(data=data), tmp_path, SILENT)


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.name)
def test_an_example_job_file_is_valid(file):
    assert load_config(file, {}).name


def test_a_cluster_without_gptclf_or_that_stays_silent_is_named(monkeypatch):
    info = SimpleNamespace(status="FAILED", driver_exit_code=127, message="not found")
    with pytest.raises(GptclfError, match="Is gptclf installed"):
        submit._exit_code("job", info)

    def silent(job):
        raise ConnectionError("refused")

    cluster = object.__new__(submit.Cluster)
    cluster.address, cluster.client = "http://ray", SimpleNamespace(get_job_info=silent)
    cluster.settings = {}
    monkeypatch.setattr(submit, "SECONDS_OF_PATIENCE", 0)
    with pytest.raises(UnreachableError, match="may still be running"):
        cluster.follow("job")
