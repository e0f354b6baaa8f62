import json
import shutil

import pytest
import torch

from gptclf import process
from gptclf.backends import CPU
from gptclf.backends.base import Backend
from gptclf.classifiers.base import Classifier
from gptclf.errors import NoMemoryError
from gptclf.job import run, run_finetune, run_prepare
from gptclf.model.config import parse_config
from gptclf.records.config import RunConfig
from gptclf.training import loop
from gptclf.training.finetune import RANK
from gptclf.training.memory import memory_needed, trained_weights
from tests.support import (
    EIGHT_BILLION,
    METHODS,
    Listener,
    dataset_of,
    random_classifier,
    toy_rows,
    train,
)


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_looked_for(
    job, tmp_path, monkeypatch
):
    monkeypatch.setattr(Backend, "free_memory", lambda self: 24 * 10**9)
    folder = shutil.copytree(
        job["base"], tmp_path / "large", ignore=lambda *_: ["model.safetensors"]
    )
    (folder / "config.json").write_text(json.dumps(EIGHT_BILLION))
    wanted = (
        r"needs about 1\d\d\.\d GB .* has 24.0 GB free. .* weights are 16.1 GB .*--method readout"
    )
    with pytest.raises(NoMemoryError, match=wanted):
        run(RunConfig(**job | {"base": str(folder), "method": "full"}))


@pytest.mark.slow
def test_a_stage_says_what_it_needs_where_it_trains(job, monkeypatch):
    store, version, *_ = run_prepare(RunConfig(**job), preparing := Listener())
    with monkeypatch.context() as patch:
        patch.setattr(Backend, "free_memory", lambda self: 10**6)
        with pytest.raises(NoMemoryError, match="this run needs"):
            run_finetune(store, version, None)
    run_finetune(store, version, None, training := Listener())
    assert ["needs about" in one.said for one in (preparing, training)] == [False, True]


@pytest.mark.parametrize(("method", "most"), [("readout", 20e9), ("lora", 22e9)])
def test_adapters_on_an_8b_base_need_little_more_than_its_weights(method, most):
    model, dataset = parse_config(EIGHT_BILLION), dataset_of(toy_rows())
    assert 16e9 < sum(memory_needed(model, 2, RunConfig(method=method), dataset, CPU)) < most


@pytest.mark.parametrize("method", METHODS)
def test_the_trained_matrices_are_counted_right(family, method):
    named = random_classifier(family.base, method).named_parameters()
    count = sum(
        p.numel() for n, p in named if n.startswith(("blocks", "adapters")) and p.dim() == 2
    )
    assert trained_weights(family.base.model.config, method, RANK) == count


@pytest.mark.parametrize("method", ["readout", "lora"])
def test_a_step_that_would_outgrow_the_budget_is_split_and_learns_the_same(
    engine, monkeypatch, method
):
    monkeypatch.setattr(Classifier, "dropout", 0.0)
    sizes, real = [], loop.Loop._micro_step
    monkeypatch.setattr(loop.Loop, "_micro_step", lambda *a: sizes.append(len(a[1])) or real(*a))
    whole = train(engine, method=method, epochs=1)
    largest = max(sizes)
    sizes.clear()
    budget = 100 * loop.step_bytes(engine.base.model.config, method, torch.float32)
    monkeypatch.setattr(Backend, "activation_budget", lambda self: budget)
    (ours,), (theirs,) = train(engine, method=method, epochs=1)[1].epochs, whole[1].epochs
    assert ours.train_loss == pytest.approx(theirs.train_loss, abs=1e-4)  # the order of sums
    assert max(sizes) < largest


@pytest.mark.parametrize(("limit", "is_limited"), [("5000", True), ("max", False)])
def test_a_containers_limit_counts_but_its_page_cache_does_not(
    tmp_path, monkeypatch, limit, is_limited
):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    monkeypatch.setattr(process, "CGROUP", tmp_path)
    assert (process.available_memory() == 3500) == is_limited
