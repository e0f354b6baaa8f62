"""The most that this machine can multiply, in each precision."""

import time
from collections.abc import Callable
from functools import partial

import torch

from gptclf.backends import CPU, backend_for
from gptclf.backends.cpu import has_onednn

ROWS, INPUTS, OUTPUTS = 1024, 768, 3072
SECONDS = 0.3  # for each kernel


def measured_peaks() -> dict[str, float]:
    """Operations a second: the best single matmul of torch's plain and prepacked kernels."""
    floats = {"fp32": torch.float32}
    if backend_for(CPU).has_bf16:
        floats["bf16"] = torch.bfloat16
    kernels = {name: _float_kernels(dtype) for name, dtype in floats.items()}
    kernels["int8"] = _int8_kernels()
    return {name: max(map(_rate, own)) for name, own in kernels.items()}


def _float_kernels(dtype: torch.dtype) -> list[Callable[[], object]]:
    x, weight = torch.randn(ROWS, INPUTS).to(dtype), torch.randn(OUTPUTS, INPUTS).to(dtype)
    kernels: list[Callable[[], object]] = [partial(torch.mm, x, weight.T)]
    if has_onednn():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
        kernels.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    return kernels


def _int8_kernels() -> list[Callable[[], object]]:
    x = torch.randint(0, 128, [ROWS, INPUTS], dtype=torch.int8)
    weight = torch.randint(-64, 64, [OUTPUTS, INPUTS], dtype=torch.int8)
    kernels: list[Callable[[], object]] = [partial(torch._int_mm, x, weight.T)]
    if has_onednn():
        packed = torch.ops.onednn.qlinear_prepack(weight, [ROWS, INPUTS])
        scales, zeros = torch.ones(OUTPUTS), torch.zeros(OUTPUTS, dtype=torch.long)
        operands = x.to(torch.uint8), 1.0, 0, packed, scales, zeros, None
        output: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        kernels.append(partial(torch.ops.onednn.qlinear_pointwise, *operands, *output))
    return kernels


def _rate(kernel: Callable[[], object]) -> float:
    kernel()
    times: list[float] = []
    while sum(times) < SECONDS:
        started = time.perf_counter()
        kernel()
        times.append(time.perf_counter() - started)
    return 2 * ROWS * INPUTS * OUTPUTS / min(times)
