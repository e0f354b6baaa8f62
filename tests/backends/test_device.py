import os
import subprocess
import sys

import pytest
import torch

from gptclf.backends import CPU, backend_for, choose_device, describe_device
from gptclf.backends.base import Backend
from gptclf.errors import InputError
from gptclf.inference.generation import Generation
from tests.support import random_classifier


@pytest.mark.parametrize(
    ("available", "wanted", "chosen"),
    [(True, "auto", "cuda"), (True, "cpu", "cpu"), (False, "auto", "cpu"), (True, "cuda", "cuda")],
)
def test_cuda_is_chosen_when_it_is_there(monkeypatch, available, wanted, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert choose_device(wanted, strict=True).type == chosen


def test_without_cuda_the_fallback_is_said_or_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "CUDA is not available" in describe_device(CPU)
    with pytest.raises(InputError, match="CUDA is not available"):
        choose_device("cuda", strict=True)


def test_a_cpu_without_bf16_gets_fp32():
    code = "from gptclf.backends import *; print(backend_for(CPU).training_precision)"
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"fp32\n"


def test_a_hosts_reduced_precision_reaches_no_fp32_matmul_and_is_kept(
    engine, monkeypatch, hasty_host
):
    flags, seen, real = torch.backends.mkldnn.matmul, set(), Backend.attention
    monkeypatch.setattr(
        Backend, "attention", lambda *a, **k: seen.add(flags.fp32_precision) or real(*a, **k)
    )
    head = random_classifier(engine.base, "readout")
    engine.classify(head, [[0, 1]])
    engine.logits([(head, [0, 1])])
    engine.step([Generation(engine.base.tokenizer, [0], 1)])
    assert (seen, flags.fp32_precision) == ({"ieee"}, "bf16")


def test_a_long_text_in_bf16_never_holds_all_its_attention_scores(monkeypatch):
    monkeypatch.delattr(torch, "baddbmm")
    q, k, v = torch.randn(3, 1, 2, 1100, 8, generator=torch.manual_seed(0)).bfloat16()
    expected = Backend(CPU).square_attention(q.float(), k.float(), v.float())
    found = backend_for(CPU).square_attention(q, k, v).float()
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)  # bf16 keeps 8 bits
