"""All that is particular to CUDA: flash attention, CUDA graphs, and uploads that do not wait.

The first two have not run on a GPU yet, so they are off unless GPTCLF_TUNED_CUDA is 1.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from gptclf.backends.base import Backend, Linear, SharedLinear, next_power_of_two

PLAIN_CALLS = 2  # with a shape, before it is captured. They also let the libraries set up
MAX_GRAPHS = 64
_MAX_GRAPHED_ROWS = 256
_MAX_COUNTED_SHAPES = 4096
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CAPTURING = threading.Lock()  # torch allows one capture at a time


class CudaBackend(Backend):
    tokens_per_batch = tokens_per_bulk_batch = 8192
    prompt_tokens_per_step = 1024
    tokens_per_served_batch = 4096
    matmul_flags = torch.backends.cuda.matmul

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.fast_kernels = os.environ.get("GPTCLF_TUNED_CUDA") == "1"
        self.max_graphed_rows = _MAX_GRAPHED_ROWS if self.fast_kernels else 0

    @cached_property
    def has_bf16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def describe(self) -> str:
        return f"CUDA ({torch.cuda.get_device_name(self.device)}, {self.training_precision})"

    def upload(self, tensor: Tensor) -> Tensor:
        return super().upload(tensor.pin_memory() if tensor.is_cpu and tensor.numel() else tensor)

    def free_memory(self) -> int:
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

    def activation_budget(self) -> int:
        return self.free_memory() // 3

    def rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    def shared_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        native = weight.dtype == torch.float16 or self.has_bf16
        kind = SplitLinear if dtype == torch.float32 and native else CastingLinear
        return kind(weight, bias, activation, dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Keep torch to its flash and memory-efficient kernels.

        In bf16 it would prefer cuDNN, which plans each new shape for up to half a second. With
        grouped keys in fp32 it would fall back to plain matmuls, some of which need a C compiler.
        """
        shape, kv_heads = q.shape, k.shape[1]
        texts, heads, queries, head_size = shape
        if queries == 1 and mask is None:  # one token's heads can share their keys uncopied
            q, causal = q.reshape(texts, kv_heads, -1, head_size), False
        elif heads != kv_heads:
            k, v = (part.repeat_interleave(heads // kv_heads, 1) for part in (k, v))
        with sdpa_kernel(_NOT_CUDNN) if q.dtype == torch.bfloat16 else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).reshape(shape)

    def causal_attention(
        self, q: Tensor, kv: Tensor, starts: Tensor, groups: Sequence[tuple[int, int]], window: int
    ) -> Tensor:
        """Flash attention takes texts of every length in one call."""
        (k, v), longest = kv.unbind(1), groups[-1][1]
        suits = q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0 and not 0 < window < longest
        if not (self.fast_kernels and suits):
            return super().causal_attention(q, kv, starts, groups, window)
        flash = torch.ops.aten._flash_attention_forward.default
        return cast(Tensor, flash(q, k, v, starts, starts, longest, longest, 0.0, True, False)[0])

    def padded_rows(self, rows: int) -> int:
        return max(16, next_power_of_two(rows)) if rows <= self.max_graphed_rows else rows

    def graphed[Function: Callable[..., Any]](self, function: Function) -> Function | None:
        return cast(Function, CudaGraphs(function)) if self.fast_kernels else None


class CastingLinear(SharedLinear):
    tile_size = 2**26


class SplitLinear(CastingLinear):
    """Multiplies fp32 by 16-bit weights on the tensor cores, without rounding it to 16 bits.

    Each row becomes two in the weights' dtype: its rounding, and what that left over. Their
    products are summed in fp32. A step that waits for the weights to be read takes no longer.
    """

    def product(self, x: Tensor) -> Tensor:
        weight, rows, scale = self.weight, len(x), None
        if weight.dtype == torch.float16:  # whose range is too narrow for some activations
            scale = x.abs().amax(1, keepdim=True).clamp_(min=1e-30).mul_(2**-10)
            x = x / scale
        parts = weight.new_empty(2 * rows, x.shape[1])
        torch.sub(x, parts[:rows].copy_(x), out=parts[rows:])
        both = torch.mm(parts, weight.T, out_dtype=torch.float32)
        y = both[:rows] + both[rows:]
        return y if scale is None else y.mul_(scale)


class CudaGraphs:
    """Calls a function by replaying a CUDA graph, once its arguments' shapes have recurred.

    Small work on a GPU is mostly the launching of kernels, which a graph does all at once. The
    function must not read a tensor's values or upload any. Its arguments are tensors on the device
    and hashable values, perhaps in tuples. Any other tensor that it uses must stay in place.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        shapes = tree_map_only(Tensor, lambda tensor: (*tensor.shape, tensor.dtype), arguments)
        with self._lock:
            if shapes not in self.graphs:
                if len(self._calls) >= _MAX_COUNTED_SHAPES:
                    self._calls.clear()
                self._calls[shapes] += 1
                if self._calls[shapes] <= PLAIN_CALLS or len(self.graphs) >= MAX_GRAPHS:
                    return self.function(*arguments)
                self.graphs[shapes] = self._capture(tree_map_only(Tensor, torch.clone, arguments))
            graph, inputs, result = self.graphs[shapes]
            for captured, given in zip(inputs, _tensors(arguments), strict=True):
                captured.copy_(given)
            graph.replay()
            return tree_map_only(Tensor, torch.clone, result)  # the graphs share their memory

    def _capture(self, arguments: Any) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier, _, _ in self.graphs.values()), None)
        with _CAPTURING, torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            result = self.function(*arguments)
        return graph, _tensors(arguments), result


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
