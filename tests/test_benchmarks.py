import json
from importlib import import_module
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers

from gptclf.backends import CPU
from tests.support import METHODS, ROOT, toy_rows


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
    run = {"base": "a<b", "method": "readout", "data": "rows.csv", "lengths": "mixed", "texts": 9}
    run |= {"single_texts": 3, "mean_tokens": 5, "threads": 2, "peaks": {}, "versions": {}}
    saved = json.dumps(run | {"engines": engines})
    return script("inference.results").Results.model_validate_json(saved)


def test_gpu_script_runs_on_the_cpu(script, capsys):
    assert script("gpu").main(["--device", "cpu", "--tiny", "--peers", "eager"]) == 0
    printed = capsys.readouterr().out
    assert all(f"{method}: trained on the device" in printed for method in METHODS)
    assert printed.count("; eager ") == 5


def test_a_peers_sorted_batches_agree_with_plain_transformers(script, family_folder):
    peers = script("inference.peers")
    runtime = script("inference.body").Transformers(family_folder, torch.float32, CPU)
    peer = peers.Peer(runtime, peers.load_tokenizer(family_folder, 16), [48])
    texts = [row.text for row in toy_rows(each=4)]
    plain = transformers.AutoModel.from_pretrained(family_folder).requires_grad_(False)
    tokens = peers.encode(peer.tokenizer, texts)
    alone = torch.stack([plain(torch.tensor([ids])).last_hidden_state[0, -1] for ids in tokens])
    assert np.allclose(peer.features(texts), alone.numpy(), atol=1e-4)  # the order of sums


def test_a_speed_counts_only_at_equal_accuracy(results):
    printed = "\n".join(results.lines())
    assert "2.50x openvino-bf16 in bulk, 1.00x alone: 2x met, 1.5x MISSED" in printed
    assert "5.00x onnx-fp32 in bulk, 1.00x alone: does NOT count" in printed
    assert "0.50x onnx-int8 in bulk, 1.00x alone: no target" in printed


def test_bars_are_in_proportion_and_mark_lost_accuracy(script, results):
    shapes = ElementTree.fromstring(script("chart").draw(results)).findall("{*}rect")
    fastest, ours = shapes[1:3]
    assert (fastest.get("class"), ours.get("class")) == ("peer lossy", "ours")
    assert float(fastest.get("width")) == 2 * float(ours.get("width"))
