"""Data-parallel training. The workers here are threads, with a real process group between them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gptclf.backends import CPU
from gptclf.classifiers.base import Classifier
from gptclf.errors import LostWorkerError
from gptclf.inference.engine import Engine
from gptclf.progress import SILENT
from gptclf.records.training import Forgetting
from gptclf.store.folder import Folder
from gptclf.training import exits, finetune
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.checkpoints import Checkpoints
from gptclf.training.distributed import ONE_WORKER, WorkerGroup
from tests.support import METHODS, dataset_of, same_weights, toy_rows, train
from tests.training.test_recovery import Killer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def same_start(monkeypatch):
    """Threads share torch's random numbers, which separate processes would not."""
    lock, swap_head = threading.Lock(), finetune.swap_head

    def seeded(*arguments):
        with lock, monkeypatch.context() as patch:
            generator = torch.Generator().manual_seed(0)
            uniform = torch.Tensor.uniform_
            patch.setattr(
                torch.Tensor, "uniform_", lambda *a, **_: uniform(*a, generator=generator)
            )
            return swap_head(*arguments)

    monkeypatch.setattr(finetune, "swap_head", seeded)
    monkeypatch.setattr(Classifier, "dropout", 0.0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def together(size, work):
    store = dist.HashStore()

    def worker(rank):
        return work(WorkerGroup(dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=30))))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(worker, range(size)))


def member(tiny, team, dataset=None, examine=lambda _: None, general=(), **options):
    hooks = examine, general, team
    return train(Engine(tiny, CPU, torch.float32), dataset, hooks=hooks, **options)


@pytest.mark.parametrize("method", [*METHODS, "mixed"])
def test_uneven_shards_give_the_gradients_of_one_worker(tiny, method):
    """With all 142 rows in each batch, three workers must take the very steps that one takes."""
    options = {"dataset": dataset_of(toy_rows()[2:]), "batch_size": 1000, "epochs": 3}
    options |= {"method": method}
    if method == "mixed":
        options |= {"method": "lora", "mix": 0.002, "general": [[5, 6, 7], [9, 8], [1, 2, 3, 4]]}
    alone = member(tiny, ONE_WORKER, **options)
    leader, *others = together(3, lambda team: member(tiny, team, **options))
    assert (leader[1].workers, leader[1].rows % 3) == (3, 1)
    for ours, theirs in zip(leader[1].epochs, alone[1].epochs, strict=True):
        assert ours.train_loss == pytest.approx(theirs.train_loss, abs=1e-4)  # the order of sums
        assert ours.validation_loss == pytest.approx(theirs.validation_loss, abs=2e-3)
    assert leader[2].test.accuracy == alone[2].test.accuracy
    assert all(same_weights(leader, other) for other in others)


def test_a_worker_keeps_the_activations_of_its_own_rows_alone(tiny, monkeypatch):
    kept, fill = {}, ActivationCache.fill

    def counting(work, *arguments):
        fill(work, *arguments)
        kept[work.workers.size, work.workers.rank] = (
            work.stored.features.filled,
            len(work.stored.kv.rows),
        )

    monkeypatch.setattr(ActivationCache, "fill", counting)
    alone, (pair, _) = member(tiny, ONE_WORKER), together(2, lambda team: member(tiny, team))
    assert [kept[2, 0][0], kept[2, 1][0], kept[1, 0][0]] == [81, 81, 162]
    assert kept[2, 0][1] + kept[2, 1][1] == kept[1, 0][1]
    assert pair[2].test.accuracy == pytest.approx(alone[2].test.accuracy, abs=1 / 18)  # one row


@pytest.mark.parametrize("method", ["readout", "last-block"])
def test_a_worker_may_have_no_row_of_a_batch_or_of_a_side(tiny, method):
    rows = toy_rows(4)
    dataset = dataset_of(rows[:9] + rows[10:11], validation=rows[9:10], test=rows[11:])
    options = {"dataset": dataset, "method": method, "batch_size": 3}
    leader, *_ = together(3, lambda team: member(tiny, team, **options))
    assert (leader[2].validation.rows, leader[2].test.rows) == (1, 1)


def test_all_workers_keep_the_checkpoint_that_the_leaders_suite_allows(tiny):
    verdicts = iter(["passed", "failed", "failed"])

    def examine(_):
        return Forgetting(status=next(verdicts), broken=[], drift={})

    options = {"examine": examine, "method": "last-block", "epochs": 3}
    leader, other = together(2, lambda team: member(tiny, team, **options))
    assert (leader[1].chosen_epoch, leader[1].held_back) == (1, True)
    assert same_weights(leader, other)


def test_a_resumed_team_ends_where_an_unbroken_one_does(tiny, tmp_path):
    def work(team, reporter=SILENT):
        saved = Checkpoints(Folder(tmp_path), "run", SILENT)
        return member(tiny, team, reporter=reporter, checkpoints=saved, epochs=3)

    with pytest.raises(KeyboardInterrupt):
        together(2, lambda team: work(team, Killer("Epoch 2/3", 2)))
    resumed, unbroken = together(2, work), together(2, lambda team: member(tiny, team, epochs=3))
    assert resumed[0][1].resumed_at == 5
    # Not pool_head's weights: its rows are drawn from the random numbers that the threads share.
    losses = [[epoch.train_loss for epoch in run[0][1].epochs] for run in (resumed, unbroken)]
    assert losses[0] == losses[1]


def test_workers_at_different_steps_or_without_a_peer_stop():
    with pytest.raises(LostWorkerError, match="different checkpoints"):
        together(2, lambda team: team.require_same_step(team.rank))
    with pytest.raises(LostWorkerError, match="stopped answering"):
        together(2, lambda team: team.is_rank_zero and team.require_same_step(0))


@pytest.mark.parametrize("enough", [0.5, 2])  # with 2, the later exits are tried too
def test_every_worker_ends_with_the_leaders_exits(tiny, monkeypatch, enough):
    monkeypatch.setattr(exits, "ENOUGH_LEAVING", enough)
    rows = toy_rows(each=400)
    dataset = dataset_of(rows[::2], validation=rows[1::2][100:], test=rows[1::2][:100])
    leader, other = together(2, lambda team: member(tiny, team, dataset, max_exit_cost=0.02))
    assert leader[0].spec.exits == other[0].spec.exits != ()
    assert same_weights(leader, other)
