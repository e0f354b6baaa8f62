"""Runs pods on this machine, each in namespaces of its own, on a network that leads nowhere.

A container gets its spec's user, capabilities, root, mounts, variables and command, and is process
1. It gets no seccomp profile and no cgroup, so its memory is measured instead of limited.
"""

import ctypes
import json
import os
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.deploy.images import output
from tests.deploy.kuberay import in_bytes
from tests.processes import started
from tests.support import eventually, program

NODE = "192.0.2.1"
_CLONE_NEWNET = 0x40000000


@contextmanager
def private_network():
    """Moves this thread, and so whatever it starts, to a new network with a bridge for pods."""
    libc, ip = ctypes.CDLL(None), program("ip")
    with Path("/proc/thread-self/ns/net").open() as usual:
        assert libc.unshare(_CLONE_NEWNET) == 0
        try:
            output(ip, "link", "set", "lo", "up")
            output(
                ip, "link", "add", "pods", "up", "address", "02:00:00:00:00:01", "type", "bridge"
            )
            output(ip, "address", "add", f"{NODE}/24", "dev", "pods")
            yield
        finally:
            assert libc.setns(usual.fileno(), _CLONE_NEWNET) == 0


class Kubelet(ExitStack):
    """Runs every pod in one image, whichever it names."""

    def __init__(self, image, api, folder, secrets):
        super().__init__()
        self.image, self.api, self.folder, self.secrets = image, api, folder, secrets
        self.hosts = {}  # in place of the cluster's DNS
        self.variables = {
            "KUBERNETES_SERVICE_HOST": api.host,
            "KUBERNETES_SERVICE_PORT_HTTPS": str(api.port),
        }
        self.pods = []

    def ask(self, *arguments, given=None):
        options = ["--namespace=gptclf", "--output=json"]
        done = self.api.kubectl(*arguments, *options, given=json.dumps(given))
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    def link_service(self, service):
        """Every pod gets these variables for each Service, and their names begin as ours do."""
        prefix = service["metadata"]["name"].upper().replace("-", "_")
        port = service["spec"]["ports"][0]["port"]
        self.variables[f"{prefix}_PORT"] = f"tcp://{NODE}:{port}"
        self.variables[f"{prefix}_SERVICE_HOST"] = NODE
        self.variables[f"{prefix}_SERVICE_PORT"] = str(port)

    def start(self, manifest):
        """Runs the pod as the API server admitted it, and so with its defaults."""
        pod = Pod(self, self.ask("create", "-f", "-", given=manifest))
        self.pods.append(pod)
        for container in pod.spec.get("initContainers", []):
            pod.run(container).finish()
        pod.containers = [pod.run(container) for container in pod.spec["containers"]]
        states = [{"name": one.name, "state": {"running": {}}} for one in pod.containers]
        patch = json.dumps({"status": {"podIP": pod.address, "containerStatuses": states}})
        self.ask("patch", "pod", pod.name, "--subresource=status", f"--patch={patch}")
        return pod

    def until(self, condition):
        """Fails as soon as any container crashes or passes its memory limit."""

        def reached():
            time.sleep(0.5)
            for pod in self.pods:
                for container in pod.containers:
                    container.check()
            return condition()

        return eventually(reached, 1800)


class Pod:
    def __init__(self, kubelet, manifest):
        self.kubelet, self.name, self.spec = kubelet, manifest["metadata"]["name"], manifest["spec"]
        self.containers = []
        self.folder = kubelet.folder / self.name
        self.folder.mkdir()
        number = len(list(kubelet.folder.glob("*/hosts"))) + 2
        self.address = f"192.0.2.{number}"
        hosts = kubelet.hosts | {"localhost": "127.0.0.1", self.name: self.address}
        (self.folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in hosts.items()))

        hold = f"hostname {self.name} && echo made && exec sleep infinity"
        command = ["unshare", "--net", "--uts", "--ipc", "sh", "-c", hold]
        holder = kubelet.enter_context(started(command, self.folder / "sandbox.log"))
        holder.until(lambda: holder.output)
        self.enter = ["nsenter", "--net", "--uts", "--ipc", f"--target={holder.process.pid}"]
        ip, far_end = program("ip"), ["peer", "eth0", "netns", holder.process.pid]
        output(ip, "link", "add", f"pod{number}", "up", "master", "pods", "type", "veth", *far_end)
        output(*self.enter, ip, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            output(*self.enter, ip, "link", "set", link, "up")

    def run(self, container):
        kubelet = self.kubelet
        security = self.spec["securityContext"] | container["securityContext"]
        root = kubelet.image.new_root()
        command = [*self.enter, program("bwrap"), "--unshare-pid", "--as-pid-1", "--cap-add", "ALL"]
        command += ["--bind", root, "/", "--proc", "/proc", "--ro-bind", "/sys", "/sys"]
        command += ["--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
        command += self._mounts(container)
        if security.get("readOnlyRootFilesystem"):
            command += ["--remount-ro", "/"]
        command += ["--chdir", kubelet.image.config["WorkingDir"], "--clearenv"]
        for name, value in self._variables(container).items():
            command += ["--setenv", name, value]

        user, group = kubelet.image.config["User"].split(":")
        user, group = security.get("runAsUser", user), security.get("runAsGroup", group)
        command += ["setpriv", f"--reuid={user}", f"--regid={group}"]
        command += [f"--groups={security.get('fsGroup', group)}"]
        if "ALL" in security["capabilities"]["drop"]:
            command += ["--bounding-set=-all", "--inh-caps=-all"]
        command += [*container["command"], *container.get("args", [])]
        running = Container(container, self.folder / f"{container['name']}.log")
        running.command = kubelet.enter_context(started(command, running.log))
        kubelet.callback(running.kill)
        return running

    def _mounts(self, container):
        options = ["--ro-bind", self.folder / "hosts", "/etc/hosts"]
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if volume.get("emptyDir", {}).get("medium") == "Memory":
                options += ["--perms", "1777", "--tmpfs", path]
            else:
                bind = "--ro-bind" if mount.get("readOnly") else "--bind"
                options += [bind, self._volume(volume), path]
        if self.spec.get("automountServiceAccountToken", True):
            account = self.folder / "account"
            account.mkdir(exist_ok=True)
            (account / "token").write_text(self.kubelet.api.token)
            (account / "ca.crt").write_text(self.kubelet.api.certificate.read_text())
            options += ["--dir", "/run/secrets/kubernetes.io"]
            options += ["--ro-bind", account, "/run/secrets/kubernetes.io/serviceaccount"]
        return options

    def _volume(self, volume):
        """A new claim belongs to root, until a pod with an `fsGroup` mounts it."""
        if "emptyDir" in volume:
            (folder := self.folder / volume["name"]).mkdir(exist_ok=True)
            folder.chmod(0o777)
            return folder
        folder = self.kubelet.folder / volume["persistentVolumeClaim"]["claimName"]
        folder.mkdir(0o755, exist_ok=True)
        if group := self.spec["securityContext"].get("fsGroup"):
            os.chown(folder, -1, group)
            folder.chmod(0o2775)
        return folder

    def _variables(self, container):
        secrets = self.kubelet.secrets
        found = dict(line.split("=", 1) for line in self.kubelet.image.config["Env"])
        found |= self.kubelet.variables | {"HOSTNAME": self.name}
        for source in (one["secretRef"] for one in container.get("envFrom", [])):
            if source["name"] in secrets or not source.get("optional"):
                found |= secrets[source["name"]]
        for variable in container.get("env", []):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                found[variable["name"]] = secrets[source["name"]][source["key"]]
            else:
                found[variable["name"]] = variable["value"]
        return found

    def probes_pass(self, kinds=("startup", "liveness", "readiness")):
        """As the kubelet asks: at the pod's address, without a key."""
        main = self.spec["containers"][0]
        ports = {port["name"]: port["containerPort"] for port in main.get("ports", [])}
        asked = [main[f"{kind}Probe"]["httpGet"] for kind in kinds if f"{kind}Probe" in main]
        urls = [
            f"http://{self.address}:{ports.get(a['port'], a['port'])}{a['path']}" for a in asked
        ]
        assert urls
        with suppress(httpx.TransportError):
            return all(httpx.get(url).is_success for url in urls)
        return False

    @contextmanager
    def deleted(self):
        """Sends SIGTERM, and fails if the kubelet would have had to kill the main container."""
        self.kubelet.pods.remove(self)
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        main = self.containers[0]
        main.first_process().terminate()
        yield
        while main.command.running():
            assert time.monotonic() < deadline, f"{self.name} outlived its grace period"
            time.sleep(0.2)
        self.kill()

    def kill(self):
        if self in self.kubelet.pods:
            self.kubelet.pods.remove(self)
        for container in self.containers:
            container.kill()


class Container:
    def __init__(self, spec, log):
        self.name, self.log = spec["name"], log
        self.memory_limit = in_bytes(spec["resources"]["limits"]["memory"])
        self.command = None

    @property
    def said(self):
        return self.command.output + self.command.progress

    def first_process(self):
        (process,) = self.command.process.children()
        return process

    def check(self):
        """Says whether it still runs."""
        if not self.command.running():
            assert self.command.process.returncode == 0, f"{self.log}: {self.said[-3000:]}"
            return False
        used = 0
        for process in self.command.left_behind():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                used += memory.rss - memory.shared
        assert used < self.memory_limit, f"{self.log}: {used / 2**20:.0f} MiB"
        return True

    def finish(self):
        eventually(lambda: not self.check(), 300)

    def kill(self):
        """The end of process 1 ends all the others."""
        if self.command.running():
            with suppress(psutil.NoSuchProcess, ValueError):
                self.first_process().kill()
            self.command.wait()
