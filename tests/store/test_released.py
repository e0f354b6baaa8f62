"""Stores as a release wrote them. Never regenerate one: later code must go on reading it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from gptclf.backends import CPU
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_classifier
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages.gate import gate_version
from gptclf.store.live import promote
from gptclf.store.store import Store

RELEASED = sorted(Path(__file__).with_name("released").iterdir())


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_released_store_opens_answers_as_it_did_and_can_be_gated_again(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_bytes())
    store = Store.open(shutil.copytree(folder, tmp_path / "store"))
    catalog = Catalog(store, find_default_base(store, None), CPU)
    assert catalog.classifiers.keys() == expected["probs"].keys()
    for name, served in catalog.classifiers.items():
        engine = Engine(served.engine.base, CPU, torch.float32)
        version = store.version(name)
        classifier = load_classifier(version, version.manifest(), engine.base)
        texts = [engine.encode(classifier, text).tokens for text in expected["texts"]]
        probs = engine.classify(classifier, texts).flatten().tolist()
        assert probs == pytest.approx(expected["probs"][name], abs=1e-4)  # the order of sums
        as_served = served.engine.classify(served.classifier, texts).flatten().tolist()
        assert as_served == pytest.approx(probs, abs=0.05)  # perhaps in bf16
        if name in expected.get("int8", {}):
            assert "int8" in version.latest_report().precisions
            if served.precision == "int8":  # where a rounding that tips over moves it a little
                assert as_served == pytest.approx(expected["int8"][name], abs=0.01)
        assert bool(version.assignments().splits()) == (name != "few-shot")  # which holds none out
        promote(store, version)
        report = gate_version(store, version)
        assert report.passed or report.waivable  # some are no better than guessing
        promote(store, version, "as before")
