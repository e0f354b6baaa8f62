import copy
from dataclasses import make_dataclass, replace

import pytest
import torch

from gptclf.backends import CPU, backend_for, cpu
from gptclf.inference.engine import Engine, frozen
from gptclf.inference.generation import Generation
from gptclf.model.attention import Causal
from gptclf.model.batch import pack
from gptclf.model.checkpoint import load_base
from gptclf.model.config import ModelConfig
from tests.slow_twin import hidden_states
from tests.support import FAMILIES, finish, reference_greedy, reference_model, save_tiny_gpt


def logits_of(model, texts):
    batch = pack(texts, CPU)
    return model(
        batch.tokens, batch.positions, Causal.of_batch(batch).attend, batch.grid[batch.mask]
    )


def reference_logits(reference, texts):
    with torch.no_grad():
        return torch.cat([reference(torch.tensor([text])).logits[0] for text in texts])


@pytest.mark.parametrize(
    "shape",
    [
        *({"family": family} for family in FAMILIES),
        {"n_embd": 48, "n_head": 2, "n_layer": 1, "n_inner": 40},
        {"family": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ],
)
@pytest.mark.parametrize("form", ["plain", "prepacked", "without oneDNN"])
def test_packed_logits_match_transformers(tmp_path, monkeypatch, shape, form):
    model = load_base(save_tiny_gpt(tmp_path, **shape)).model
    if form == "without oneDNN":
        monkeypatch.setattr(cpu, "has_onednn", lambda: False)
    if form != "plain":
        model = frozen(model, torch.float32)
    texts = [torch.randint(600, [length]).tolist() for length in (7, 7, 1, 30, 7, 300)]
    texts += [texts[0], texts[3][:9], [*texts[3][:9], 1, 2]]  # these share rows
    expected = reference_logits(reference_model(tmp_path), texts)
    # fp32 sums in another order
    torch.testing.assert_close(logits_of(model, texts), expected, atol=1e-4, rtol=0)
    if form == "plain":
        twin = hidden_states(model, model.embed(torch.tensor(texts[0])))[-1]
        twin = model.out_head(model.final_norm(twin))
        torch.testing.assert_close(twin, expected[:7], atol=1e-4, rtol=0)


@pytest.mark.parametrize("groups", [4, 2])
def test_bf16_attention_agrees_with_the_fused_kernel(groups):
    torch.manual_seed(0)
    attend = Causal.of_batch(pack([[1, 2, 3, 4, 5], [1, 2, 9], [7]], CPU)).attend
    q, kv = torch.randn(7, 4, 8).bfloat16(), torch.randn(7, 2, groups, 8).bfloat16()
    expected = attend(0, q.float(), kv.float(), 0)
    # bf16 has 8 bits, and the values reach 3.
    torch.testing.assert_close(attend(0, q, kv, 0).float(), expected, atol=0.03, rtol=0)


def test_freezing_onto_another_device_leaves_the_base_where_it_is(family):
    backbone = Engine(family.base, torch.device("meta"), torch.bfloat16).backbone
    assert (backbone.device.type, backbone.blocks[0].qkv.weight.dtype) == ("meta", torch.bfloat16)
    assert {p.device for p in family.base.model.parameters()} == {CPU}


def test_mixed_precision_gives_the_gradients_of_autocast_also_when_they_accumulate():
    torch.manual_seed(0)
    ours = torch.nn.Linear(16, 8)
    mixed = backend_for(CPU).mixed_linear(ours.weight, ours.bias, None, torch.bfloat16)
    theirs = copy.deepcopy(ours)
    for accumulate in (False, True, False):
        x = torch.randn(5, 16, requires_grad=True)
        twin = x.detach().requires_grad_()
        for layer in () if accumulate else (ours, theirs):
            layer.zero_grad()
            layer.weight.data *= 1.5
        mixed(x).float().square().sum().backward()
        with torch.autocast("cpu", torch.bfloat16):
            y = theirs(twin)
        y.float().square().sum().backward()
        found, expected = [x, *ours.parameters()], [twin, *theirs.parameters()]
        # one rounding in bf16
        torch.testing.assert_close(
            [t.grad for t in found], [t.grad for t in expected], rtol=0.01, atol=0.01
        )


def test_gradients_pass_through_a_frozen_layer_as_through_a_plain_one(tiny):
    plain = tiny.model.blocks[0].mlp_in
    layer = backend_for(CPU).frozen_linear(
        plain.weight, plain.bias, plain.activation, torch.float32
    )
    x = torch.randn(5, 32, requires_grad=True)
    grads = [torch.autograd.grad(one(x).square().sum(), x)[0] for one in (plain, layer)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=0)


@pytest.mark.parametrize("real", ["gpt2_folder", "smollm_folder"])
@pytest.mark.slow
def test_real_weights_match_transformers(request, real):
    folder = request.getfixturevalue(real)
    engine = Engine(load_base(folder), CPU)
    reference = reference_model(folder)
    tokenizer = engine.base.tokenizer
    prompts = [tokenizer.encode(text) for text in ("Every effort moves you", "def add(a, b):\n")]
    # GPT-2's logits are near -100, where fp32 has steps of 1e-5.
    torch.testing.assert_close(
        logits_of(engine.generator, prompts),
        reference_logits(reference, prompts),
        atol=1e-3,
        rtol=0,
    )
    generations = [Generation(tokenizer, prompt, 40) for prompt in prompts]
    finish(engine, *generations)
    assert [g.tokens for g in generations] == [reference_greedy(reference, p, 40) for p in prompts]


def test_every_setting_that_the_tensors_do_not_show_changes_the_bases_hash(tiny):
    config = tiny.model.config
    changes = {"heads": 2, "kv_heads": 2, "norm_eps": 0.1, "rope_frequencies": (1.0,)}
    for name, value in (changes | {"activation": "silu"}).items():
        assert replace(config, **{name: value}).hashed_settings() != config.hashed_settings()
    later = make_dataclass("Later", [("novel", int, 0)], bases=(ModelConfig,), frozen=True)
    assert later(**vars(config)).hashed_settings() == config.hashed_settings()
    assert later(**vars(config), novel=8).hashed_settings() != config.hashed_settings()
