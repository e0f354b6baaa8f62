"""What an API server lets through. Each check has broken controls, which it must refuse."""

import shlex
import subprocess
from importlib.metadata import version

import pytest
import yaml
from ray._private.ray_constants import RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from gptclf.access import KEYS_VARIABLE
from gptclf.records.config import RunConfig
from gptclf.serving.app import ServeConfig
from tests.deploy.manifests import (
    CLUSTERS,
    VARIANTS,
    cluster,
    container,
    render,
    serve_config,
    spec,
    templates,
    variables,
)
from tests.support import ROOT, program


def modes_are_kuberays(objects):
    assert spec(objects, "RayService")["upgradeStrategy"]["type"] in ("NewCluster", "None")
    assert spec(objects, "RayJob")["submissionMode"] in ("K8sJobMode", "HTTPMode")


def a_job_ends_and_is_not_retried(objects):
    job = spec(objects, "RayJob")
    assert job.get("shutdownAfterJobFinishes")
    assert 0 < job.get("preRunningDeadlineSeconds", 0) < job.get("activeDeadlineSeconds", 0)
    assert job.get("backoffLimit") == job.get("submitterConfig", {}).get("backoffLimit") == 0
    assert job["submitterPodTemplate"]["spec"]["restartPolicy"] == "Never"
    assert not set(job["entrypoint"]) & set("&|;")


def ray_is_the_images_and_needs_a_token(objects):
    lock = (ROOT / "docker/requirements.lock").read_text().split()
    for ray in (cluster(objects, kind) for kind in CLUSTERS):
        assert f"ray=={ray['rayVersion']}" in lock
        assert ray["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
        assert ray.get("authOptions") == {"mode": "token", "secretName": "gptclf-ray"}


def serve_config_is_understood(objects):
    try:
        config = serve_config(objects)
        (application,) = ServeDeploySchema(**config).applications
        ServeConfig(**application.args)
    except (yaml.YAMLError, ValueError) as error:
        raise AssertionError(error) from error
    assert set(config) <= set(ServeDeploySchema.model_fields)  # which takes any key
    assert set(config["applications"][0]) <= set(ServeApplicationSchema.model_fields)


def every_replica_has_a_pod(objects):
    config = ServeConfig(**serve_config(objects)["applications"][0]["args"])
    limits = container(objects, "rayservice-replicas")["resources"]["limits"]
    assert (config.cpus, config.gpus) == (int(limits["cpu"]), int(limits.get("nvidia.com/gpu", 0)))
    assert cluster(objects, "RayService")["workerGroupSpecs"][0]["maxReplicas"] >= (
        config.max_replicas
    )


def serving_pods_have_time_to_drain(objects):
    for name in ("rayservice-head", "rayservice-replicas"):
        grace = templates(objects)[name]["spec"].get("terminationGracePeriodSeconds", 30)
        assert grace > RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S


def no_default_is_repeated(objects):
    args = serve_config(objects)["applications"][0]["args"]
    assert ServeConfig(**args).model_dump(exclude_defaults=True) == args
    words = shlex.split(spec(objects, "RayJob")["entrypoint"])[2:]
    for option, value in zip(words[::2], words[1::2], strict=True):
        field = RunConfig.model_fields.get(option[2:].replace("-", "_"))
        assert option == "--config" or str(field.default) != value


def rules_are_the_alerts_file(objects):
    alerts = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())
    assert spec(objects, "PrometheusRule") == alerts, "run `make rules`"


def rules_parse(objects):
    rules = yaml.safe_dump(spec(objects, "PrometheusRule"))
    command = [program("promtool"), "check", "rules", "/dev/stdin"]
    done = subprocess.run(command, input=rules, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def containers_have_one_image_and_limits(objects):
    containers = [container(objects, name) for name in templates(objects)]
    assert {one.get("image") for one in containers} in ({"gptclf:cpu"}, {"gptclf:cuda"})
    for one in containers:
        for bound in ("requests", "limits"):
            assert {"cpu", "memory"} <= set(one["resources"].get(bound, ()))


def secrets_are_only_named(objects):
    assert not [one for one in objects if one["kind"] == "Secret"]
    for name in ("exporter", "rayservice-replicas"):
        assert "valueFrom" in variables(container(objects, name)).get(KEYS_VARIABLE, {})


def all_see_one_store(objects):
    claims = [o["metadata"]["name"] for o in objects if o["kind"] == "PersistentVolumeClaim"]
    for name in templates(objects).keys() - {"submitter"}:
        volume = templates(objects)[name]["spec"]["volumes"][0]
        mount = container(objects, name)["volumeMounts"][0]
        (source,) = container(objects, name)["envFrom"]
        assert (mount["name"], mount["mountPath"]) == (volume["name"], "/store")
        if claims:
            assert [volume["persistentVolumeClaim"]["claimName"]] == claims
        else:
            assert volume == {"name": "store", "emptyDir": {}}
            assert source == {"secretRef": {"name": "gptclf-s3"}}


def pods_admit_only_their_own_and_named_ports(objects):
    policies = [one["spec"] for one in objects if one["kind"] == "NetworkPolicy"]
    for template in templates(objects).values():
        labels = template["metadata"]["labels"].items()
        own = [p for p in policies if p["podSelector"]["matchLabels"].items() <= labels]
        assert len(own) == 1
        among_themselves, *others = rules = own[0]["ingress"]
        if ("app.kubernetes.io/component", "exporter") in labels:
            others = rules
        else:
            assert among_themselves == {"from": [{"podSelector": own[0]["podSelector"]}]}
        assert all(rule.get("from") and rule.get("ports") for rule in others)


def monitors_give_the_jobs_that_the_rules_expect(objects):
    scrapes = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())["scrape_configs"]
    for job in (scrape["job_name"] for scrape in scrapes):
        (endpoint,) = spec(objects, "ServiceMonitor", job)["endpoints"]
        relabelled = {one["targetLabel"]: one["replacement"] for one in endpoint["relabelings"]}
        assert relabelled == {"job": job}
        pod = container(objects, "exporter" if "exporter" in job else "rayservice-head")
        assert endpoint["port"] in [port["name"] for port in pod["ports"]]
    server = spec(objects, "ServiceMonitor", "gptclf-server")
    assert server["selector"]["matchLabels"].get("ray.io/node-type") == "head"  # once, not by pod
    assert "authorization" in server["endpoints"][0]


def job(**changes):
    return lambda objects: spec(objects, "RayJob").update(changes)


def serving(old, new):
    def change(objects):
        service = spec(objects, "RayService")
        service["serveConfigV2"] = service["serveConfigV2"].replace(old, new)

    return change


def first_rule(objects):
    return spec(objects, "PrometheusRule")["groups"][0]["rules"][0]


def monitor(objects):
    return spec(objects, "ServiceMonitor", "gptclf-server")


CONTROLS = {
    modes_are_kuberays: [
        lambda o: spec(o, "RayService")["upgradeStrategy"].update(type="Sideways"),
        job(submissionMode="ByPost"),
    ],
    a_job_ends_and_is_not_retried: [
        job(ttlSecondsAfterFinished=60, shutdownAfterJobFinishes=False),
        job(activeDeadlineSeconds=0),
        job(backoffLimit=1),
        job(submitterConfig={}),
        job(entrypoint="python jobs/run.py || true"),
        lambda o: templates(o)["submitter"]["spec"].update(restartPolicy="OnFailure"),
    ],
    ray_is_the_images_and_needs_a_token: [
        lambda o: cluster(o, "RayJob").update(rayVersion="2.9.0"),
        lambda o: cluster(o, "RayService").pop("authOptions"),
    ],
    serve_config_is_understood: [
        serving("applications:", "applications: ["),
        serving("logging_config", "loging_config"),
        serving("args", "arguments"),
        serving("max_replicas", "most_replicas"),
    ],
    every_replica_has_a_pod: [
        serving("max_replicas: 4", "max_replicas: 9"),
        serving("start_empty", "gpus: 1, start_empty"),
    ],
    serving_pods_have_time_to_drain: [
        lambda o: templates(o)["rayservice-replicas"]["spec"].pop("terminationGracePeriodSeconds"),
    ],
    no_default_is_repeated: [
        serving("start_empty", "replicas: 1, start_empty"),
        job(entrypoint="python jobs/run.py --method readout"),
    ],
    rules_are_the_alerts_file: [lambda o: first_rule(o).update({"for": "9h"})],
    rules_parse: [lambda o: first_rule(o).update(expr="sum(gptclf_gate_passed")],
    containers_have_one_image_and_limits: [
        lambda o: container(o, "rayjob-cpu").pop("image"),
        lambda o: container(o, "submitter")["resources"].pop("limits"),
    ],
    secrets_are_only_named: [
        lambda o: container(o, "exporter").update(env=[{"name": KEYS_VARIABLE, "value": "a"}]),
        lambda o: o.append({"kind": "Secret"}),
    ],
    all_see_one_store: [
        lambda o: container(o, "rayjob-cpu")["volumeMounts"][0].update(mountPath="/data"),
        lambda o: o.remove(next(one for one in o if one["kind"] == "PersistentVolumeClaim")),
    ],
    pods_admit_only_their_own_and_named_ports: [
        lambda o: templates(o)["submitter"]["metadata"].update(labels={}),
        lambda o: spec(o, "NetworkPolicy", "gptclf-job")["ingress"].append({}),
        lambda o: spec(o, "NetworkPolicy", "gptclf-job")["ingress"][0].update(ports=[{"port": 1}]),
    ],
    monitors_give_the_jobs_that_the_rules_expect: [
        lambda o: monitor(o)["endpoints"][0].update(relabelings=[]),
        lambda o: monitor(o)["endpoints"][0].update(port="http"),
        lambda o: monitor(o)["endpoints"][0].pop("authorization"),
        lambda o: monitor(o)["selector"]["matchLabels"].pop("ray.io/node-type"),
    ],
}


@pytest.mark.parametrize("check", CONTROLS)
def test_the_manifests_pass_and_each_broken_control_fails(check):
    for variant in VARIANTS:
        check(render(variant))
    for damage in CONTROLS[check]:
        damage(objects := render("cpu"))
        with pytest.raises(AssertionError):
            check(objects)


def test_a_gpu_job_has_a_cpu_head_and_a_cpu_group_at_zero_to_fall_back_on():
    objects = render("gpu")
    gpus = {
        name: container(objects, name)["resources"]["limits"].get("nvidia.com/gpu")
        for name in ("rayjob-head", "rayjob-cpu", "rayjob-gpu")
    }
    assert gpus == {"rayjob-head": None, "rayjob-cpu": None, "rayjob-gpu": 1}
    ray = cluster(objects, "RayJob")
    assert [group["minReplicas"] for group in ray["workerGroupSpecs"]] == [0, 0]
    assert (ray["enableInTreeAutoscaling"], ray["autoscalerOptions"]["version"]) == (True, "v2")


def test_the_overlays_differ_only_in_the_device():
    cpu, gpu = render("cpu"), render("gpu")
    assert spec(cpu, "RayJob")["entrypoint"] == spec(gpu, "RayJob")["entrypoint"] + " --device cpu"
    config = serve_config(gpu)
    del config["applications"][0]["args"]["gpus"]
    assert config == serve_config(cpu)
