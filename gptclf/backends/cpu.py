"""What is fast on an x86 CPU: prepacked weights, int8, a fused GELU, and care with threads.

The operators of oneDNN are private to torch, which is why pyproject.toml bounds its version.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.backends.base import (
    Adapter,
    Backend,
    FrozenLinear,
    Linear,
    SharedLinear,
    frozen_matmul,
    next_power_of_two,
)

_TYPICAL_ROWS = 64  # picks the packed layout. This one is also the quickest for 1 and 1,024 rows
_INT8_TRAILER = 8  # bytes after each quantized row: its scale and its offset, in fp32
_QUERY_BLOCK, _PROMPT_BLOCK = 32, 64
_MAX_UNFUSED_LENGTH = 1024  # of a text whose attention scores are all held at once
_FEW_LORA_ROWS = 4  # up to which a call to oneDNN costs more than the sums
_MAX_KERNEL_ROWS = 192  # for more, it pays to widen tiles for torch's own matmul
_MAX_STREAMS = 4  # they take turns at Python


class CpuBackend(Backend):
    @cached_property
    def has_bf16(self) -> bool:
        supported = has_onednn() and torch.cpu._is_avx512_bf16_supported()
        return bool(supported and torch.ops.mkldnn._is_mkldnn_bf16_supported())

    @cached_property
    def has_int8(self) -> bool:
        """It is tried with inputs and weights that would overflow, if anything does."""
        if not has_onednn():
            return False
        x = torch.ones(1, 64).index_fill(1, torch.tensor(0), 0)
        weight = torch.tensor([[1.0, 1.0], [1.0, 0.0], [0.0, -1.0]]).repeat(16, 32)
        found = Int8Linear(weight, None, None, self.int8_is_coarse)(x)
        return torch.allclose(found, x @ weight.T, rtol=0.02)

    @property
    def int8_is_coarse(self) -> bool:
        return not torch.cpu._is_vnni_supported()

    @cached_property
    def kernels(self) -> ModuleType | None:
        """They are imported when they are first needed, since that takes half a second."""
        from gptclf.backends import cpu_kernels

        return cpu_kernels if cpu_kernels.start() else None

    def describe(self) -> str:
        why = "" if torch.cuda.is_available() else "; CUDA is not available"
        return f"CPU ({torch.get_num_threads()} threads, {self.training_precision}{why})"

    def frozen_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        activation = _for_precision(activation, dtype)
        if dtype == torch.int8:
            return Int8Linear(weight.float(), bias, activation, self.int8_is_coarse)
        if has_onednn() and (dtype == torch.float32 or self.has_bf16):
            return PackedLinear(weight, bias, activation, dtype, self.device)
        return super().frozen_linear(weight, bias, activation, dtype)

    def shared_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        activation = _for_precision(activation, dtype)
        if dtype == torch.float32 and self.kernels:
            return WideningLinear(weight, bias, activation, self.kernels)
        return super().shared_linear(weight, bias, activation, dtype)

    def mixed_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        return MixedLinear(weight, bias, _for_precision(activation, dtype), dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if (
            torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        ) or not self.kernels:
            return super().rms_norm(x, weight, eps)
        return cast(Tensor, self.kernels.rms_norm(x, weight, eps))

    def rotate(self, x: Tensor, rotation: Tensor, heads: int) -> Tensor:
        if x.requires_grad or x.dtype != torch.float32 or not self.kernels:
            return super().rotate(x, rotation, heads)
        return cast(Tensor, self.kernels.rotate(x, rotation, heads))

    def paged_attention(self, q: Tensor, blocks: Tensor, table: Tensor, mask: Tensor) -> Tensor:
        queries = mask.shape[2]
        if queries == 1 and self.kernels:
            return cast(Tensor, self.kernels.attend(q, blocks, table, mask))
        if queries <= _PROMPT_BLOCK or len(table) > 1:
            return super().paged_attention(q, blocks, table, mask)
        # A part at a time, without the later keys, which the fused kernel would multiply in vain.
        parts, tokens = [], blocks.shape[1]
        for start in range(0, queries, _PROMPT_BLOCK):
            own = slice(start, min(start + _PROMPT_BLOCK, queries))
            seen = table.shape[1] - (queries - own.stop) // tokens
            own_mask = mask[:, :, own, : seen * tokens]
            parts.append(super().paged_attention(q[own], blocks, table[:, :seen], own_mask))
        return torch.cat(parts)

    def square_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        texts, heads, length, head_size = q.shape
        in_blocks = length > 2 * _QUERY_BLOCK and not q.requires_grad
        unfused = q.dtype == torch.bfloat16 and length <= _MAX_UNFUSED_LENGTH
        if not (unfused or in_blocks):
            return super().square_attention(q, k, v)
        future = q.new_full((length, length), -torch.inf).triu(1)
        if unfused:  # plain matmuls are twice as quick as the fused kernel
            grouped = q.reshape(texts * k.shape[1], -1, head_size)
            mask = future.repeat(heads // k.shape[1], 1)
            scores = torch.baddbmm(mask, grouped, k.flatten(0, 1).mT, alpha=head_size**-0.5)
            return (scores.softmax(-1, torch.float32).to(v.dtype) @ v.flatten(0, 1)).view(q.shape)
        # A few queries at a time, because the fused kernel also multiplies the keys that it masks.
        parts = []
        for start in range(0, length, _QUERY_BLOCK):
            own, seen = slice(start, start + _QUERY_BLOCK), slice(start + _QUERY_BLOCK)
            attended = self.attention(q[:, :, own], k[:, :, seen], v[:, :, seen], future[own, seen])
            parts.append(attended.transpose(1, 2))
        return torch.cat(parts, 1).transpose(1, 2)

    def batched_lora(
        self, owners: Tensor, only_owner: int | None, dtype: torch.dtype
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """`embedding_bag` copies no weights, and sums in an order that no other row can change.

        That order matters in int8, where a last bit can tip the rounding of the next input.
        """
        if dtype != torch.int8 and only_owner is not None and len(owners) > _FEW_LORA_ROWS:
            return super().batched_lora(owners, only_owner, dtype)

        @cache
        def bags(inputs: int) -> tuple[Tensor, Tensor]:
            indexes = (owners[:, None] * inputs + torch.arange(inputs)).flatten()
            return indexes, torch.arange(0, len(indexes), inputs)

        def multiply(x: Tensor, matrices: Tensor) -> Tensor:
            (indexes, offsets), table = bags(matrices.shape[1]), matrices.flatten(0, 1)
            return torch.embedding_bag(table, indexes, offsets, per_sample_weights=x.flatten())[0]

        return lambda x, down, up: multiply(multiply(x, down), up)

    def padded_rows(self, rows: int) -> int:
        """oneDNN takes milliseconds to compile kernels for each new number of rows."""
        return rows + -rows % max(4, next_power_of_two(rows) // 32)

    def map[Item, Result](
        self, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Give each batch cores of its own. Sharing them, they would wait after every operation."""
        threads = torch.get_num_threads()
        possible = range(1, min(_MAX_STREAMS, len(items) // 2) + 1)
        streams = max((count for count in possible if threads % count == 0), default=1)
        if streams == 1:
            yield from map(work, items)
            return
        started = threading.Barrier(streams + 1)

        def confine(_: int) -> None:
            torch.get_num_threads()  # a thread's first call takes the process's setting
            torch.set_num_threads(threads // streams)
            started.wait()

        pool = ThreadPoolExecutor(streams)
        try:
            pool.map(confine, range(streams))
            started.wait()
            torch.set_num_threads(threads)  # which the host's other threads would otherwise lose
            yield from pool.map(work, items)
        finally:
            started.abort()
            pool.shutdown(cancel_futures=True)  # idle threads would slow later work


class PackedLinear(FrozenLinear):
    """Keeps the weight in oneDNN's own layout, which saves rearranging it in every call."""

    def prepared(self, weight: Tensor) -> Tensor:
        return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS))

    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        """oneDNN applies a GELU to each tile as it is finished, at a sixth of the usual cost.

        An adapter must act before the GELU. A `BatchedLora` has only the last `rows`, so only
        those are redone.
        """
        adapted = getattr(adapter, "rows", len(x)) if adapter else 0
        too_few_others = adapted and len(x) < adapted + _TYPICAL_ROWS
        if not isinstance(self.activation, nn.GELU) or x.requires_grad or too_few_others:
            return super().forward(x, adapter)
        y = self.product(x.to(self.dtype), "gelu", "tanh")
        if adapted:
            y[-adapted:] = super().forward(x[-adapted:], adapter)
        return y

    def matmul(self, x: Tensor) -> Tensor:
        return frozen_matmul(self, x)

    def product(self, x: Tensor, activation: str = "none", form: str = "") -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return cast(Tensor, multiply(x, self.weight, self.bias, activation, [], form))

    def transposed_product(self, grad: Tensor) -> Tensor:
        return self.transposed.product(grad)

    @cached_property
    def transposed(self) -> PackedLinear:
        return PackedLinear(self.weight.to_dense().T, None, None, self.dtype, self.weight.device)


class WideningLinear(SharedLinear):
    """Multiplies fp32 by 16-bit weights. For a few rows, as fast as memory can deliver them."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, kernels: ModuleType
    ) -> None:
        super().__init__(weight, bias, activation, torch.float32)
        self.kernel = partial(kernels.matmul, bits=kernels.bits_of(self.weight))

    def product(self, x: Tensor) -> Tensor:
        return self.kernel(x) if x.shape[0] <= _MAX_KERNEL_ROWS else super().product(x)


class Int8Linear(Linear):
    """Multiplies in 8-bit integers, but takes and returns fp32. No gradient passes through it.

    Weights have a scale for each output. Inputs have a scale and an offset for each token, so that
    no token's rounding depends on another's.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, coarse: bool
    ) -> None:
        """Without VNNI it must be `coarse`, since two products are then added in only 16 bits."""
        largest = weight.abs().amax(1)
        if coarse:
            pairs = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
            largest = largest.maximum(pairs.sum(2).abs().amax(1))
        scales = largest.clamp(min=1e-12) / 127
        rounded = (weight / scales[:, None]).round_()
        # These zeros meet each row's trailer, so that the quantized rows need no copy.
        padded = F.pad(rounded.to(torch.int8), (0, _INT8_TRAILER))
        packed = torch.ops.onednn.qlinear_prepack(padded, [_TYPICAL_ROWS, padded.shape[1]])
        super().__init__(packed, None, activation, torch.float32)
        self.scales, self.sums = scales, rounded.sum(1) * scales
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.shift = torch.zeros(len(weight)) if bias is None else bias.detach()

    def matmul(self, x: Tensor) -> Tensor:
        # This finds each row's range and rounds to it in one pass: x = scale * byte + offset.
        rows = torch.ops.quantized.embedding_bag_byte_prepack.default(x)
        scale, offset = rows[:, -_INT8_TRAILER:].contiguous().view(torch.float32).chunk(2, 1)
        y = torch.ops.onednn.qlinear_pointwise.default(
            rows, 1.0, 0, self.weight, self.scales, self.zero_points, None, 1.0, 0, torch.float32,
            "none", [], "",
        )  # fmt: skip
        return torch.addcmul(self.shift, y, scale, out=y).addcmul_(offset, self.sums)


class MixedLinear(Linear):
    """Does what autocast does, but allocates the cast weight and the gradient only once.

    Allocating them anew would cost a third of each step of `full`.
    """

    @cached_property
    def buffers_for_step(self) -> tuple[Tensor, Tensor]:
        return torch.empty_like(self.weight, dtype=self.dtype), torch.empty_like(self.weight)

    def matmul(self, x: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and self.weight.requires_grad):
            return super().matmul(x)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        y = _MixedMatmul.apply(x, self.weight, bias, self.buffers_for_step)
        return cast(Tensor, y)


class _MixedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, buffers: tuple[Tensor, Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffers = buffers
        return F.linear(x, buffers[0].copy_(weight), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (cast_weight, gradient) = ctx.saved_tensors, ctx.buffers
        if weight.grad is None:
            weight.grad = gradient.copy_(grad.T @ x)
        else:
            weight.grad += grad.T @ x
        return grad @ cast_weight, None, grad.sum(0) if ctx.needs_input_grad[2] else None, None


class _InPlaceGelu(nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        gelu = F.gelu if x.requires_grad else torch.ops.aten.gelu_.default
        return cast(Tensor, gelu(x, approximate=self.approximate))


def _for_precision(activation: nn.Module | None, dtype: torch.dtype) -> nn.Module | None:
    """The exact GELU is several times as quick as GPT-2's tanh form, and within 0.0005 of it.

    That is less than bf16 and int8 round away.
    """
    if not isinstance(activation, nn.GELU):
        return activation
    return _InPlaceGelu("tanh" if dtype == torch.float32 else "none")


def has_onednn() -> bool:
    """Return whether this is an x86 CPU for which oneDNN can prepack weights."""
    return torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def trim_heap() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
