"""How cores are shared out. tests/cluster waits for them on real clusters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptclf.cluster.resources import cpus_for_each


@given(st.lists(st.integers(0, 20), max_size=4), st.integers(1, 8))
def test_workers_get_the_most_cores_that_all_can_have(cores, workers):
    fitting = [each for each in range(1, 21) if sum(own // each for own in cores) >= workers]
    assert cpus_for_each([{"CPU": own} for own in cores], workers, 0) == max(fitting, default=0)


@pytest.mark.parametrize(("workers", "expected"), [(1, 8), (2, 2), (3, 2), (4, 0)])
def test_a_worker_with_a_gpu_takes_that_gpus_share_of_the_cores(workers, expected):
    nodes = [{"CPU": 64}, {"CPU": 4, "GPU": 2}, {"CPU": 8, "GPU": 1}, {"GPU": 1}]
    assert cpus_for_each(nodes, workers, 1) == expected
