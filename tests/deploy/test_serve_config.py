"""What the application's builder makes of a Serve config's `args`."""

import subprocess
import sys

import pytest
import yaml
from ray._common.utils import import_attr

from gptclf.choices import DEFAULT_BASE
from gptclf.errors import InputError
from gptclf.inference.limits import Limits
from gptclf.serving.app import ServeConfig, build
from gptclf.store.store import Store
from tests.support import ROOT, run_here


def deployment(**args):
    return build(args)._bound_deployment


def default_base(**args):
    return deployment(**args).init_args[-1]


def test_the_example_config_names_the_builder_and_stays_on_loopback():
    config = yaml.safe_load((ROOT / "serve/config.yaml").read_text())
    assert import_attr(config["applications"][0]["import_path"]) is build
    assert config["http_options"]["host"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"stor": "typo"}, "stor: unknown key"),
        ({"replicas": 3, "max_replicas": 2}, "max_replicas cannot be less"),
        ({"device": "cuda"}, "'cuda' needs gpus above 0"),
    ],
)
def test_bad_args_are_an_error(args, message):
    with pytest.raises(InputError, match=message):
        build(args)


def test_only_start_empty_starts_before_any_job(tmp_path):
    store = str(tmp_path / "store")
    with pytest.raises(InputError, match="there is no store"):
        build({"store": store})
    assert default_base(store=store, start_empty=True) == DEFAULT_BASE
    assert default_base(store=store, start_empty=True, base="another") == "another"
    assert Store.open(store).names() == []
    with pytest.raises(InputError, match="holds no classifier"):
        build({"store": store})


def test_start_empty_prefers_the_base_of_a_classifier(job):
    run_here(job, gated=False, method="linear")
    assert default_base(store=job["store"], start_empty=True) == job["base"]


def test_a_replica_that_ray_gives_no_gpu_runs_on_the_cpu():
    assert ServeConfig().replica_device == "cpu"
    assert ServeConfig(gpus=0.5).replica_device == "auto"


def test_a_replica_that_serve_stops_has_time_to_drain(tmp_path):
    config = deployment(store=str(tmp_path), start_empty=True)._deployment_config
    assert config.graceful_shutdown_timeout_s == 25


def test_max_replicas_turns_on_autoscaling(tmp_path):
    args = {"store": str(tmp_path), "start_empty": True, "replicas": 2}
    fixed = deployment(**args)._deployment_config
    assert (fixed.num_replicas, fixed.autoscaling_config) == (2, None)
    scaling = deployment(**args, max_replicas=5)._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas) == (2, 5)
    assert scaling.target_ongoing_requests <= Limits.generations / 2  # grow before refusing


def test_the_process_that_builds_the_application_imports_no_torch():
    code = "import sys, gptclf.serving.app, gptclf.serving.local; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
