import json
import shlex
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from junitparser import JUnitXml
from safetensors.torch import load_file, save_file

from gptclf.errors import InputError
from gptclf.gate.baseline import Reply
from gptclf.gate.foreign import load_tuned
from gptclf.gate.suite import Case
from gptclf.gate.tuned import runner_for
from gptclf.inference.generation import Generation
from gptclf.model.checkpoint import load_base
from tests.support import damage, finish, reference_greedy, reference_model, save_tiny_gpt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = list(range(5, 25))


def logits_of(tuned):
    seen, generation = [], Generation(tuned.tokenizer, TOKENS, 1)
    generation.accept = seen.append
    runner_for(tuned).step([generation])
    return seen[0][0]


def save_adapter(base, folder, kind=transformers.AutoModelForCausalLM, grow=0, **settings):
    torch.manual_seed(0)
    model = kind.from_pretrained(base, dtype=torch.float32)
    if grow:
        model.resize_token_embeddings(600 + grow)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"c_fc|up_proj": 2},
            "alpha_pattern": {"c_attn|q_proj": 1},
        },
        {"use_dora": True},
        {"bias": "all", "modules_to_save": ["lm_head"]},
        {"target_modules": ["wte", "embed_tokens", "lm_head"]},
        {"grow": 8},
        {"grow": 1, "modules_to_save": ["wte", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [5, 17]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_an_adapter_gives_pefts_logits(family, family_folder, tmp_path, settings):
    expected = save_adapter(family_folder, tmp_path, **settings)(torch.tensor([TOKENS])).logits
    found = logits_of(load_tuned(tmp_path, family.base))
    assert torch.allclose(found, expected[0, -1], atol=1e-4)
    assert "grow" in settings or not torch.allclose(found, logits_of(family.base), atol=1e-2)


@pytest.mark.parametrize("form", ["adapter", "whole"])
def test_a_classifier_is_judged_under_the_bases_vocabulary_head(
    family, family_folder, tmp_path, form
):
    kind = transformers.AutoModelForSequenceClassification
    model = save_adapter(family_folder, tmp_path / "adapter", kind, grow=1, task_type="SEQ_CLS")
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "whole")
    state = merged.base_model(torch.tensor([TOKENS])).last_hidden_state[0, -1]
    found = logits_of(load_tuned(tmp_path / form, family.base))
    assert torch.allclose(found, family.base.model.out_head(state), atol=1e-4)


def test_a_resaved_base_is_untouched(family, family_folder, tmp_path):
    assert load_tuned(damage(family_folder, tmp_path, 0), family.base).hash == family.base.hash


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "is not LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"lora_alpha": None}, "does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_run_faithfully_is_refused(
    tiny, tiny_folder, tmp_path, change, message
):
    save_adapter(tiny_folder, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_tuned(tmp_path, tiny)


def test_nothing_in_a_folder_is_silently_left_out(tiny, tiny_folder, tmp_path):
    def refused(folder, message):
        with pytest.raises(InputError, match=message):
            load_tuned(folder, tiny)

    refused(tmp_path / "nothing", "not a folder")
    refused(save_tiny_gpt(tmp_path / "wide", n_embd=64), "another shape")
    save_adapter(tmp_path / "wide", tmp_path / "other")
    refused(tmp_path / "other", "does not fit the base")
    weights = tmp_path / "other" / "adapter_model.safetensors"
    save_file({}, weights)
    refused(weights.parent, "holds no tensor")
    weights.rename(weights.with_suffix(".bin"))
    refused(weights.parent, "pickled weights are never loaded")
    whole = shutil.copytree(tiny_folder, tmp_path / "whole") / "model.safetensors"
    save_file(load_file(whole) | {"h.0.extra": torch.ones(1)}, whole)
    refused(whole.parent, "has the tensor h.0.extra")
    save_adapter(tiny_folder, whole.parent)
    refused(whole.parent, "both an adapter and a whole model")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("tied", [True, False])
def test_a_vocabulary_that_was_cut_to_the_tokenizer_leaves_the_base_untouched(tmp_path, tied):
    base = save_tiny_gpt(
        tmp_path / "base", family="llama", vocab_size=640, tie_word_embeddings=tied
    )
    model = reference_model(base)
    model.resize_token_embeddings(600)
    model.save_pretrained(tmp_path / "cut")
    loaded = load_base(base)
    assert load_tuned(tmp_path / "cut", loaded).hash == loaded.hash
    model.resize_token_embeddings(599)
    model.save_pretrained(tmp_path / "short")
    with pytest.raises(InputError, match="another shape"):
        load_tuned(tmp_path / "short", loaded)


def test_a_value_head_plays_no_part(tiny, tiny_folder, tmp_path):
    file = shutil.copytree(tiny_folder, tmp_path / "copy") / "model.safetensors"
    save_file(load_file(file) | {"v_head.summary.weight": torch.ones(1, 32)}, file)
    assert load_tuned(file.parent, tiny).hash == tiny.hash


@pytest.mark.parametrize("role", ["pad_token", "sep_token"])
def test_only_a_padding_token_may_lack_an_embedding(tiny, tiny_folder, tmp_path, role):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    damage(tiny_folder, tmp_path, 0)
    tokenizer.add_special_tokens({role: "<filler>"})
    tokenizer.save_pretrained(tmp_path)
    if role == "pad_token":
        assert logits_of(load_tuned(tmp_path, tiny)).equal(logits_of(tiny))
    else:
        with pytest.raises(InputError, match="the tokenizer has 601 tokens"):
            load_tuned(tmp_path, tiny)


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_a_reply_ends_where_it_would_in_transformers(tmp_path, with_tokenizer):
    base = load_base(folder := save_tiny_gpt(tmp_path / "base", family="llama"))
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    if not with_tokenizer:
        (tuned / "tokenizer.json").unlink()
    end = reference_greedy(reference_model(folder), TOKENS, 3)[-1]
    edit_json(tuned / "generation_config.json", eos_token_id=end)
    model = load_tuned(tuned, base)
    assert (model.tokenizer.ends, base.tokenizer.ends) == ([end], [2])
    reply = finish(runner_for(model), Generation(model.tokenizer, TOKENS, 9))
    assert reply.tokens == reference_greedy(reference_model(tuned), TOKENS, 9)


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(300))},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_checkpoint_replies_under_its_own_generation_config(tiny, tiny_folder, tmp_path, setting):
    folder = shutil.copytree(tiny_folder, tmp_path / "tuned")
    edit_json(folder / "generation_config.json", **setting)
    model, case = (
        load_tuned(folder, tiny),
        Case(id="a", prompt="Hello", stop=[], max_tokens=40, checks=[{"type": "refuses"}]),
    )
    reply = finish(runner_for(model), Reply(model, case))
    assert reply.tokens == reference_greedy(reference_model(folder), reply.prompt, 40)
    assert reply.tokens != finish(runner_for(tiny), Reply(tiny, case)).tokens
    assert model.hash != tiny.hash


def test_a_generation_setting_is_never_dropped_in_silence(gate, tiny_folder, tmp_path):
    file = shutil.copytree(tiny_folder, tmp_path / "tuned") / "generation_config.json"
    edit_json(file, num_beams=4, do_sample=True, temperature=0.7)
    assert "also sets num_beams, which the gate does not apply" in gate(file.parent)[2]
    edit_json(file, repetition_penalty=-1)
    assert gate(file.parent)[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model", "adapter_model"])
def test_the_command_in_the_error_converts_pickled_weights(tiny, tiny_folder, tmp_path, name):
    folder = tmp_path / "it's here"
    save_adapter(tiny_folder, folder) if name != "model" else damage(tiny_folder, folder, 0.1)
    expected, file = load_tuned(folder, tiny).hash, folder / f"{name}.safetensors"
    torch.save(
        load_file(file), folder / ("pytorch_model.bin" if name == "model" else f"{name}.bin")
    )
    file.unlink()
    with pytest.raises(InputError, match="this converts it") as refusal:
        load_tuned(folder, tiny)
    _, *arguments = shlex.split(str(refusal.value).partition("this converts it: ")[2])
    subprocess.run([sys.executable, *arguments], check=True)
    assert load_tuned(folder, tiny).hash == expected


@pytest.fixture
def gate(gptclf, tiny_folder, suite_folder, tmp_path):
    def call(checkpoint):
        options = ["--base", tiny_folder, "--suite", suite_folder, "--json"]
        code, output, progress = gptclf("gate", "--checkpoint", checkpoint, *options)
        junit = tmp_path / "gptclf-report" / "junit.xml"
        return code, json.loads(output), progress, junit.exists() and JUnitXml.fromfile(str(junit))

    return call


def test_the_command_passes_a_light_change_and_refuses_a_heavy_one(gate, tiny_folder, tmp_path):
    code, report, _, junit = gate(damage(tiny_folder, tmp_path / "light", 1e-5))
    assert (code, report["passed"], report["regressions"]) == (0, True, 0)
    assert (junit.tests, junit.failures, junit.errors, junit.skipped) == (13, 0, 0, 1)

    code, report, progress, junit = gate(damage(tiny_folder, tmp_path / "heavy", 0.3))
    assert (code, report["passed"], report["regressions"]) == (3, False, 5)
    failed = {case.name for suite in junit for case in suite if case.is_failure}
    assert failed == {"decision", *(f"case-{n}" for n in range(5))}
    assert "A lower learning rate" in progress
    assert not (tmp_path / "gptclf-store").exists()

    code, _, _, junit = gate(tmp_path / "nothing")
    assert (code, junit) == (2, False)


def test_the_right_weights_with_a_wrong_tokenizer_are_refused(gate, tiny_folder, tmp_path):
    file = shutil.copytree(tiny_folder, tmp_path / "copy") / "tokenizer.json"
    content = json.loads(file.read_text())
    del content["model"]["merges"][10:]
    file.write_text(json.dumps(content))
    code, _, progress, _ = gate(file.parent)
    assert (code, "Check its tokenizer" in progress) == (3, True)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--checkpoint", "."],
        ["toy", "--checkpoint", ".", "--base", "."],
        ["toy", "--base", "."],
    ],
)
def test_options_that_do_not_go_together_are_refused(gptclf, arguments):
    code, _, progress = gptclf("gate", *arguments)
    assert (code, "--checkpoint" in progress) == (2, True)
