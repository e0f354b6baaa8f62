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


class Nodes(ExitStack):
    def __init__(self, folder, logs, head_cpus=1):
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
        self.enter_context(self._start(*head, f"--num-cpus={head_cpus}"))

    def node(self, *options, within=()):
        return self._start(f"--address={self.address}", *options, within=within)

    @contextmanager
    def _start(self, *options, within=()):
        command = [*within, sys.executable, "-c", _START, "start", "--block", *options]
        command += ["--node-ip-address=127.0.0.1"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0"]
        command += ["--max-worker-port=0", f"--object-store-memory={2**28}"]
        with started(command, next(self.logs), env=self.env) as node:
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

    def api(self, method, path):
        headers = {"Authorization": f"Bearer {self.client['RAY_AUTH_TOKEN']}"}
        return httpx.request(method, f"{self.url}/api/{path}", headers=headers, timeout=60).json()


def ended(command):
    code = command.wait()
    assert "Traceback" not in command.progress, command.progress
    return code, json.loads(command.output), command.progress
