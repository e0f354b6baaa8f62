"""The decoder. T counts the tokens of a packed batch; W is the width, of H heads of size D.

A block is told how to attend and which adapter to add, and holds neither as state. That lets
one set of weights generate for one caller and classify for another.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# (queries [T, H, D], keys and values [T, 2, H, D]) -> [T, H, D]
Attend = Callable[[Tensor, Tensor], Tensor]

PROJECTIONS = ("qkv", "attn_out", "mlp_in", "mlp_out")


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    norm_eps: float


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attn_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.attn_out = nn.Linear(shape.width, shape.width)
        self.mlp_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.mlp_in = nn.Linear(shape.width, shape.mlp_width)
        self.mlp_out = nn.Linear(shape.mlp_width, shape.width)

    def forward(self, x: Tensor, attend: Attend, adapter: nn.Module | None = None) -> Tensor:
        return self.finish(x, attend(*self.begin(x, adapter)), adapter)

    def begin(self, x: Tensor, adapter: nn.Module | None = None) -> tuple[Tensor, Tensor]:
        """x [T, W] -> queries [T, H, D], keys and values [T, 2, H, D]."""
        qkv = self._project("qkv", self.attn_norm(x), adapter).unflatten(1, (3, self.heads, -1))
        return qkv[:, 0], qkv[:, 1:]

    def finish(self, x: Tensor, attended: Tensor, adapter: nn.Module | None = None) -> Tensor:
        # x stays fp32: a few residual channels are large enough for bf16 to lose the rest.
        x = x + self._project("attn_out", attended.flatten(1), adapter)
        if adapter is None and (fused := getattr(self.mlp_in, "then_gelu", None)):
            inner = fused(self.mlp_norm(x))
        else:
            inner = F.gelu(self._project("mlp_in", self.mlp_norm(x), adapter), approximate="tanh")
        return x + self._project("mlp_out", inner, adapter)

    def _project(self, name: str, x: Tensor, adapter: nn.Module | None) -> Tensor:
        y: Tensor = getattr(self, name)(x)
        return y if adapter is None else adapter(name, x, y)


class GPT(nn.Module):
    """The body is everything but `out_head`, which here maps to the vocabulary."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.token_embedding = _table(shape.vocabulary, shape.width)
        self.position_embedding = _table(shape.context, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.out_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    @property
    def precision(self) -> torch.dtype:
        """That of the matrix products."""
        return self.block(0).qkv.weight.dtype

    def block(self, layer: int) -> Block:
        block = self.blocks[layer]
        assert isinstance(block, Block)
        return block

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x: Tensor = self.token_embedding(tokens) + self.position_embedding(positions)
        return x

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend_in: Callable[[int], Attend],
        rows: Tensor | slice = slice(None),
    ) -> Tensor:
        """Next-token logits [rows, vocabulary]. `attend_in` gives each layer's attention."""
        x = self.embed(tokens, positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, attend_in(layer))
        logits: Tensor = self.out_head(self.final_norm(x[rows]))
        return logits


def _table(rows: int, width: int) -> nn.Embedding:
    # Left empty for a checkpoint to fill: random values on `meta` cost a second of imports.
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.empty(rows, width))
    return table
