"""Parity with transformers on released models' settings, in the spelling of their own files.

Only the sizes are shrunk, with the windows and the contexts, so that a short text crosses them.
"""

import json

import pytest
import torch
import transformers

from gptclf.backends import CPU
from gptclf.errors import InputError
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.model.checkpoint import load_base
from gptclf.model.config import parse_config
from tests.support import finish, save_tiny_gpt

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 600}
SMALL |= {"num_attention_heads": 4, "max_position_embeddings": 128, "pad_token_id": 0}
SMALL |= {"bos_token_id": 0, "eos_token_id": 2}
LLAMA2 = SMALL | {"model_type": "llama", "rms_norm_eps": 1e-5, "torch_dtype": "float16"}
MISTRAL = SMALL | {"model_type": "mistral", "num_key_value_heads": 1, "rms_norm_eps": 1e-5}
PHI3 = SMALL | {"model_type": "phi3", "original_max_position_embeddings": 32, "rope_theta": 1e4}
FACTORS = {"short_factor": [1.0, 1.05, 1.9, 2.8], "long_factor": [1.1, 3.0, 30.0, 64.0]}
GEMMA3 = SMALL | {"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window": 12}
GEMMA3 |= {"head_dim": 16, "num_key_value_heads": 1, "query_pre_attn_scalar": 16}
RELEASED = {
    "Llama-2-7b": LLAMA2 | {"rope_scaling": None, "pretraining_tp": 1},
    "Llama 2, stretched": LLAMA2 | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "Llama 2, dynamic": LLAMA2 | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "Mistral-7B-v0.1": MISTRAL | {"rope_theta": 1e4, "sliding_window": 16},
    "Mistral-7B-v0.3": MISTRAL | {"rope_theta": 1e6, "sliding_window": None},
    "Mistral-Nemo": MISTRAL | {"rope_theta": 1e6, "sliding_window": None, "head_dim": 6},
    "Phi-3-mini-4k": PHI3 | {"rope_scaling": None, "sliding_window": 15},
    "Phi-3-mini-128k": PHI3 | {"rope_scaling": {"type": "su"} | FACTORS, "sliding_window": 256},
    "Phi-3.5-mini": PHI3 | {"rope_scaling": {"type": "longrope"} | FACTORS},
    "Phi-4-mini": PHI3
    | {"rope_scaling": {"type": "longrope"} | {k: v[:3] for k, v in FACTORS.items()}}
    | {"partial_rotary_factor": 0.75, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "gemma-3-1b": GEMMA3
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None}
    | {"sliding_window_pattern": 6, "hidden_activation": "gelu_pytorch_tanh"},
    "gemma-3-4b": {
        "model_type": "gemma3",
        "text_config": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        | {"num_attention_heads": 1, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_models_settings_give_transformers_logits(tmp_path, name):
    folder = save_tiny_gpt(tmp_path, family="llama")
    for file in folder.glob("model*"):
        file.unlink()
    (folder / "config.json").write_text(settings := json.dumps(RELEASED[name]))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in reference.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    reference.save_pretrained(folder)
    resaved = load_base(folder)
    (folder / "config.json").write_text(settings)
    engine = Engine(load_base(folder), CPU)
    assert engine.base.hash == resaved.hash
    for length in (30, 70):
        prompt, seen = list(range(3, 3 + length)), []
        generation = Generation(engine.base.tokenizer, prompt, 5)
        generation.choose = lambda logits, seen=seen: seen.append(logits) or 7
        finish(engine, generation)
        with torch.no_grad():
            expected = [reference(torch.tensor([prompt + [7] * n])).logits[0, -1] for n in range(5)]
        torch.testing.assert_close(seen, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma-3-1b", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma-3-1b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma-3-1b", {"hidden_activation": "relu"}, "hidden_activation"),
        ("Mistral-7B-v0.3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Phi-3.5-mini", {"partial_rotary_factor": 0.5}, "short_factor must have 2 numbers"),
    ],
)
def test_a_setting_that_the_decoder_lacks_is_refused_by_name(tmp_path, name, change, message):
    (save_tiny_gpt(tmp_path) / "config.json").write_text(json.dumps(RELEASED[name] | change))
    with pytest.raises(InputError, match=message):
        load_base(tmp_path)


def test_the_size_is_that_of_the_loaded_matrices(family):
    model = family.base.model
    matrices = {p.data_ptr(): p for n, p in model.named_parameters() if "position" not in n}
    assert model.config.size == sum(p.numel() for p in matrices.values() if p.dim() == 2)


def test_a_window_or_a_scale_makes_another_base():
    changes = [{}, {"sliding_window": 13}, {"sliding_window_pattern": 3}]
    changes += [{"rope_local_base_freq": 9}, {"query_pre_attn_scalar": 9}]
    found = {str(parse_config(RELEASED["gemma-3-1b"] | one).hashed_settings()) for one in changes}
    assert len(found) == len(changes)
