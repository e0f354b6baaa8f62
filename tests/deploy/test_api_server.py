"""The manifests on a real kube-apiserver, with KubeRay's and the Prometheus Operator's schemas."""

import pytest
import yaml

from tests.deploy import kuberay
from tests.deploy.api_server import api_server
from tests.deploy.manifests import CLUSTERS, VARIANTS, cluster, container, render, spec, templates

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """Gives the server's complaints about some objects, which it does not keep."""

    def dry_run(objects):
        options = ["--server-side", "--dry-run=server", "--validate=strict"]
        return api.complaints("apply", *options, "-f", "-", given=yaml.safe_dump_all(objects))

    with api_server(tmp_path_factory.mktemp("kube")) as api:
        yield dry_run


def pods(objects):
    """With the containers that KubeRay adds."""
    found = [kuberay.pod("exporter", templates(objects)["exporter"]), kuberay.submitter(objects)]
    for kind in CLUSTERS:
        groups = cluster(objects, kind)["workerGroupSpecs"]
        found.append(kuberay.head(objects, kind))
        found += [kuberay.worker(objects, kind, group) for group in groups]
    return found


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
