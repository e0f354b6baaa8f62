"""The loops of a decoding step that torch has no quick form of on a CPU.

Such a step waits for memory, so these read each weight and each key once, where it lies. Numba
compiles them on first use, and needs no C compiler.
"""

import math
import threading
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

Array = Any  # NumPy's

# NumPy has no bf16, so a weight travels as its bits, whose integer type says what they mean.
_BITS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_ANY_ORDER = {"reassoc", "contract"}  # of sums. Infinities and NaN keep their meaning
_TURN_ROWS = 8  # of each stream of weights. They stay in the cache while all of x passes
_caller = threading.local()


@intrinsic
def _widen(context: Any, bits: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if bits.signed:
            return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())
        wide = ir.IntType(32)  # bf16 is the upper half of an fp32
        upper = builder.shl(builder.zext(arguments[0], wide), wide(16))
        return builder.bitcast(upper, ir.FloatType())

    return numba.float32(bits), generate


@numba.njit(parallel=True, nogil=True, fastmath=_ANY_ORDER)
def _matvec(x: Array, w: Array, y: Array) -> None:
    """Set the one row of y to x @ w.T, widening each 16-bit weight in a register.

    Four rows of w that lie far apart go together, as streams that the CPU prefetches well. Where
    the last stream falls short, the last row is computed again.
    """
    quarter, last = (len(w) + 3) // 4, len(w) - 1
    for turn in numba.prange(quarter):
        n0 = numba.int64(turn)
        n1, n2 = min(n0 + quarter, last), min(n0 + 2 * quarter, last)
        n3 = min(n0 + 3 * quarter, last)
        a0 = a1 = a2 = a3 = np.float32(0)
        for k in range(x.shape[1]):
            a0 += _widen(w[n0, k]) * x[0, k]
            a1 += _widen(w[n1, k]) * x[0, k]
            a2 += _widen(w[n2, k]) * x[0, k]
            a3 += _widen(w[n3, k]) * x[0, k]
        y[0, n0], y[0, n1], y[0, n2], y[0, n3] = a0, a1, a2, a3


@numba.njit(parallel=True, nogil=True, fastmath=_ANY_ORDER)
def _matmul(x: Array, w: Array, y: Array) -> None:
    """Do the same for four rows of x and three of w at a time, whose sums fill AVX2's registers."""
    (rows, inputs), third, last = x.shape, (len(w) + 2) // 3, len(w) - 1
    for turn in numba.prange((third + _TURN_ROWS - 1) // _TURN_ROWS):
        start = numba.int64(turn) * _TURN_ROWS
        for m0 in range(0, rows, 4):
            m1, m2, m3 = min(m0 + 1, rows - 1), min(m0 + 2, rows - 1), min(m0 + 3, rows - 1)
            for n0 in range(start, min(start + _TURN_ROWS, third)):
                n1, n2 = min(n0 + third, last), min(n0 + 2 * third, last)
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = np.float32(0)
                for k in range(inputs):
                    a, b, c = _widen(w[n0, k]), _widen(w[n1, k]), _widen(w[n2, k])
                    a0, b0, c0 = a0 + a * x[m0, k], b0 + b * x[m0, k], c0 + c * x[m0, k]
                    a1, b1, c1 = a1 + a * x[m1, k], b1 + b * x[m1, k], c1 + c * x[m1, k]
                    a2, b2, c2 = a2 + a * x[m2, k], b2 + b * x[m2, k], c2 + c * x[m2, k]
                    a3, b3, c3 = a3 + a * x[m3, k], b3 + b * x[m3, k], c3 + c * x[m3, k]
                y[m0, n0], y[m1, n0], y[m2, n0], y[m3, n0] = a0, a1, a2, a3
                y[m0, n1], y[m1, n1], y[m2, n1], y[m3, n1] = b0, b1, b2, b3
                y[m0, n2], y[m1, n2], y[m2, n2], y[m3, n2] = c0, c1, c2, c3


@numba.njit(nogil=True, fastmath=_ANY_ORDER)
def _attend_to_part(q: Array, blocks: Array, table: Array, mask: Array, y: Array) -> None:
    """Attend with one token's q [H, D] over some blocks, each of which is read once, in order.

    Each row of y [H, D + 2] gathers a weighted sum of values, the sum of the weights, and the best
    score, which both are relative to.
    """
    (heads, size), (_, tokens, _, groups, _) = q.shape, blocks.shape
    sharing, scale = heads // groups, np.float32(size**-0.5)
    weights = np.empty((heads, tokens), np.float32)
    for at, block in enumerate(table):
        seen = mask[at * tokens : (at + 1) * tokens]  # 0, or else -inf
        if seen.max() < 0:
            continue
        for token in range(tokens):
            for group in range(groups):
                for head in range(group * sharing, (group + 1) * sharing):
                    score = seen[token]
                    for k in range(size):
                        score += q[head, k] * blocks[block, token, 0, group, k]
                    weights[head, token] = score * scale
        for head in range(heads):
            best = y[head, size + 1]
            for token in range(tokens):
                best = max(best, weights[head, token])
            kept, y[head, size + 1] = math.exp(y[head, size + 1] - best), best
            for k in range(size + 1):
                y[head, k] *= kept
            for token in range(tokens):
                weights[head, token] = math.exp(weights[head, token] - best)
                y[head, size] += weights[head, token]
        for group in range(groups):
            for head in range(group * sharing, (group + 1) * sharing):
                for token in range(tokens):
                    weight = weights[head, token]
                    for k in range(size):
                        y[head, k] += weight * blocks[block, token, 1, group, k]


@numba.njit(parallel=True, nogil=True, fastmath=_ANY_ORDER)
def _attend(q: Array, blocks: Array, table: Array, mask: Array, parts: Array, y: Array) -> None:
    """Split each sequence's blocks among the threads, and then join the `parts` that they find."""
    (splits, sequences, heads, _), size, tokens = parts.shape, q.shape[2], blocks.shape[1]
    for turn in numba.prange(splits * sequences):
        at, split = numba.int64(turn) // splits, numba.int64(turn) % splits
        start, stop = table.shape[1] * split // splits, table.shape[1] * (split + 1) // splits
        own_mask = mask[at, 0, 0, start * tokens : stop * tokens]
        _attend_to_part(q[at], blocks, table[at, start:stop], own_mask, parts[split, at])
    for at in range(sequences):
        for head in range(heads):
            best, total = np.float32(-np.inf), np.float32(0)
            for split in range(splits):
                best = max(best, parts[split, at, head, size + 1])
            for split in range(splits):
                kept = math.exp(parts[split, at, head, size + 1] - best)
                total += kept * parts[split, at, head, size]
                for k in range(size):
                    y[at, head, k] += kept * parts[split, at, head, k]
            for k in range(size):
                y[at, head, k] /= total


@numba.njit(nogil=True, fastmath=_ANY_ORDER)
def _rotate(x: Array, cos: Array, sin: Array, heads: int) -> None:
    half = cos.shape[-1] // 2
    for row in range(len(x)):
        for head in range(heads):
            for k in range(half):
                a, b = x[row, head, k], x[row, head, half + k]
                x[row, head, k] = a * cos[row, 0, k] + b * sin[row, 0, k]
                x[row, head, half + k] = b * cos[row, 0, half + k] + a * sin[row, 0, half + k]


@numba.njit(nogil=True, fastmath=_ANY_ORDER)
def _rms_norm(x: Array, weight: Array, eps: float, y: Array) -> None:
    rows, width = x.shape
    for row in range(rows):
        total = np.float32(0)
        for k in range(width):
            total += x[row, k] * x[row, k]
        scale = np.float32((total / width + eps) ** -0.5)
        for k in range(width):
            y[row, k] = x[row, k] * scale * weight[k]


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
        for kernel in (_matvec, _matmul, _attend, _rotate, _rms_norm):
            kernel.enable_caching()
    return bool(numba.threading_layer() != "workqueue")


def bits_of(weight: Tensor) -> Array:
    return weight.view(_BITS[weight.dtype]).numpy()


def matmul(x: Tensor, bits: Array) -> Tensor:
    y = np.empty((x.shape[0], len(bits)), np.float32)
    _use_torchs_threads()
    (_matvec if len(y) == 1 else _matmul)(_array(x), bits, y)
    return torch.from_numpy(y)


def attend(q: Tensor, blocks: Tensor, table: Tensor, mask: Tensor) -> Tensor:
    sequences, heads, size = q.shape
    y = np.zeros((sequences, heads, size), np.float32)
    parts = np.zeros((_use_torchs_threads(), sequences, heads, size + 2), np.float32)
    parts[..., -1] = -np.inf
    _attend(_array(q), blocks.numpy(), table.numpy(), mask.numpy(), parts, y)
    return torch.from_numpy(y)


def rotate(x: Tensor, rotation: Tensor, heads: int) -> Tensor:
    _rotate(x.numpy(), *rotation.numpy(), heads)
    return x


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, width = np.empty(x.shape, np.float32), x.shape[-1]
    _rms_norm(_array(x).reshape(-1, width), _array(weight), eps, y.reshape(-1, width))
    return torch.from_numpy(y)


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy())


def _use_torchs_threads() -> int:
    """Each calling thread has its own setting, which is slow to change or even to read."""
    if (threads := torch.get_num_threads()) != getattr(_caller, "threads", None):
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        _caller.threads = threads
    return threads
