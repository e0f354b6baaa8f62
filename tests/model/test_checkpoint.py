import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from gptclf.errors import InputError
from gptclf.model.checkpoint import load_base
from tests.support import save_tiny_gpt


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "base")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_resaving_in_shards_keeps_the_hash(folder, tiny):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder / "again", max_shard_size="60KB")
    shutil.copy(folder / "tokenizer.json", folder / "again")
    assert len(list((folder / "again").glob("*.safetensors"))) > 1
    assert load_base(folder / "again").hash == tiny.hash


def test_one_changed_weight_changes_the_hash(folder, tiny):
    weights = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    weights["transformer.h.1.mlp.c_fc.weight"][3, 5] += 1e-6
    save_file(weights, folder / "model.safetensors")
    assert load_base(folder).hash != tiny.hash


@pytest.mark.parametrize("change", [{"n_head": 2}, {"layer_norm_epsilon": 1e-3}])
def test_a_setting_that_changes_outputs_changes_the_hash(folder, tiny, change):
    edit_json(folder / "config.json", **change)
    assert load_base(folder).hash != tiny.hash


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_matrices_keep_their_dtype_and_hash_as_their_values_do_in_fp32(folder, dtype):
    file = folder / "model.safetensors"
    weights = {name: t.to(dtype) for name, t in load_file(file).items()}
    save_file(weights, file)
    narrow = load_base(folder)
    assert {(p.dim(), p.dtype) for p in narrow.model.parameters()} == {
        (2, dtype),
        (1, torch.float32),
    }
    save_file({name: t.float() for name, t in weights.items()}, file)
    assert load_base(folder).hash == narrow.hash


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"activation_function": "relu"}, "activation_function = 'relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"n_layer": 4}, "no tensor h.3"),
        ({"n_layer": 2}, "more blocks"),
        ({"n_inner": 64}, "no tensor h.0.mlp.c_fc.weight"),
        ({"vocab_size": 300}, "the tokenizer has 600 tokens"),
    ],
)
def test_an_unsupported_or_wrong_config_is_refused_by_name(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(InputError, match=message):
        load_base(folder)


def test_pickled_weights_are_not_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        load_base(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["cut", "removed"])
def test_a_broken_file_is_named(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "cut":
        (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match=name):
        load_base(folder)


def test_an_untied_vocabulary_head_is_the_checkpoints_own(tmp_path):
    model = load_base(save_tiny_gpt(tmp_path, tie_word_embeddings=False)).model
    assert model.out_head.weight.equal(load_file(tmp_path / "model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_type": "yarn"}},
        {"use_sliding_window": True},
        {"hidden_act": "gelu"},
        {"quantization_config": {"bits": 4}},
    ],
)
def test_an_unsupported_llama_setting_is_refused_by_name(tmp_path, change):
    edit_json(save_tiny_gpt(tmp_path, family="qwen2") / "config.json", **change)
    with pytest.raises(InputError, match=next(iter(change)).replace("parameters", "type")):
        load_base(tmp_path)


def test_the_older_spelling_of_rotary_settings_gives_the_same_base(tmp_path):
    before = load_base(save_tiny_gpt(tmp_path, family="llama3")).hash
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=rope, rope_theta=theta)
    assert load_base(tmp_path).hash == before
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert load_base(tmp_path).hash != before
