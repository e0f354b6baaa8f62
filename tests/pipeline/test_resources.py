import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptclf.errors import GptclfError, InputError
from gptclf.pipeline import resources
from gptclf.pipeline.resources import Room, cpus_for_each, find_room
from tests.support import Listener


@given(st.lists(st.integers(0, 20), max_size=4), st.integers(1, 8))
def test_workers_get_the_most_cores_that_all_can_have(cores, workers):
    fitting = [each for each in range(1, 21) if sum(own // each for own in cores) >= workers]
    assert cpus_for_each([{"CPU": own} for own in cores], workers, 0) == max(fitting, default=0)


@pytest.mark.parametrize(("workers", "expected"), [(1, 8), (2, 2), (3, 2), (4, 0)])
def test_a_worker_with_a_gpu_takes_that_gpus_share_of_the_cores(workers, expected):
    nodes = [{"CPU": 64}, {"CPU": 4, "GPU": 2}, {"CPU": 8, "GPU": 1}, {"GPU": 1}]
    assert cpus_for_each(nodes, workers, 1) == expected


@pytest.fixture
def cluster(monkeypatch):
    """Its head has 4 free cores. `most` is what its autoscaler could add."""
    most, nodes = {}, {"head": {"CPU": 4}}
    monkeypatch.setattr(resources.state, "total_resources_per_node", lambda: {"head": {"CPU": 4}})
    monkeypatch.setattr(resources.state, "available_resources_per_node", lambda: nodes)
    monkeypatch.setattr(
        resources.state.state, "get_max_resources_from_cluster_config", lambda: most
    )
    for name in ("USUAL_GPU_WAIT", "CPU_WAIT", "_SECONDS_TO_FREE"):
        monkeypatch.setattr(resources, name, 0)
    return most, nodes


def test_a_gpu_is_waited_for_only_where_one_can_come(cluster):
    listener = Listener()
    assert find_room("auto", reporter=listener) == Room(4, 0)
    cluster[0]["GPU"] = 1
    assert find_room("auto", reporter=listener) == Room(4, 0)
    assert listener.said.splitlines() == [
        "Falling back to the CPU: Ray does not have a GPU",
        "Falling back to the CPU: a GPU did not come in 0 s",
    ]


def test_cores_that_cannot_come_or_do_not_are_an_error(cluster):
    with pytest.raises(InputError, match="do not have 5 cores"):
        find_room("cpu", 5)
    cluster[1].clear()
    with pytest.raises(GptclfError, match="a core free within 0 s"):
        find_room("cpu")
