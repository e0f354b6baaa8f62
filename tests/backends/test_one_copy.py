"""Whole jobs on a simulated GPU, which counts bytes and refuses tensors that were left behind."""

import json
from pathlib import Path

import pytest
import torch

from gptclf.backends import CPU
from gptclf.backends.cuda import SplitLinear
from gptclf.errors import NoMemoryError
from gptclf.gate.baseline import NEAR_TIE
from gptclf.inference import engine as engine_module
from gptclf.inference import kv_pool
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import load_classifier, load_for_inference, stored_base
from gptclf.job import run
from gptclf.model import checkpoint
from gptclf.model.checkpoint import load_base
from gptclf.records.config import RunConfig
from tests.simulated_device import DEVICE, OnDevice, simulated_device
from tests.support import (
    EIGHT_BILLION,
    SAVED_AS,
    Listener,
    finish,
    save_rows,
    save_suite_passed_by,
    save_tiny_gpt,
    toy_rows,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def as_for_a_large_base(monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_COPIED_SIZE", 0)
    monkeypatch.setattr(kv_pool, "FIRST_BYTES", 0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A bf16 base whose weights outweigh a few texts' activations, as those of 8B do."""
    shape = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 4}
    folder = save_tiny_gpt(tmp_path_factory.mktemp("wide"), family="mistral", head_dim=16, **shape)
    engine = Engine(load_base(folder), CPU)
    suite = save_suite_passed_by(engine, tmp_path_factory.mktemp("suite"))
    return {"base": str(folder), "suite": suite}, 2 * engine.base.model.config.size


@pytest.mark.filterwarnings("ignore:.*meta parameter")  # which does have values here
@pytest.mark.parametrize("method", ["readout", "lora"])
def test_training_the_gate_and_serving_hold_the_base_once(job, wide, tmp_path, method):
    """A second copy in bf16 would make it twice the weights, and one in fp32 three times."""
    settings, weights = wide
    job |= settings | {"data": save_rows(tmp_path / "few.csv", toy_rows(10)), "device": "auto"}
    job |= {"method": method, "rank": 2, "epochs": 1, "batch_size": 8, "on_forgetting": "route"}
    with simulated_device() as memory:
        outcome = run(RunConfig(**job))
        assert (outcome.report.device, outcome.report.serving.status) == (
            "CUDA (simulated)",
            "passed",
        )
        assert memory.now < 0.01 * weights

        engine = Engine(stored_base(outcome.store, outcome.manifest.base, DEVICE), DEVICE)
        classifier = load_for_inference(outcome.version, outcome.manifest, engine)
        for served in (engine, engine.at("fp32")):
            assert finish(served, Generation(engine.base.tokenizer, [1, 2], 3)).done
            served.backbone  # noqa: B018
        assert engine.logits([(classifier, [0, 5, 6])])[0].isfinite().all()
        assert weights < memory.now <= memory.peak < 1.5 * weights


def test_a_base_that_the_device_cannot_hold_is_refused_before_it_is_read(wide):
    settings, weights = wide
    with simulated_device(weights // 2) as memory, pytest.raises(NoMemoryError, match="the base"):
        load_base(Path(settings["base"]), DEVICE)
    assert memory.peak == 0


def test_the_simulated_device_refuses_a_tensor_that_was_left_on_the_host():
    with simulated_device(), pytest.raises(AssertionError):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_gpus_arithmetic_for_16_bit_weights_gives_the_cpus_logits(tmp_path, name):
    def logits(device):
        engine, seen = Engine(load_base(tmp_path, device), device), []
        generation = Generation(engine.base.tokenizer, list(range(3, 40)), 5)
        generation.choose = lambda row: seen.append(row) or 7
        finish(engine, generation)
        return torch.stack(seen), type(engine.generator.out_head)

    save_tiny_gpt(tmp_path, family=name)
    with simulated_device():
        found, kind = logits(DEVICE)
    assert kind is SplitLinear
    torch.testing.assert_close(found, logits(CPU)[0], atol=NEAR_TIE / 10, rtol=0)


def test_activations_beyond_the_range_of_fp16_survive_the_split():
    weight, x = torch.randn(8, 16).half(), torch.randn(3, 16) * torch.tensor([[1e7], [1e-7], [0]])
    with simulated_device():
        found = SplitLinear(weight.to(DEVICE), None, None, torch.float32)(x.to(DEVICE)).cpu()
    torch.testing.assert_close(found, x @ weight.float().T, atol=0, rtol=1e-3)


@pytest.mark.cluster
@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize(("method", "card"), [("readout", 24e9), ("lora", 40e9)])
def test_8b_is_trained_gated_and_served_on_one_card(job, tmp_path, monkeypatch, method, card):
    """Its texts are as long as the default allows. A gigabyte is left for CUDA's own use."""
    monkeypatch.undo()
    folder = save_tiny_gpt(tmp_path / "8b", family="llama")
    (folder / "config.json").write_text(json.dumps(EIGHT_BILLION))
    monkeypatch.setattr(checkpoint, "saved_itemsize", lambda folder: 2)
    monkeypatch.setattr("gptclf.training.memory.saved_itemsize", lambda folder: 2)
    monkeypatch.setattr(checkpoint, "hash_tensor", lambda tensor: (list(tensor.shape), ""))

    def read(folder, config, saved, name, shape):
        if len(shape) == 1:
            return torch.ones(shape)
        return OnDevice(torch.empty(shape, dtype=torch.bfloat16, device="meta"))

    monkeypatch.setattr(checkpoint, "_read", read)
    rows = [row._replace(text=f"{n} {row.text * 60}") for n, row in enumerate(toy_rows(30))]
    job |= {"base": str(folder), "data": save_rows(tmp_path / "long.csv", rows)}
    with simulated_device(int(card - 1e9), hollow=True) as memory:
        outcome = run(
            RunConfig(**job | {"method": method, "device": "auto"}), None, said := Listener()
        )
        trained = memory.peak
        assert (outcome.report.serving.status, "Out of GPU memory" in said.said) == (
            "passed",
            False,
        )
        assert (outcome.report.forgetting.status == "weights untouched") == (method == "readout")

        memory.peak, engine = (
            0,
            Engine(stored_base(outcome.store, outcome.manifest.base, DEVICE), DEVICE),
        )
        classifier = load_classifier(outcome.version, outcome.manifest, engine.base)
        classifier.for_inference(DEVICE, engine.dtype)
        chats = [Generation(engine.base.tokenizer, [n] * 4000, 99) for n in range(16)]
        for chat in chats:
            chat.choose = lambda logits: 7
        pool = engine.runner.pool
        while pool.used_bytes < 0.85 * pool.budget:
            engine.step(chats, engine.backend.prompt_tokens_per_step)
        engine.logits([(classifier, [n] * 256) for n in range(16)])
        assert memory.peak < card - 1e9
        print(f"\n{method}: {trained / 1e9:.1f} GB, and served {memory.peak / 1e9:.1f} GB")
