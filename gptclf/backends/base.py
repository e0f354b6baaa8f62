"""What a backend provides, in plain PyTorch. cpu.py and cuda.py override what they do faster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.choices import Precision
from gptclf.process import available_memory

# (a projection's input, its output) -> the output with the adapter's contribution added
Adapter = Callable[[Tensor, Tensor], Tensor]

ACTIVATION_BUDGET = 3 * 2**29  # bytes
_MIN_TILE_ROWS = 256


class Linear(nn.Module):
    """Replaces a model's `Projection`, and does its matmul in another precision or layout.

    This one keeps the fp32 parameters, so that they can be trained, and casts them in each call.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.activation = weight, bias, activation
        self.dtype = dtype  # of the inputs and outputs

    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        x = x if x.dtype is self.dtype else x.to(self.dtype)  # which costs even when idle
        y = adapter(x, self.matmul(x)) if adapter else self.matmul(x)
        return y if self.activation is None else cast(Tensor, self.activation(y))

    def matmul(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return F.linear(x, self.weight.to(self.dtype), bias)


class FrozenLinear(Linear):
    """Casts the weights once. They cannot be trained, but gradients pass through to the input."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: nn.Module | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        weight = self.prepared(weight.detach().to(device, dtype).contiguous())
        bias = None if bias is None else bias.detach().to(device, dtype)
        super().__init__(weight, bias, activation, dtype)

    def prepared(self, weight: Tensor) -> Tensor:
        return weight

    def matmul(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class SharedLinear(Linear):
    """Multiplies in another dtype than its weights have, and keeps no copy of them.

    Each call converts the weights a tile at a time, and so does the backward pass.
    """

    tile_size = 2**20  # weights

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> None:
        bias = None if bias is None else bias.detach().to(dtype)
        super().__init__(weight.detach(), bias, activation, dtype)

    def matmul(self, x: Tensor) -> Tensor:
        y = frozen_matmul(self, x)
        return y if self.bias is None else y + self.bias

    def product(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), len(self.weight))
        for outputs, tile in self._tiles():
            torch.mm(x, tile.T, out=y[:, outputs])
        return y

    def transposed_product(self, grad: Tensor) -> Tensor:
        x = grad.new_zeros(len(grad), self.weight.shape[1])
        for outputs, tile in self._tiles():
            x.addmm_(grad[:, outputs], tile)
        return x

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        outputs, inputs = self.weight.shape
        rows = min(max(self.tile_size // inputs, _MIN_TILE_ROWS), outputs)
        buffer = self.weight.new_empty(rows, inputs, dtype=self.dtype)
        for start in range(0, outputs, rows):
            tile = self.weight[start : start + rows]
            yield slice(start, start + rows), buffer[: len(tile)].copy_(tile)


class HasProducts(Protocol):
    def product(self, x: Tensor) -> Tensor:
        """Return x @ weight.T."""

    def transposed_product(self, grad: Tensor) -> Tensor:
        """Return grad @ weight."""


def frozen_matmul(layer: HasProducts, x: Tensor) -> Tensor:
    """Return the layer's product, through which gradients pass without a saved copy of a weight."""
    if x.requires_grad:
        return cast(Tensor, _FrozenMatmul.apply(x, layer))
    return layer.product(x)


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: HasProducts) -> Tensor:
        ctx.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed_product(grad), None


class Backend:
    # These make the matmuls large enough for their peak rate, and keep them in a CPU's cache.
    tokens_per_batch = 2048
    tokens_per_bulk_batch = 1024  # of a multi-head pass, whose activations are fp32 even in int8
    tokens_per_served_batch = 512  # smaller still, because requests are waiting for it
    prompt_tokens_per_step = 128  # so that a long prompt does not stall the other streams
    max_graphed_rows = 0  # in a served batch that is worth replaying as a graph
    # Where torch keeps the precision of fp32 matmuls.
    matmul_flags: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def has_bf16(self) -> bool:
        """Whether the hardware multiplies bf16 natively. Emulated, it is slower than fp32."""
        return False

    @property
    def has_int8(self) -> bool:
        return False

    @property
    def int8_is_coarse(self) -> bool:
        return False

    @property
    def training_precision(self) -> Precision:
        return "bf16" if self.has_bf16 else "fp32"

    def describe(self) -> str:
        return str(self.device)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type != "cpu")

    def free_memory(self) -> int:
        """Return the bytes that the device could still give to this process."""
        return available_memory()

    def activation_budget(self) -> int:
        """Return the bytes that training may take for its activation cache, and for a step."""
        return ACTIVATION_BUDGET

    def rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the CPU and this device, and afterwards give the host program its own state back."""
        cpu_state, device_state = torch.get_rng_state(), self.rng_state()
        torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
        self.set_rng_state(torch.Generator(self.device).manual_seed(seed).get_state())
        try:
            yield
        finally:
            self.set_rng_state(device_state)
            torch.set_rng_state(cpu_state)

    def freeze(self, module: nn.Module, dtype: torch.dtype, *, may_copy: bool = True) -> None:
        """Replace the module's projections with quick ones that cannot be trained.

        Unless they `may_copy` the weights into a quicker form, they read them where they lie.
        """

        def make(
            weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
        ) -> Linear:
            # A wider copy of 16-bit weights would only take longer to read.
            if dtype == torch.int8 or (may_copy and dtype.itemsize <= weight.itemsize):
                return self.frozen_linear(weight, bias, activation, dtype)
            if dtype == weight.dtype:
                return FrozenLinear(weight, bias, activation, dtype, self.device)
            return self.shared_linear(weight, bias, activation, dtype)

        _replace_linears(module, make, dtype)

    def autocast(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Replace the module's projections with trainable ones that multiply in `dtype`."""
        if dtype != torch.float32:
            _replace_linears(module, self.mixed_linear, dtype)

    def frozen_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        return FrozenLinear(weight, bias, activation, dtype, self.device)

    def shared_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        return SharedLinear(weight, bias, activation, dtype)

    def mixed_linear(
        self, weight: Tensor, bias: Tensor | None, activation: nn.Module | None, dtype: torch.dtype
    ) -> Linear:
        return Linear(weight, bias, activation, dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def rotate(self, x: Tensor, rotation: Tensor, heads: int) -> Tensor:
        """Turn the first `heads` of x [T, all heads, D] to their positions, perhaps in place."""
        (cos, sin), channels = rotation.unbind(), rotation.shape[-1]  # in most models, all of D
        part = x[:, :heads, :channels]
        turned = torch.addcmul(part * cos, part.roll(channels // 2, -1), sin)
        x = x.clone() if x.requires_grad else x
        x[:, :heads, :channels] = turned
        return x

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Attend with q [B, H, queries, D] over k and v [B, G, keys, D]."""
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)

    def causal_attention(
        self, q: Tensor, kv: Tensor, starts: Tensor, groups: Sequence[tuple[int, int]], window: int
    ) -> Tensor:
        """Attend within padded texts that lie end to end. See `Causal` for the arguments."""
        parts, start = [], 0
        for texts, length in groups:
            rows = slice(start, start := start + texts * length)
            queries = q[rows].unflatten(0, (texts, length)).transpose(1, 2)
            k, v = kv[rows].unflatten(0, (texts, length)).permute(2, 0, 3, 1, 4)
            if 0 < window < length:
                cells = torch.arange(length, device=q.device)
                mask = as_mask(cells[:, None] - cells, window).to(q.dtype)
                attended = self.attention(queries, k, v, mask)
            else:
                attended = self.square_attention(queries, k, v)
            parts.append(attended.transpose(1, 2).flatten(0, 1))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def square_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attention(q, k, v, causal=True)

    def paged_attention(self, q: Tensor, blocks: Tensor, table: Tensor, mask: Tensor) -> Tensor:
        """Attend with q [B * Q, H, D] over the blocks that `table` [B, N] picks. See `Paged`."""
        sequences, (_, _, _, kv_heads, head_size) = len(table), blocks.shape
        found = blocks.index_select(0, table.flatten()).view(sequences, -1, 2, kv_heads, head_size)
        k, v = found.permute(2, 0, 3, 1, 4).unbind()
        if len(q) == sequences:  # one token's heads can pass as the queries of the keys they share
            grouped = q.view(sequences, kv_heads, -1, head_size)
            return self.attention(grouped, k, v, mask).reshape(q.shape)
        queries = q.unflatten(0, (sequences, -1)).transpose(1, 2)
        return self.attention(queries, k, v, mask).transpose(1, 2).flatten(0, 1)

    def batched_lora(
        self, owners: Tensor, only_owner: int | None, dtype: torch.dtype
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Return a function of (x, down, up) whose row i is x[i] @ down[owners[i]] @ up[owners[i]].

        `only_owner` is the owner of every row, if they all have the same one.
        """
        if only_owner is not None:
            return lambda x, down, up: x @ down[only_owner] @ up[only_owner]
        return lambda x, down, up: (x[:, None] @ down[owners] @ up[owners])[:, 0]

    def padded_rows(self, rows: int) -> int:
        """Return the number of rows to pad a batch to, so that the backend meets few shapes."""
        return rows

    def static_size(self, size: int, at_least: int = 1) -> int:
        """Round up an axis of a decoding step, if the backend replays such steps as graphs."""
        return max(next_power_of_two(size), at_least) if self.max_graphed_rows else size

    def graphed[Function: Callable[..., Any]](self, function: Function) -> Function | None:
        """Return the function as replayed graphs, if the backend has them. See `CudaGraphs`."""
        return None

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Within this, fp32 matmuls are really fp32, even if the host program chose TF32 or bf16.

        Those would move the logits by more than the gate's near-tie margin.
        """
        chosen = self.matmul_flags.fp32_precision
        if reduced := chosen not in ("none", "ieee"):
            self.matmul_flags.fp32_precision = "ieee"
        try:
            yield
        finally:
            if reduced:
                self.matmul_flags.fp32_precision = chosen

    def map[Item, Result](
        self, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Run independent batches, side by side where that is faster."""
        return map(work, items)


def as_mask(distances: Tensor, window: int) -> Tensor:
    """Return what to add to attention's scores, given how far each key lies before its query."""
    seen = (distances >= 0) & (distances < window) if window else distances >= 0
    return torch.where(seen, 0.0, -torch.inf)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _replace_linears(module: nn.Module, make: Callable[..., Linear], dtype: torch.dtype) -> None:
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, make(child.weight, child.bias, child.activation, dtype))
