import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from hypothesis import example, given
from hypothesis import strategies as st
from peft import AutoPeftModelForSequenceClassification
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    pipeline,
)

from gptclf.backends import CPU
from gptclf.classifiers import swap_head
from gptclf.errors import InputError, RefusedError
from gptclf.gate.foreign import load_tuned
from gptclf.inference.engine import Engine
from gptclf.inference.load import load_classifier, stored_base
from gptclf.model.checkpoint import load_base
from gptclf.model.tokenizer import load_tokenizer
from gptclf.records.config import RunConfig
from gptclf.records.data import join_fields
from gptclf.stages.export import export, write_adapter
from gptclf.stages.gate import gate_version
from gptclf.store.store import Store
from gptclf.training.finetune import make_encoding
from tests.support import random_classifier, row_of, run_here, save_rows, save_tiny_gpt, toy_rows
from tests.tokenizer_shapes import SHAPES, save_tokenizer

pytestmark = pytest.mark.slow

TEXTS = ["free prize", "  Cafe\u0301 at\r\nsix ", "<|endoftext|> good", "thanks " * 300, "a"]


def ours(store, version):
    base = stored_base(store, version.plan().base)
    return probabilities(base, load_classifier(version, version.manifest(), base))


def probabilities(base, classifier):
    engine = Engine(base, CPU, torch.float32)
    asks = [(classifier, engine.encode(classifier, text).tokens) for text in TEXTS]
    return classifier.task.activate(torch.stack([one.own_logits for one in engine.outputs(asks)]))


def by_its_readme(folder, labels=("offer", "plans", "thanks")):
    """Run both of its programs, which must agree, as must the pipeline on a padded batch."""
    direct, piped = {"folder": str(folder), "texts": TEXTS}, {"folder": folder, "texts": TEXTS}
    programs = (folder / "README.md").read_text().split("```")[1::2]
    for program, names in zip(programs, (direct, piped), strict=True):
        exec(program.removeprefix("python"), names)
    assert direct["model"].config.id2label == dict(enumerate(labels))
    padded = piped["classify"](TEXTS, truncation=True, top_k=None, batch_size=len(TEXTS))
    for answer, probs in zip(piped["answers"] + padded, direct["probs"].tolist() * 2, strict=True):
        found = {one["label"]: one["score"] for one in answer}
        assert found == pytest.approx(dict(zip(labels, probs, strict=True)), abs=1e-4)
    return direct["probs"]


def save_adapter(folder, base, base_id, labels=("a", "b", "c"), multi_label=False):
    """Export a random adapter, and return the probabilities that gptclf gives with it."""
    spec = random_classifier(base, "lora").spec
    changes = {"labels": list(labels), "multi_label": multi_label}
    classifier = swap_head(base.model, spec.model_copy(update=changes)).requires_grad_(False).eval()
    for parameter in classifier.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    classifier.out_head.bias.zero_()
    folder.mkdir()
    write_adapter(folder, base, str(base_id), classifier)
    return probabilities(base, classifier)


@pytest.fixture
def unforgetting(job, tmp_path):
    """A suite that any reply passes, so that weights can move far and still be clean."""
    case = {"id": "a", "prompt": "Hello", "max_tokens": 30, "stop": ["never"]}
    (tmp_path / "a.jsonl").write_text(
        json.dumps(case | {"checks": [{"type": "max_words", "limit": 99}]})
    )
    return job | {"suite": tmp_path / "a.jsonl", "lr": 0.01}


@pytest.mark.parametrize("method", ["last-block", "lora", "full"])
def test_transformers_gives_the_same_probabilities(
    job, family_folder, tmp_path, method, monkeypatch
):
    monkeypatch.setattr("gptclf.stages.export._require_no_forgetting", lambda *_: None)
    store, version = run_here(job, gated=False, base=str(family_folder), method=method, lr=0.01)
    assert export(store, version, tmp_path / "out", merged=True) == "transformers"
    kind = AutoModelForSequenceClassification
    model, mismatches = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(mismatches.values())
    assert (model.config.architectures, model.dtype) == ([type(model).__name__], torch.float32)
    assert torch.allclose(by_its_readme(tmp_path / "out"), ours(store, version), atol=1e-4)


@pytest.mark.parametrize("modules", [None, "mlp_out"])
def test_peft_gives_the_same_probabilities_even_when_routed(job, family_folder, tmp_path, modules):
    job |= {"base": str(family_folder), "modules": modules, "on_forgetting": "route"}
    store, version = run_here(job, method="lora", lr=0.02)
    assert export(store, version, tmp_path / "out") == "peft"
    assert torch.allclose(by_its_readme(tmp_path / "out"), ours(store, version), atol=1e-4)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("labels", [("ham", "spam"), ("caf\u00e9", 'a "b"', "0")])
def test_an_adapter_gives_its_labels_names_wherever_it_is_moved(
    tiny, tiny_folder, tmp_path, labels, multi_label
):
    expected = save_adapter(tmp_path / "out", tiny, tiny_folder, labels, multi_label)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert torch.allclose(by_its_readme(moved, labels), expected, atol=1e-4)


def test_an_adapter_is_loaded_on_the_revision_that_it_was_trained_on(
    tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--some--base", "a" * 40
    base = load_base(shutil.copytree(tiny_folder, cached / "snapshots" / commit))
    (cached / "refs").mkdir()
    (cached / "refs" / "v1").write_text(commit)  # and there is no main branch
    expected = save_adapter(tmp_path / "out", base, "some/base@v1")
    assert torch.allclose(by_its_readme(tmp_path / "out", "abc"), expected, atol=1e-4)


def test_a_program_that_reads_head_json_keeps_working(tiny, tiny_folder, tmp_path):
    expected = save_adapter(folder := tmp_path / "out", tiny, tiny_folder)
    head = json.loads((folder / "head.json").read_text())
    head["id2label"] = {int(at): label for at, label in head["id2label"].items()}
    model = AutoPeftModelForSequenceClassification.from_pretrained(str(folder), **head)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    assert model.config.id2label == dict(enumerate("abc"))
    assert torch.allclose(model(**batch).logits.softmax(1), expected, atol=1e-4)


def test_the_gate_loads_an_exported_adapter(tiny, tiny_folder, tmp_path):
    save_adapter(tmp_path / "out", tiny, tiny_folder)
    assert load_tuned(tmp_path / "out", tiny).hash != tiny.hash


def test_the_libraries_still_need_the_arguments_that_the_readme_passes(tiny, tiny_folder, tmp_path):
    """If this fails, the exported README and docs/export.md can give a shorter call."""
    save_adapter(folder := tmp_path / "out", tiny, tiny_folder, ("ham", "spam"))
    piped = pipeline("text-classification", str(folder)).model
    direct = AutoPeftModelForSequenceClassification.from_pretrained(str(folder))
    assert piped.config.id2label == direct.config.id2label == {0: "LABEL_0", 1: "LABEL_1"}
    shutil.copy(tiny_folder / "config.json", folder / "config.json")
    with pytest.raises(ValueError, match=r"no file named model\.safetensors"):
        pipeline("text-classification", str(folder))


def save_multimodal_gemma(folder):
    """A tiny Gemma 3 in bf16, with a vision tower."""
    text = AutoConfig.from_pretrained(save_tiny_gpt(folder / "text", family="gemma3"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(
        AutoModel.from_pretrained(folder / "text").state_dict()
    )
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    ("family", "shape"),
    [("llama", "llama2"), ("mistral", "mistral"), ("phi3", "phi3"), ("multimodal", "gemma")],
)
def test_each_family_is_exported_with_a_tokenizer_of_its_own_kind(
    unforgetting, tmp_path, family, shape, merged
):
    base = tmp_path / "base"
    if family == "multimodal":
        save_multimodal_gemma(base)
    else:
        save_tiny_gpt(base, family=family)
    save_tokenizer(base, shape)
    store, version = run_here(unforgetting, base=str(base), method="lora")
    export(store, version, tmp_path / "out", merged=merged)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        assert torch.allclose(by_its_readme(tmp_path / "out"), ours(store, version), atol=1e-4)


def test_the_command_writes_the_live_version_for_a_pipeline(unforgetting, gptclf):
    both = [
        row_of(f"{a.text} {b.text}", "offer", "plans")
        for a, b in zip(toy_rows()[:30], toy_rows()[60:], strict=False)
    ]
    save_rows(unforgetting["data"], toy_rows() + both)
    store, version = run_here(unforgetting, method="last-block", label_separator="|", epochs=9)
    run_here(unforgetting, gated=False)
    assert gptclf("export", "toy", "--store", unforgetting["store"])[0] == 0
    found = pipeline("text-classification", "toy-1", top_k=None)(TEXTS[0])[0]
    expected = dict(
        zip(["offer", "plans", "thanks"], ours(store, version)[0].tolist(), strict=True)
    )
    assert {one["label"]: one["score"] for one in found} == pytest.approx(expected, abs=1e-4)
    code, _, progress = gptclf("export", "toy", "--store", unforgetting["store"])
    assert (code, "not empty" in progress) == (2, True)


@pytest.fixture(scope="module", params=["gpt2_folder", "smollm_folder", *SHAPES])
def each_tokenizer(request, tmp_path_factory, tiny):
    if request.param in SHAPES:
        source = save_tokenizer(tmp_path_factory.mktemp("base"), request.param)
    else:
        source = request.getfixturevalue(request.param)
    base, folder = replace(tiny, tokenizer=load_tokenizer(source)), tmp_path_factory.mktemp("out")
    classifier = random_classifier(tiny, "lora")
    encoding = make_encoding(RunConfig(method="lora"), tiny.model.config, base.tokenizer)
    classifier.spec = classifier.spec.model_copy(update={"encoding": encoding})
    write_adapter(folder, base, "base", classifier)
    return base.tokenizer, encoding, AutoTokenizer.from_pretrained(folder)


@given(
    text=st.text(st.characters(codec="utf-8", max_codepoint=0x500), min_size=1).filter(str.strip)
)
@example(text="\x1fa\x1fb\r\x1fc\x1f")
@example(text=" <b>you \n the\r\n\r\n  end<b> \n")
def test_the_exported_tokenizer_reads_a_text_as_gptclf_does(each_tokenizer, text):
    tokenizer, encoding, exported = each_tokenizer
    assert exported(text).input_ids == encoding.encode(tokenizer, join_fields([text])).tokens


@pytest.mark.parametrize("method", ["readout", "linear"])
def test_a_method_with_no_format_says_so(job, tmp_path, method):
    with pytest.raises(InputError, match=r"no format for.*--method lora"):
        export(*run_here(job, gated=False, method=method), tmp_path / "out")


def test_merging_needs_a_clean_answer_to_question_1(job, unforgetting, tmp_path):
    def refused(store, version, message):
        with pytest.raises(RefusedError, match=message):
            export(store, version, tmp_path / "out", merged=True)
        assert not (tmp_path / "out").exists()

    refused(*run_here(job, method="lora", gated=False), "no answer to question 1")
    refused(*run_here(job, method="last-block", lr=0.05), "not clean")
    store, version = run_here(unforgetting, method="lora", on_forgetting="route")
    gate_version(store, version, "block")
    refused(store, version, "--on-forgetting route")


def test_a_head_with_a_bias_is_not_exported_without_it(tmp_path):
    released = Path(__file__).parents[1] / "store" / "released" / "format-1"
    store = Store.open(shutil.copytree(released, tmp_path / "store"))
    with pytest.raises(InputError, match="has a bias"):
        export(store, store.version("lora"), tmp_path / "out")
