"""A real kube-apiserver, with KubeRay's and the Prometheus Operator's schemas."""

import os
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.processes import started
from tests.support import ROOT, free_port, program

CRDS = Path(os.environ.get("KUBE_CRDS") or ROOT.parent / "shared/crds")


class ApiServer:
    def __init__(self, folder, host):
        self.folder, self.host = folder, host
        self.port, self.token = free_port(), secrets.token_hex(16)
        self.certificate = folder / "apiserver.crt"

    def kubectl(self, *arguments, given=None):
        command = [program("kubectl"), f"--server=https://{self.host}:{self.port}"]
        command += [f"--token={self.token}", f"--certificate-authority={self.certificate}"]
        command += [f"--kubeconfig={os.devnull}", *arguments]
        return subprocess.run(command, input=given, capture_output=True, text=True, timeout=120)

    def complaints(self, *arguments, given=None):
        done = self.kubectl(*arguments, given=given)
        return done.stderr or ("failed" if done.returncode else "")


@contextmanager
def api_server(folder, host="127.0.0.1"):
    if not any(CRDS.glob("*rayjobs*")):
        pytest.skip("needs the CRDs in $KUBE_CRDS: see docs/kubernetes.md")
    api = ApiServer(folder, host)
    (folder / "tokens").write_text(f"{api.token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [program("etcd"), f"--listen-client-urls={clients}", f"--listen-peer-urls={peers}"]
    etcd += [f"--advertise-client-urls={clients}"]
    server = [program("kube-apiserver"), f"--etcd-servers={clients}", f"--secure-port={api.port}"]
    server += [f"--bind-address={host}", f"--advertise-address={host}", "--cert-dir=."]
    server += ["--endpoint-reconciler-type=none", "--token-auth-file=tokens"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += ["--service-account-issuer=test"]
    server += ["--disable-admission-plugins=ServiceAccount"]  # no controller makes the default one
    with (
        started(etcd, folder / "etcd.log", cwd=folder),
        started(server, folder / "server.log", cwd=folder) as running,
    ):
        try:
            running.until(lambda: "Serving securely" in running.progress)
            running.until(lambda: not api.complaints("get", "--raw=/readyz"))
            assert not api.complaints("create", "-f", CRDS, "-f", ROOT / "k8s/base/namespace.yaml")
            assert not api.complaints("wait", "--for=condition=Established", "crd", "--all")
            yield api
        finally:
            if running.running():
                running.process.kill()  # it would take seconds to drain
