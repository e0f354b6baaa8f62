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
def job(job, bucket):
    return job | {"store": bucket}
