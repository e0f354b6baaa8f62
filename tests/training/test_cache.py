import shutil
import tempfile
from types import SimpleNamespace

import pytest
import torch

from gptclf.backends import CPU
from gptclf.backends.base import Backend
from gptclf.errors import GptclfError
from gptclf.inference.engine import Engine
from gptclf.training import activation_cache as cache
from gptclf.training import finetune
from gptclf.training.activation_cache import DiskStorage
from tests.support import METHODS, Listener, same_weights, train

KEEPING = METHODS[:3]


@pytest.fixture
def passed(monkeypatch):
    """Every text that goes through the backbone for training."""
    texts, real = [], cache.compute_activations

    def counting(backbone, own, needs):
        texts.extend(own if needs.depth else [])
        return real(backbone, own, needs)

    monkeypatch.setattr(cache, "compute_activations", counting)
    return texts


def mount(monkeypatch, kind):
    mounts = [SimpleNamespace(mountpoint="/", fstype=kind)]
    monkeypatch.setattr(cache.psutil, "disk_partitions", lambda all: mounts)


@pytest.mark.parametrize("method", KEEPING)
@pytest.mark.parametrize("epochs", [1, 3])
def test_each_text_passes_through_the_base_about_once(engine, passed, method, epochs):
    train(engine, method=method, epochs=epochs)
    # Training and validation rows, and a probe for the shapes. Validation may go again.
    folding = (144 + 18) * (method == "last-block")  # at most 256 rows, and validation
    assert 144 + 18 + 1 <= len(passed) <= 144 + 18 + 1 + (2 * 18 + folding) * (epochs == 1)


@pytest.mark.parametrize("method", KEEPING)
def test_spilling_gives_the_same_weights_and_leaves_no_file(tiny, monkeypatch, tmp_path, method):
    engine, listener = Engine(tiny, CPU), Listener()
    in_memory = train(engine, method=method)
    monkeypatch.setattr(Backend, "activation_budget", lambda self: 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    mount(monkeypatch, "ext4")
    assert same_weights(in_memory, train(engine, reporter=listener, method=method))
    assert f"activations in {tmp_path}" in listener.said
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("kind", "free"), [("ext4", 1000), ("tmpfs", 10**12)])
def test_with_no_room_on_a_real_disk_the_work_is_repeated(engine, monkeypatch, kind, free):
    in_memory, listener = train(engine, method="last-block")[1], Listener()
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr(Backend, "activation_budget", lambda self: 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    mount(monkeypatch, kind)
    repeated = train(engine, reporter=listener, method="last-block")[1]
    assert "Set TMPDIR" in listener.said
    # Other batch shapes sum in another order.
    expected = pytest.approx(in_memory.epochs[-1].validation_loss, abs=1e-3)
    assert repeated.epochs[-1].validation_loss == expected


def test_a_disk_that_fills_up_is_named(monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        storage = DiskStorage(
            torch.zeros(1, 4), SimpleNamespace(enter_context=lambda f: f.close() or full)
        )
        with pytest.raises(GptclfError, match="No space left"):
            storage.append(torch.zeros(2, 4))


def test_the_pooled_head_is_fitted_on_a_bounded_sample(engine, monkeypatch):
    sizes, real = [], finetune.fit_linear_head
    monkeypatch.setattr(finetune, "MAX_POOLED", 50)
    monkeypatch.setattr(
        finetune, "fit_linear_head", lambda *a: sizes.append(len(a[1].inputs)) or real(*a)
    )
    assert train(engine, epochs=1)[2].test.accuracy > 0.8
    assert sizes == [50]
