"""Where the model runs, and in which precision. `choose_device` picks CUDA, or else the CPU."""

import gc
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor

from gptclf.backends.base import Backend
from gptclf.backends.cpu import CpuBackend, trim_heap
from gptclf.backends.cuda import CudaBackend
from gptclf.choices import Precision
from gptclf.errors import InputError, NoMemoryError
from gptclf.records.classifier import Method

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}
DTYPES: dict[Precision, torch.dtype] = {
    "int8": torch.int8,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}


def choose_device(wanted: str = "auto", *, strict: bool = False) -> torch.device:
    """Choose CUDA if it is there and the CPU was not asked for.

    If `strict`, asking for "cuda" where there is none is an error.
    """
    if wanted != "cpu" and torch.cuda.is_available():
        return CUDA
    if strict and wanted == "cuda":
        raise InputError("the device 'cuda' was asked for, but CUDA is not available")
    return CPU


@cache
def backend_for(device: torch.device) -> Backend:
    return BACKENDS.get(device.type, Backend)(device)


def describe_device(device: torch.device) -> str:
    return backend_for(device).describe()


def native_precisions(device: torch.device, method: Method) -> list[Precision]:
    """List them from the fastest. int8 is only for the methods that leave the body frozen."""
    backend = backend_for(device)
    found: list[Precision] = ["int8"] if not method.tunes_body and backend.has_int8 else []
    return [*found, "bf16", "fp32"] if backend.has_bf16 else [*found, "fp32"]


def choose_precision(
    lowest: Precision,
    approved: Collection[Precision],
    device: torch.device,
    method: Method,
    tried_coarse_int8: bool = False,
) -> Precision:
    """Choose the fastest that is approved, native here, and no lower than asked. fp32 always is."""
    allowed = set(list(DTYPES)[list(DTYPES).index(lowest) :])
    if backend_for(device).int8_is_coarse and not tried_coarse_int8:
        allowed.discard("int8")
    usable = (p for p in native_precisions(device, method) if p in approved and p in allowed)
    return next(usable, "fp32")


def require_memory(
    what: str, needed: int, device: torch.device, advice: str = "", held: int = 0
) -> None:
    """Refuse work that cannot fit. `held` is the part of what it needs that it has already."""
    if needed > (free := backend_for(device).free_memory() + held):
        where = "the GPU" if device.type == "cuda" else "this machine"
        raise NoMemoryError(
            f"{what} needs about {gigabytes(needed)} of memory, and {where} has {gigabytes(free)} "
            f"free{advice and f'. {advice}'}"
        )


def gigabytes(size: int) -> str:
    return f"{max(size / 1e9, 0.1):.1f} GB"


def upload(values: Tensor | Sequence[object], device: torch.device) -> Tensor:
    """Send a tensor, or whole numbers, to the device without waiting for its queued work."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.long)
    return backend_for(device).upload(tensor)


def return_free_memory() -> None:
    """Give unused memory back to the system and the GPU, where other processes may need it."""
    trim_heap()
    if torch.cuda.is_initialized():
        gc.collect()  # a cycle of references could otherwise hold a whole model
        torch.cuda.empty_cache()
