import os
import subprocess
import sys

import pytest
import torch

from gptclf.backends import CPU, choose_device, describe_device
from gptclf.errors import InputError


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
