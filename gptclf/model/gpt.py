"""The decoder, for GPT-2 and the Llama family alike.

T counts the tokens of a packed batch, and W is the width. There are H query heads and G heads of
keys and values, each of size D.

A block is told how to attend and which adapter to add, and holds neither as state. That lets
one set of weights generate for one caller and classify for another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# (queries [T, H, D], keys and values [T, 2, G, D]) -> [T, H, D]
Attend = Callable[[Tensor, Tensor], Tensor]
# Cosines and sines [2, T, 1, D] for the tokens' positions. None where positions are learned.
Rotation = Tensor | None
# (a projection's name, the projection, its input) -> what it gives with an adapter.
# One that acts on only so many of the last rows says so in `last_rows`.
Adapt = Callable[[str, nn.Linear, Tensor], Tensor]

_ROWS_WORTH_A_PRODUCT = 64


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    norm_eps: float
    biased: tuple[str, ...]  # which of the MODULES
    # The Llama family has rotary positions, and with them RMS norms and a gated MLP.
    frequencies: tuple[float, ...] = ()
    qk_norm: bool = False

    @property
    def llama(self) -> bool:
        return bool(self.frequencies)

    def norm(self, size: int) -> nn.Module:
        return (nn.RMSNorm if self.llama else nn.LayerNorm)(size, self.norm_eps)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, size, inner = shape.width, shape.head_size, shape.mlp_width
        all_heads = shape.heads + 2 * shape.kv_heads
        self.attn_norm = shape.norm(width)
        self.qkv = nn.Linear(width, all_heads * size, "qkv" in shape.biased)
        if shape.qk_norm:
            self.q_norm, self.k_norm = shape.norm(size), shape.norm(size)
        self.attn_out = nn.Linear(shape.heads * size, width, "attn_out" in shape.biased)
        self.mlp_norm = shape.norm(width)
        self.mlp_in = nn.Linear(width, inner * (1 + shape.llama), "mlp_in" in shape.biased)
        self.mlp_out = nn.Linear(inner, width, "mlp_out" in shape.biased)

    def forward(
        self, x: Tensor, rotation: Rotation, attend: Attend, adapter: Adapt | None = None
    ) -> Tensor:
        return self.finish(x, attend(*self.begin(x, rotation, adapter)), adapter)

    def begin(
        self, x: Tensor, rotation: Rotation, adapter: Adapt | None = None
    ) -> tuple[Tensor, Tensor]:
        """x [T, W] -> queries [T, H, D], keys and values [T, 2, G, D]."""
        shape = self.shape
        qkv = self._project("qkv", self.attn_norm(x), adapter).unflatten(1, (-1, shape.head_size))
        q, kv = qkv.split([shape.heads, 2 * shape.kv_heads], 1)
        if rotation is None:
            return q, kv.unflatten(1, (2, -1))
        k, v = kv.chunk(2, 1)
        if shape.qk_norm:
            q, k = self.q_norm(q.float()), self.k_norm(k.float())
        q, k = (_rotate(part, rotation).to(v.dtype) for part in (q, k))
        return q, torch.stack([k, v], 1)

    def finish(self, x: Tensor, attended: Tensor, adapter: Adapt | None = None) -> Tensor:
        # x stays fp32: a few residual channels are large enough for bf16 to lose the rest.
        x = x + self._project("attn_out", attended.flatten(1), adapter)
        normed = self.mlp_norm(x)
        if self.shape.llama:
            gate, inner = self._project("mlp_in", normed, adapter).chunk(2, 1)
            inner = F.silu(gate) * inner if gate.requires_grad else F.silu(gate).mul_(inner)
        else:
            inner = self._gelu(normed, adapter)
        return x + self._project("mlp_out", inner, adapter)

    def _gelu(self, x: Tensor, adapter: Adapt | None) -> Tensor:
        """A frozen projection has a quicker way, for the rows that meet no adapter."""
        fused = getattr(self.mlp_in, "then_gelu", None)
        adapted = getattr(adapter, "last_rows", len(x)) if adapter else 0
        if not fused or (adapted and len(x) < adapted + _ROWS_WORTH_A_PRODUCT):
            y = self._project("mlp_in", x, adapter)
            # On a CPU the exact form is several times as quick as GPT-2's tanh form. They are
            # within 0.0005, which is less than bf16 and int8 round away.
            rounded = y.dtype == torch.bfloat16 or hasattr(self.mlp_in, "packed")
            form = "none" if y.is_cpu and rounded else "tanh"
            gelu = F.gelu if y.requires_grad else torch.ops.aten.gelu_.default
            return cast(Tensor, gelu(y, approximate=form))
        inner: Tensor = fused(x)
        if adapted:
            inner[-adapted:] = self._gelu(x[-adapted:], adapter)
        return inner

    def _project(self, name: str, x: Tensor, adapter: Adapt | None) -> Tensor:
        layer = getattr(self, name)
        y: Tensor = layer(x) if adapter is None else adapter(name, layer, x)
        return y


class GPT(nn.Module):
    """The body is everything but `out_head`, which here maps to the vocabulary."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.token_embedding = _table(shape.vocabulary, shape.width)
        self.position_embedding = None if shape.llama else _table(shape.context, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = shape.norm(shape.width)
        self.out_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    @property
    def precision(self) -> torch.dtype:
        """That of the projections' inputs and outputs."""
        return self.block(0).qkv.weight.dtype

    @property
    def products(self) -> torch.dtype:
        """The same as `precision`, except for int8, which takes and gives fp32."""
        return torch.int8 if hasattr(self.block(0).qkv, "packed") else self.precision

    def block(self, layer: int) -> Block:
        block = self.blocks[layer]
        assert isinstance(block, Block)
        return block

    def place(self, x: Tensor, positions: Tensor) -> Tensor:
        """Embeddings [T, W], with their learned positions if the model has any."""
        return x if self.position_embedding is None else x + self.position_embedding(positions)

    def rotation(self, positions: Tensor) -> Rotation:
        if not self.shape.llama:
            return None
        angles = positions[:, None, None] * _on_device(self.shape.frequencies, positions.device)
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend_in: Callable[[int], Attend],
        rows: Tensor | slice = slice(None),
    ) -> Tensor:
        """Next-token logits [rows, vocabulary]. `attend_in` gives each layer's attention."""
        x, rotation = self.place(self.token_embedding(tokens), positions), self.rotation(positions)
        last = self.shape.layers - 1
        for layer in range(last):
            x = self.block(layer)(x, rotation, attend_in(layer))
        attended = attend_in(last)(*self.block(last).begin(x, rotation))
        x = self.block(last).finish(x[rows], attended[rows])  # no later block reads the others
        logits: Tensor = self.out_head(self.final_norm(x))
        return logits


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    return torch.addcmul(x * rotation[0], x.roll(x.shape[-1] // 2, -1), rotation[1])


def _table(rows: int, width: int) -> nn.Embedding:
    # Left empty for a checkpoint to fill: random values on `meta` cost a second of imports.
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.empty(rows, width))
    return table
