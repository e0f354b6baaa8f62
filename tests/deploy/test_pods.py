"""Every container of the rendered manifests, in the CPU image, from a first install to an answer.

The API server and Ray's autoscaler are real. This file stands in for KubeRay's operator.
"""

import secrets
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import httpx
import pytest

from tests.deploy import kuberay
from tests.deploy.api_server import api_server
from tests.deploy.images import NEEDS_ROOT, build
from tests.deploy.kubelet import NODE, Kubelet, private_network
from tests.deploy.manifests import render, serve_config, templates
from tests.processes import started
from tests.support import program

pytestmark = [pytest.mark.cluster, NEEDS_ROOT]

KEY, TOKEN = secrets.token_hex(16), secrets.token_hex(16)
PASSED = 'gptclf_gate_passed{classifier="spam"} 1'
# All pods share this machine's cores, so things start slowly and threads must not spin.
SHARED_CORES = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
}


@contextmanager
def bucket_on_the_node(folder):
    """Gives the secret `gptclf-s3`."""
    command = [
        program("weed"),
        "server",
        "-s3",
        f"-ip={NODE}",
        f"-ip.bind={NODE}",
        f"-dir={folder}",
    ]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=100"]
    url = f"http://{NODE}:8333"
    with started(command, folder / "weed.log", cwd=folder) as server:
        try:
            server.until(lambda: get(f"{url}/healthz").is_success)
            boto3.client("s3", endpoint_url=url).create_bucket(Bucket="pods")
            yield {
                "GPTCLF_STORE": "s3://pods/store",
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
            }
        finally:
            server.process.kill()  # it would take its time to stop


@pytest.fixture(scope="module")
def image(buildah):
    return build(buildah, "BAKE=gpt2")


@pytest.fixture
def kubelet(image, variant, tmp_path, tmp_path_factory):
    known = {"gptclf-api": {"keys": KEY}, "gptclf-ray": {"auth_token": TOKEN}}
    with private_network(), ExitStack() as stack:
        api = stack.enter_context(api_server(tmp_path_factory.mktemp("kube"), NODE))
        if "s3" in variant:
            bucket = bucket_on_the_node(tmp_path_factory.mktemp("s3"))
            known["gptclf-s3"] = stack.enter_context(bucket)
        kubelet = stack.enter_context(Kubelet(image, api, tmp_path, known))
        kubelet.variables |= SHARED_CORES
        for service in (one for one in render(variant) if one["kind"] == "Service"):
            kubelet.link_service(service)
        yield kubelet


def ask(method, url, secret, **options):
    headers = {"Authorization": f"Bearer {secret}"}
    with suppress(httpx.TransportError):
        return httpx.request(method, url, headers=headers, timeout=120, **options)
    return httpx.Response(503)


def get(url, secret=KEY):
    return ask("GET", url, secret)


class Cluster:
    def __init__(self, kubelet, objects, kind):
        self.kubelet, self.objects, self.kind, self.workers = kubelet, objects, kind, {}
        kubelet.ask("create", "-f", "-", given=kuberay.ray_cluster(objects, kind))
        self.head = kubelet.start(kuberay.head(objects, kind))
        kubelet.hosts[kuberay.head_service(kind)] = self.head.address
        self.api = f"http://{self.head.address}:8265/api"
        kubelet.until(self.head.probes_pass)

    def add_workers(self):
        """Starts a pod for each group that has a minimum, or that the autoscaler asks for."""
        found = self.kubelet.ask("get", "raycluster", kuberay.CLUSTER_NAMES[self.kind])
        for group in found["spec"]["workerGroupSpecs"]:
            name = group["groupName"]
            if (group["replicas"] or group["minReplicas"]) and name not in self.workers:
                pod = self.kubelet.start(kuberay.worker(self.objects, self.kind, group))
                self.kubelet.until(lambda pod=pod: pod.probes_pass(["liveness"]))
                self.workers[name] = pod

    def end(self):
        for pod in [*self.workers.values(), self.head]:
            pod.kill()


def run_the_job(kubelet, objects):
    """Gives the worker groups that it scaled up."""
    cluster = Cluster(kubelet, objects, "RayJob")
    cluster.add_workers()
    assert not cluster.workers
    (submitter,) = kubelet.start(kuberay.submitter(objects)).containers

    def ended():
        cluster.add_workers()
        return not submitter.check()

    kubelet.until(ended)
    status = get(f"{cluster.api}/jobs/{kuberay.JOB_ID}", TOKEN).json()["status"]
    assert status == "SUCCEEDED", submitter.said
    cluster.end()
    return list(cluster.workers)


def start_the_server(kubelet, objects):
    cluster = Cluster(kubelet, objects, "RayService")
    cluster.add_workers()
    applications = f"{cluster.api}/serve/applications/"
    ask("PUT", applications, TOKEN, json=serve_config(objects)).raise_for_status()

    def deployed():
        application = get(applications, TOKEN).json()["applications"]["gptclf"]
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    kubelet.until(deployed)
    kubelet.until(cluster.workers["replicas"].probes_pass)
    return cluster


def confinement(pod):
    """What the kernel says of the pod's main process."""
    process = Path(f"/proc/{pod.containers[0].first_process().pid}")
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines())
    mounts = [line.split() for line in (process / "mounts").read_text().splitlines()]
    return {
        "users": set(status["Uid"].split()),
        "capabilities": int(status["CapBnd"], 16) | int(status["CapEff"], 16),
        "new privileges": status["NoNewPrivs"] == "0",
        "root": next(options for _, path, _, options, *_ in mounts if path == "/")[:2],
    }


def start_the_exporter(kubelet, objects):
    exporter = kubelet.start(kuberay.pod("exporter", templates(objects)["exporter"]))
    kubelet.until(exporter.probes_pass)
    return exporter


def check_that_both_have_the_classifier(kubelet, server, exporter):
    url = f"http://{server.workers['replicas'].address}:8000/classify"
    text = {"input": "You have won a cash prize! Call now to claim it."}
    kubelet.until(lambda: ask("POST", url, KEY, json=text).is_success)
    assert ask("POST", url, KEY, json=text).json()["data"][0]["label"] == "spam"
    assert ask("POST", url, "another-key", json=text).status_code == 401
    kubelet.until(lambda: PASSED in get(f"http://{server.head.address}:8000/metrics").text)
    kubelet.until(lambda: PASSED in get(f"http://{exporter.address}:9108/metrics", "none").text)
    assert get(f"http://{exporter.address}:9108/reports/spam").is_success


@pytest.mark.parametrize("variant", ["cpu"])
def test_a_first_install_starts_empty_and_serves_what_its_job_trains(kubelet, variant):
    objects = render(variant)
    exporter, server = start_the_exporter(kubelet, objects), start_the_server(kubelet, objects)
    worker = server.workers["replicas"]
    confined = {"users": {"1000"}, "capabilities": 0, "new privileges": False}
    assert confinement(exporter) == confined | {"root": "ro"}
    assert confinement(worker) == confined | {"root": "rw"}
    assert get(f"http://{worker.address}:8000/health").json()["classifiers"] == {}

    assert run_the_job(kubelet, objects) == ["cpu"]
    check_that_both_have_the_classifier(kubelet, server, exporter)


@pytest.mark.parametrize("variant", ["gpu+s3"])
def test_gpu_pods_train_and_serve_from_s3_and_end_within_their_grace_period(kubelet, variant):
    objects = render(variant)
    assert run_the_job(kubelet, objects) == ["gpu"]
    exporter, server = start_the_exporter(kubelet, objects), start_the_server(kubelet, objects)
    check_that_both_have_the_classifier(kubelet, server, exporter)

    worker = server.workers["replicas"]
    request = {"prompt": "Once upon a time", "max_tokens": 30, "temperature": 0, "stream": True}
    options = {"json": request, "headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 120}
    with httpx.stream("POST", f"http://{worker.address}:8000/v1/completions", **options) as stream:
        lines = filter(None, stream.iter_lines())
        next(lines)
        with worker.deleted(), exporter.deleted():
            assert list(lines)[-1] == "data: [DONE]"
