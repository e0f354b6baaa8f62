from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from gptclf.model import attention, freeze
from gptclf.model.checkpoint import load_base
from gptclf.model.device import CPU
from gptclf.model.generation import Generation
from gptclf.model.packing import pack
from tests.support import finish, reference_greedy, save_tiny_gpt


def logits_of(model, texts):
    lengths = [len(text) for text in texts]
    return model(*pack(texts, CPU), lambda layer: partial(attention.causal, lengths))


def reference_logits(reference, texts):
    with torch.no_grad():
        return torch.cat([reference(torch.tensor([text])).logits[0] for text in texts])


@pytest.mark.parametrize("shape", [{}, {"n_embd": 48, "n_head": 2, "n_layer": 1, "n_inner": 40}])
@pytest.mark.parametrize("form", ["plain", "prepacked", "without oneDNN"])
def test_packed_logits_match_transformers(tmp_path, monkeypatch, shape, form):
    model = load_base(save_tiny_gpt(tmp_path, **shape)).model
    if form == "without oneDNN":
        monkeypatch.setattr(freeze, "has_onednn", lambda: False)
    if form != "plain":
        model = freeze.freeze(model, CPU, torch.float32, generates=True)
    texts = [torch.randint(600, [length]).tolist() for length in (7, 7, 1, 30, 7, 320)]
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(tmp_path), texts)
    # fp32 sums in another order
    torch.testing.assert_close(logits_of(model, texts), expected, atol=1e-4, rtol=0)


def test_gradients_pass_through_a_frozen_layer_as_through_a_plain_one(tiny):
    plain = tiny.model.block(0).mlp_in
    frozen = freeze.FrozenLinear(plain.weight, plain.bias, CPU, torch.float32)
    x = torch.randn(5, 32, requires_grad=True)
    grads = [torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in (plain, frozen)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=0)


def test_real_gpt2_matches_transformers(gpt2, gpt2_folder):
    reference = AutoModelForCausalLM.from_pretrained(gpt2_folder)
    tokenizer = gpt2.base.tokenizer
    prompts = [tokenizer.encode(text) for text in ("Every effort moves you", "def add(a, b):\n")]
    # The logits are near -100, where fp32 has steps of 1e-5.
    torch.testing.assert_close(
        logits_of(gpt2.generator, prompts), reference_logits(reference, prompts), atol=1e-3, rtol=0
    )
    generations = [Generation(tokenizer, prompt, 40) for prompt in prompts]
    finish(gpt2, *generations)
    assert [g.tokens for g in generations] == [reference_greedy(reference, p, 40) for p in prompts]
