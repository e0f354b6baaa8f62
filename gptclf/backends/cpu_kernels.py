"""Multiplies a few rows of fp32 by a 16-bit matrix, which torch can do only through a wider copy.

Generation on a CPU waits for memory. These loops read each weight once, as it was saved, and widen
it in a register. Numba compiles them on first use, and needs no C compiler.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

Array = Any  # NumPy's, of two dimensions

# NumPy has no bf16, so a weight travels as its bits, whose integer type says what they mean.
_BITS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


@intrinsic
def _widen(context: Any, bits: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if bits.signed:
            return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())
        wide = ir.IntType(32)  # bf16 is the upper half of an fp32
        upper = builder.shl(builder.zext(arguments[0], wide), wide(16))
        return builder.bitcast(upper, ir.FloatType())

    return numba.float32(bits), generate


@numba.njit(parallel=True, nogil=True, fastmath={"reassoc", "contract"})
def _matmul(x: Array, w: Array, y: Array) -> None:
    """Set y to x @ w.T. Rows of w that lie far apart go together, as streams that prefetch well."""
    (rows, inputs), quarter, zero = x.shape, (len(w) + 3) // 4, np.float32(0)
    for turn in numba.prange(quarter):
        n = numba.int64(turn)
        last = len(w) - 1  # which is computed again where the last quarter falls short
        n0, n1 = n, min(n + quarter, last)
        n2, n3 = min(n + 2 * quarter, last), min(n + 3 * quarter, last)
        together = (rows + 1) // 4 * 4  # three rows cost less as four than one by one
        for m0 in range(0, together, 4):
            m1, m2, m3 = m0 + 1, m0 + 2, min(m0 + 3, rows - 1)
            for i, j in ((n0, n2), (n1, n3)):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
                for k in range(inputs):
                    u, v = _widen(w[i, k]), _widen(w[j, k])
                    x0, x1, x2, x3 = x[m0, k], x[m1, k], x[m2, k], x[m3, k]
                    a0, a1, a2, a3 = a0 + u * x0, a1 + u * x1, a2 + u * x2, a3 + u * x3
                    b0, b1, b2, b3 = b0 + v * x0, b1 + v * x1, b2 + v * x2, b3 + v * x3
                y[m0, i], y[m1, i], y[m2, i], y[m3, i] = a0, a1, a2, a3
                y[m0, j], y[m1, j], y[m2, j], y[m3, j] = b0, b1, b2, b3
        for m in range(together, rows):
            a0 = a1 = a2 = a3 = zero
            for k in range(inputs):
                a0 += _widen(w[n0, k]) * x[m, k]
                a1 += _widen(w[n1, k]) * x[m, k]
                a2 += _widen(w[n2, k]) * x[m, k]
                a3 += _widen(w[n3, k]) * x[m, k]
            y[m, n0], y[m, n1], y[m, n2], y[m, n3] = a0, a1, a2, a3


@cache
def start() -> bool:
    """Return whether Numba has threads that several callers can use at once, as torch's own are."""
    threads = torch.get_num_threads()
    if numba.config.THREADING_LAYER == "default":
        numba.config.THREADING_LAYER = "omp"  # a second pool would spin against torch's
    try:
        numba.get_num_threads()
    except ValueError:  # there is no OpenMP
        return False
    torch.set_num_threads(threads)  # Numba has just set OpenMP's to its own number
    with suppress(RuntimeError):  # no folder can be written, so each process compiles anew
        _matmul.enable_caching()
    return bool(numba.threading_layer() != "workqueue")


def bits_of(weight: Tensor) -> Array:
    return weight.view(_BITS[weight.dtype]).numpy()


def matmul(x: Tensor, bits: Array) -> Tensor:
    y = np.empty((x.shape[0], len(bits)), np.float32)
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != threads:  # each of the callers' threads has its own setting
        numba.set_num_threads(threads)
    _matmul(np.ascontiguousarray(x.numpy(force=True)), bits, y)
    return torch.from_numpy(y)
