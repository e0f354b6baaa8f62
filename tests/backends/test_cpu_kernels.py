"""Each of the CPU's own loops against the plain torch that it stands in for."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gptclf.backends import CPU, backend_for
from gptclf.backends.base import Backend, SharedLinear, as_mask
from gptclf.backends.cpu import WideningLinear
from gptclf.inference import engine as engine_module
from gptclf.inference.engine import Engine

PLAIN, QUICK = Backend(CPU), backend_for(CPU)


@given(
    rows=st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 192, 193]),
    outputs=st.sampled_from([1, 2, 5, 8, 603]),
    inputs=st.integers(1, 70),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_16_bit_weights_multiply_as_their_fp32_values_do(rows, outputs, inputs, dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    weight[0, 0] = 1e-7  # which fp16 holds as a subnormal
    x, pull = torch.randn(inputs, rows).T.requires_grad_(), torch.randn(rows, outputs)
    expected = x @ weight.float().T + bias
    for backend in (PLAIN, QUICK):
        layer = backend.shared_linear(weight, bias, None, torch.float32)
        layer.tile_size = 1
        assert type(layer) is (WideningLinear if backend is QUICK else SharedLinear)
        found = layer(x)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        (gradient,) = torch.autograd.grad(found, x, pull)
        torch.testing.assert_close(gradient, pull @ weight.float(), atol=1e-4, rtol=0)


@given(
    lengths=st.lists(st.integers(1, 48), min_size=1, max_size=4),
    groups=st.sampled_from([1, 2, 4]),
    window=st.sampled_from([0, 1, 7, 20]),
)
def test_a_token_attends_to_its_blocks_as_it_would_to_a_copy(lengths, groups, window):
    torch.manual_seed(0)
    q, blocks = torch.randn(len(lengths), 4, 8) * 9, torch.randn(9, 16, 2, groups, 8)
    table = torch.randint(9, (len(lengths), 3))
    mask = as_mask(torch.tensor(lengths).view(-1, 1, 1, 1) - 1 - torch.arange(48), window)
    found, expected = (one.paged_attention(q, blocks, table, mask) for one in (QUICK, PLAIN))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("channels", [8, 6])
def test_norms_and_rotations_agree(channels):
    x, weight, rotation = torch.randn(5, 6, 8), torch.randn(8), torch.randn(2, 5, 1, channels)
    torch.testing.assert_close(*(one.rms_norm(x[:, 1:], weight, 1e-3) for one in (QUICK, PLAIN)))
    torch.testing.assert_close(*(one.rotate(x.clone(), rotation, 4) for one in (QUICK, PLAIN)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_base_generates_and_classifies_on_the_very_tensors_that_were_loaded(
    family, monkeypatch, dtype
):
    monkeypatch.setattr(engine_module, "MAX_COPIED_SIZE", 0)
    engine = Engine(family.base, CPU, dtype)
    loaded = {tensor.data_ptr() for tensor in family.base.model.parameters()}
    for model in (engine.generator, engine.backbone):
        assert {
            one.weight.data_ptr() for one in model.modules() if hasattr(one, "weight")
        } <= loaded


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "works"), [("default", True), ("workqueue", False)])
def test_the_kernels_leave_torchs_threads_alone_and_refuse_unsafe_ones(monkeypatch, layer, works):
    monkeypatch.setenv("NUMBA_THREADING_LAYER", layer)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    code = "import torch; torch.set_num_threads(1); from gptclf.backends import cpu_kernels as k;"
    code += "print(k.start(), torch.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{works} 1\n"
