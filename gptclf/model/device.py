"""Where the model runs, and in which precision."""

import ctypes
import os
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor

from gptclf.choices import Method, Precision
from gptclf.errors import InputError
from gptclf.model.int8 import has_int8

TUNED_CUDA, TUNABLE = "GPTCLF_TUNED_CUDA", "cuda"
CPU = torch.device("cpu")
DTYPES: dict[Precision, torch.dtype] = {
    "int8": torch.int8,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}
_MALLOC = {-1: 2**28, -2: 2**26, -3: 2**25}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD


def choose_device(wanted: str = "auto", *, strict: bool = False) -> torch.device:
    """CUDA if it is there and the CPU was not asked for. If `strict`, "cuda" has no fallback."""
    if strict and wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("the device 'cuda' was asked for, but CUDA is not available")
    if wanted == "cpu" or not torch.cuda.is_available():
        return CPU
    # TF32 would move fp32 logits by more than the gate's near-tie margin.
    torch.set_float32_matmul_precision("highest")
    return torch.device("cuda")


def fastest_precision(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it natively. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = (
            has_onednn()
            and torch.cpu._is_avx512_bf16_supported()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return torch.bfloat16 if native else torch.float32


def adapter_precision(products: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if products == torch.int8 else products


def tuned(device: torch.device) -> bool:
    """Whether to use CUDA graphs and variable-length attention, which have never run on a GPU."""
    return device.type == TUNABLE and os.environ.get(TUNED_CUDA) == "1"


def upload(values: Tensor | Sequence[object], device: torch.device) -> Tensor:
    """A tensor, or whole numbers, onto the device. A plain copy would wait for its queued work."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.long)
    if device.type == "cuda" and tensor.is_cpu and tensor.numel():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def native_precisions(device: torch.device, method: Method) -> list[Precision]:
    """The fastest first. int8 is for the heads that share the untouched trunk."""
    found: list[Precision] = ["bf16"] if fastest_precision(device) == torch.bfloat16 else []
    if device.type == "cpu" and method in ("readout", "linear") and has_int8():
        found.insert(0, "int8")
    return [*found, "fp32"]


def choose_precision(
    lowest: Precision, approved: Collection[Precision], device: torch.device, method: Method
) -> Precision:
    """The fastest that is approved, native here, and no lower than asked. fp32 always is."""
    allowed = list(DTYPES)[list(DTYPES).index(lowest) :]
    usable = (p for p in native_precisions(device, method) if p in approved and p in allowed)
    return next(usable, "fp32")


def has_onednn() -> bool:
    """Whether this is an x86 CPU for which oneDNN can prepack weights."""
    return torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


@cache
def reuse_free_memory() -> None:
    """Or glibc would hand back each pass's tensors, and faulting them in again costs a tenth."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, size in _MALLOC.items():
            mallopt(setting, size)


def return_free_memory() -> None:
    """To the system. glibc would keep it, though the next large tensors could not use it."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def describe_device(device: torch.device) -> str:
    precision = "bf16" if fastest_precision(device) == torch.bfloat16 else "fp32"
    if device.type == "cuda":
        return f"CUDA ({torch.cuda.get_device_name(device)}, {precision})"
    why = "" if torch.cuda.is_available() else "; CUDA is not available"
    return f"CPU ({torch.get_num_threads()} threads, {precision}{why})"
