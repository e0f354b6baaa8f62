"""A Ray cluster on loopback, started as its users start one."""

import itertools
import json
import os
import secrets
import sys
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from tests.processes import started
from tests.support import GPTCLF, as_options, free_port

# `ray start`. The setting that keeps Ray on loopback is meant for macOS, where the command also
# declines to add a second node, so the command alone is shown the usual value.
_START = """
from types import SimpleNamespace
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = SimpleNamespace(**constants)
scripts.main()
"""
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_ID = "f" * 51 + "00000"  # the provider's FAKE_HEAD_NODE_ID


class Nodes(ExitStack):
    def __init__(self, folder, logs, head_cpus=1, scalable=None, autoscaler_version=2):
        """`scalable` has the resources of each type of node that Ray's autoscaler may add."""
        super().__init__()
        self.logs = (logs / f"{n}.log" for n in itertools.count())
        self.address, api = f"127.0.0.1:{free_port()}", free_port()
        self.url = f"http://127.0.0.1:{api}"
        # A client has only the token.
        self.client = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.env = self.client | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
            "RAY_AUTH_MODE": "token",
        }
        self.running = []
        head = ["--head", f"--port={self.address.partition(':')[2]}", f"--dashboard-port={api}"]
        head += [f"--temp-dir={folder}", f"--ray-client-server-port={free_port()}"]
        env = {} if autoscaler_version == 2 else {"RAY_enable_autoscaler_v2": "0"}
        if scalable:
            config = logs / "autoscaling.yaml"
            config.write_text(json.dumps(_autoscaling_config(self.address, scalable)))
            head.append(f"--autoscaling-config={config}")
            env = {"RAY_enable_autoscaler_v2": "1"} | env
            env |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            env |= {"RAY_CLOUD_INSTANCE_ID": _HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID}
        self.enter_context(self._start(*head, f"--num-cpus={head_cpus}", env=env))

    def node(self, *options, within=()):
        return self._start(f"--address={self.address}", *options, within=within)

    @contextmanager
    def _start(self, *options, within=(), env=None):
        command = [*within, sys.executable, "-c", _START, "start", "--block", *options]
        command += ["--node-ip-address=127.0.0.1"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0"]
        command += ["--max-worker-port=0", f"--object-store-memory={2**28}"]
        with started(command, next(self.logs), env=self.env | (env or {})) as node:
            node.until(lambda: "runtime started" in node.output + node.progress)
            self.running.append(node)
            yield node
            self.running.remove(node)

    def command(self, *arguments, env=None):
        return started([*GPTCLF, *arguments, "--json"], next(self.logs), env=env or self.client)

    def submitting(self, job, *more):
        return self.command("submit", f"--address={self.url}", *as_options(job), *more)

    def submit(self, job, *more):
        with self.submitting(job, *more) as command:
            return ended(command)

    def processes(self, words):
        """Of each node, those whose command has these words."""
        found = []
        for node in self.running:
            found.append(own := [])
            for process in node.process.children(recursive=True):
                with suppress(psutil.Error):
                    own += [process] * (words in " ".join(process.cmdline()))
        return found

    def resources(self):
        """The cores and GPUs of each living node, in order."""
        found = self.api("GET", "v0/nodes")["data"]["result"]["result"]
        totals = [node["resources_total"] for node in found if node["state"] == "ALIVE"]
        return sorted((total.get("CPU", 0), total.get("GPU", 0)) for total in totals)

    def api(self, method, path):
        headers = {"Authorization": f"Bearer {self.client['RAY_AUTH_TOKEN']}"}
        return httpx.request(method, f"{self.url}/api/{path}", headers=headers, timeout=60).json()


def _autoscaling_config(address, scalable):
    """The autoscaler is the real one. Its provider starts the nodes on this machine."""
    types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    for name, resources in scalable.items():
        resources = resources | {"object_store_memory": 2**28}
        types[name] = {"resources": resources, "node_config": {}, "max_workers": 1}
    provider = {"type": "external", "module": _PROVIDER, "gcs_address": address}
    provider |= {"head_node_id": _HEAD_ID, "use_node_id_as_ip": True, "launch_multiple": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    commands = ["initialization", "setup", "head_setup", "worker_setup"]
    commands += ["head_start_ray", "worker_start_ray"]
    return {f"{kind}_commands": [] for kind in commands} | {
        "cluster_name": "test",
        "provider": provider,
        "available_node_types": types,
        "head_node_type": "ray.head.default",
        "max_workers": len(scalable),
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


def ended(command):
    code = command.wait()
    assert "Traceback" not in command.progress, command.progress
    return code, json.loads(command.output), command.progress
