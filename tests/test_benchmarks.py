import json
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers

from gptclf.backends import CPU
from tests.support import ROOT, random_classifier, toy_rows, with_exits

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module


@pytest.fixture
def results(script):
    def engine(name, precision, accuracy, rate):
        rest = {"agreement": 1, "share_of_peak": None, "cold_start": 1, "memory": 1, "settings": {}}
        own = {"name": name, "ours": name == "gptclf", "precision": precision}
        return own | rest | {"accuracy": accuracy, "bulk": rate, "single": 10}

    engines = [
        engine("gptclf", "int8", 0.897, 250),
        engine("openvino-bf16", "bf16", 0.9, 100),
        engine("onnx-fp32", "fp32", 0.91, 50),
        engine("onnx-int8", "int8", 0.8, 500),
    ]
    run = {"base": "gpt2", "method": "readout", "data": "rows.csv", "texts": 9}
    run |= {"single_texts": 3, "mean_tokens": 5, "threads": 2, "peaks": {}, "versions": {}}
    saved = json.dumps(run | {"engines": engines})
    return script("inference.results").Results.model_validate_json(saved)


def test_gpu_script_runs_on_the_cpu(script, capsys, monkeypatch):
    monkeypatch.setenv("GPTCLF_TUNED_CUDA", "0")  # so that what the script sets is undone
    script("gpu").main(["--device", "cpu", "--shape", "tiny", "--rows", "40"])
    assert sum("; eager " in line for line in capsys.readouterr().out.splitlines()) == 7


@pytest.mark.parametrize("family_folder", ["gpt2", "llama3", "qwen3", "phi3"], indirect=True)
def test_a_peers_sorted_batches_agree_with_plain_transformers(script, family_folder):
    peers = script("inference.peers")
    runtime = script("inference.body").Transformers(family_folder, torch.float32, CPU)
    peer = peers.Peer(runtime, peers.load_tokenizer(family_folder, 16), [48])
    texts = [row.text for row in toy_rows(each=4)]
    plain = transformers.AutoModel.from_pretrained(
        family_folder, dtype=torch.float32
    ).requires_grad_(False)
    tokens = peers.encode(peer.tokenizer, texts)
    alone = torch.stack([plain(torch.tensor([ids])).last_hidden_state[0, -1] for ids in tokens])
    assert np.allclose(peer.features(texts), alone.numpy(), atol=1e-4)  # the order of sums


def test_a_ratio_says_when_the_accuracies_differ(results):
    lines = list(results.lines())
    assert "  2.50x openvino-bf16 in bulk, 1.00x alone" in lines
    assert "  5.00x onnx-fp32 in bulk, 1.00x alone, but this peer is more accurate" in lines
    assert "  0.50x onnx-int8 in bulk, 1.00x alone, but this peer loses accuracy" in lines


def test_exits_script_counts_answers_lost_gained_and_confident(script):
    exits = script("exits")
    served = torch.tensor([[0.95, 0.05], [0.05, 0.95], [0.4, 0.6], [0.99, 0.01], [0.7, 0.3]])
    whole = torch.tensor([[0.95, 0.05], [0.6, 0.4], [0.8, 0.2], [0.3, 0.7], [0.7, 0.3]])
    probs = exits.Probabilities(served, whole)
    assert exits.describe_accuracy(probs, torch.zeros(5)) == (
        "  accuracy 60.00% with exits, 80.00% without; "
        "exits turn 2 from right to wrong and 1 from wrong to right"
    )
    assert exits.describe_confidence(probs).endswith("0.9: 60.0% with exits, 20.0% without")


def test_exits_script_compares_a_classifier_with_its_twin_without_exits(script, engine):
    texts = [row.text for row in toy_rows(each=15)]
    plain = random_classifier(engine.base, "readout")
    exiting = with_exits(engine, random_classifier(engine.base, "readout"))
    tokens = [engine.encode(plain, text).tokens for text in texts]
    probs = script("exits").classify(engine, exiting, texts)
    assert torch.allclose(probs.with_exits, engine.classify(exiting, tokens), atol=1e-4)
    assert torch.allclose(probs.without_exits, engine.classify(plain, tokens), atol=1e-4)
    assert not torch.allclose(probs.with_exits, probs.without_exits, atol=1e-2)
