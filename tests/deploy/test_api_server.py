"""The manifests on a real kube-apiserver, with KubeRay's and the Prometheus Operator's schemas."""

import os
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.manifests import CLUSTERS, VARIANTS, cluster, container, render, spec, templates
from tests.processes import started
from tests.support import ROOT, free_port, program

CRDS = Path(os.environ.get("KUBE_CRDS") or ROOT.parent / "shared/crds")


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """Gives the server's complaints about some objects, which it does not keep."""
    if not any(CRDS.glob("*rayjobs*")):
        pytest.skip("needs the CRDs in $KUBE_CRDS: see docs/kubernetes.md")
    folder, token, port = tmp_path_factory.mktemp("kube"), secrets.token_hex(16), free_port()
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [program("etcd"), f"--listen-client-urls={clients}", f"--listen-peer-urls={peers}"]
    etcd += [f"--advertise-client-urls={clients}"]
    server = [program("kube-apiserver"), f"--etcd-servers={clients}", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=."]
    server += ["--endpoint-reconciler-type=none", "--token-auth-file=tokens"]
    server += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    server += ["--service-account-issuer=test"]
    server += ["--disable-admission-plugins=ServiceAccount"]  # no controller makes the default one
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    client += ["--certificate-authority=apiserver.crt", f"--kubeconfig={os.devnull}"]

    def kubectl(*arguments, given=None):
        options = {"input": given, "cwd": folder, "capture_output": True, "text": True}
        done = subprocess.run([*client, *arguments], timeout=60, **options)
        return done.stderr or ("failed" if done.returncode else "")

    def dry_run(objects):
        options = ["--server-side", "--dry-run=server", "--validate=strict"]
        return kubectl("apply", *options, "-f", "-", given=yaml.safe_dump_all(objects))

    with (
        started(etcd, folder / "etcd.log", cwd=folder),
        started(server, folder / "server.log", cwd=folder) as running,
    ):
        running.until(lambda: "Serving securely" in running.progress)
        running.until(lambda: not kubectl("get", "--raw=/readyz"))
        assert not kubectl("create", "-f", CRDS, "-f", ROOT / "k8s/base/namespace.yaml")
        assert not kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield dry_run
        running.process.kill()  # it would take seconds to drain


def pods(objects):
    """With the autoscaler's container, which KubeRay adds to each head."""
    found = templates(objects)
    for kind in CLUSTERS:
        options = cluster(objects, kind)["autoscalerOptions"]
        added = {"name": "autoscaler", "image": "gptclf"}
        added["securityContext"] = options.get("securityContext")
        found[f"{kind.lower()}-head"]["spec"]["containers"].append(added)
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | {"name": name, "namespace": "gptclf"},
            "spec": template["spec"],
        }
        for name, template in found.items()
    ]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_server_accepts_the_manifests_and_their_pods_without_a_warning(apply, variant):
    assert apply(render(variant) + pods(render(variant))) == ""


def test_the_server_refuses_a_misspelt_field(apply):
    objects = render("cpu")
    spec(objects, "RayJob")["backofLimit"] = 0
    assert "backofLimit" in apply(objects)


def test_the_namespace_refuses_pods_that_are_not_restricted(apply):
    objects = render("cpu")
    del container(objects, "submitter")["securityContext"]
    del cluster(objects, "RayService")["autoscalerOptions"]["securityContext"]
    complaints = apply(pods(objects))
    assert complaints.count('violates PodSecurity "restricted') == 2
