import tempfile

import pytest

from tests.cluster.nodes import Nodes


@pytest.fixture(scope="package")
def nodes(tmp_path_factory, s3):
    """Two nodes of one core each, with token auth."""
    logs = tmp_path_factory.mktemp("nodes")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Nodes(folder, logs) as cluster:
        cluster.enter_context(cluster.node("--num-cpus=1"))
        yield cluster


@pytest.fixture
def job(job, request):
    """Nodes share a store on S3. Other tests keep the folder."""
    if {"nodes", "autoscaling"}.isdisjoint(request.fixturenames):
        return job
    return job | {"store": request.getfixturevalue("bucket")}
