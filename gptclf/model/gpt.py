"""The decoder. `GPT.run` is the only loop over its blocks, for generation and classification alike.

In the shapes, T counts the tokens of a batch, which lie end to end on one axis, and W is the width.
There are H query heads and G heads of keys and values, each of size D.

How to attend and which adapters to add are arguments, never state. One set of weights can therefore
generate for one caller and classify for another.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.model.batch import Batch
from gptclf.model.config import ModelConfig

# (layer, queries [T, H, D], keys and values [T, 2, G, D]) -> [T, H, D]
Attend = Callable[[int, Tensor, Tensor], Tensor]
# (a projection's input, its output) -> the output with the adapter's contribution added
Adapter = Callable[[Tensor, Tensor], Tensor]
Adapters = Mapping[str, Adapter]  # of one block, by the projection's name


class Projection(nn.Linear):
    """A linear layer, then any adapter, then any activation.

    This is the plain form. Every `Engine` has `Backend.freeze` replace it with a quicker one.
    """

    def __init__(
        self, inputs: int, outputs: int, bias: bool, activation: nn.Module | None = None
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.activation = activation

    def forward(self, x: Tensor, adapter: Adapter | None = None) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        if adapter:
            y = adapter(x, y)
        return y if self.activation is None else cast(Tensor, self.activation(y))


class Gated(nn.Module):
    """The activation of the first half of the features scales the second half, as in SwiGLU."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, 1)
        scale: Tensor = self.activation(gate)
        return scale * up if scale.requires_grad else scale.mul_(up)


class Block(nn.Module):
    """Attention and then an MLP. The attention itself happens between the two methods."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width, head_size, biased = config.width, config.head_size, config.biased

        self.attn_norm = _norm(config, width)
        all_heads = config.heads + 2 * config.kv_heads
        self.qkv = Projection(width, all_heads * head_size, "qkv" in biased)
        if config.qk_norm:
            self.q_norm, self.k_norm = _norm(config, head_size), _norm(config, head_size)
        self.attn_out = Projection(config.heads * head_size, width, "attn_out" in biased)

        self.mlp_norm = _norm(config, width)
        hidden = config.mlp_width
        activation: nn.Module = nn.SiLU() if config.activation == "silu" else nn.GELU("tanh")
        if config.gated_mlp:
            hidden, activation = 2 * hidden, Gated(activation)
        self.mlp_in = Projection(width, hidden, "mlp_in" in biased, activation)
        self.mlp_out = Projection(config.mlp_width, width, "mlp_out" in biased)

    def before_attention(
        self, x: Tensor, rope: Tensor | None, adapters: Adapters
    ) -> tuple[Tensor, Tensor]:
        """Turn x [T, W] into queries [T, H, D], and keys and values [T, 2, G, D]."""
        config = self.config
        qkv = self.qkv(self.attn_norm(x), adapters.get("qkv")).unflatten(1, (-1, config.head_size))
        q, kv = qkv.split([config.heads, 2 * config.kv_heads], 1)
        if rope is None and not config.qk_norm:
            return q, kv.unflatten(1, (2, -1))
        k, v = kv.chunk(2, 1)
        if config.qk_norm:
            q, k = self.q_norm(q.float()), self.k_norm(k.float())
        if rope is not None:
            q, k = _rotate(q, rope), _rotate(k, rope)
        return q.to(v.dtype), torch.stack([k.to(v.dtype), v], 1)

    def after_attention(self, x: Tensor, attended: Tensor, adapters: Adapters) -> Tensor:
        # x stays fp32, because a few of its channels are so large that bf16 would lose the rest.
        x = x + self.attn_out(attended.flatten(1), adapters.get("attn_out"))
        hidden = self.mlp_in(self.mlp_norm(x), adapters.get("mlp_in"))
        return cast(Tensor, x + self.mlp_out(hidden, adapters.get("mlp_out")))


class Layer(NamedTuple):
    """One step of a forward pass."""

    number: int
    block: Block
    adapters: Adapters


class GPT(nn.Module):
    """The body is everything but `out_head`, which here maps to the vocabulary."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = _table(config.vocab_size, config.width)
        self.position_embedding = None
        if config.learned_positions:
            self.position_embedding = _table(config.context, config.width)
        blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.blocks = cast(Sequence[Block], blocks)
        self.final_norm = _norm(config, config.width)
        self.out_head = Projection(config.width, config.vocab_size, bias=False)

    def forward(self, batch: Batch, attend: Attend, rows: Tensor) -> Tensor:
        """Return the next token's logits [rows, vocabulary] for some rows of a batch."""
        x = self.add_positions(self.token_embedding(batch.tokens), batch.positions)
        x = last(self.run(x, batch.positions, attend, self.layers(), keep_rows=rows))
        return cast(Tensor, self.out_head(self.final_norm(x)))

    def run(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        layers: Sequence[Layer],
        keep_rows: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Pass x [T, W] through the layers, and yield it after each.

        Nothing attends to the last layer's output, so it is computed only for `keep_rows`.
        """
        rope = self.rope(positions) if layers else None
        for number, block, adapters in layers:
            attended = attend(number, *block.before_attention(x, rope, adapters))
            if keep_rows is not None and number == layers[-1].number:
                x, attended = x.index_select(0, keep_rows), attended.index_select(0, keep_rows)
            x = block.after_attention(x, attended, adapters)
            yield x

    def layers(self, adapters: Sequence[Adapters] = ()) -> list[Layer]:
        """Pair each block with its adapters, if there are any."""
        return [
            Layer(number, block, adapters[number] if adapters else {})
            for number, block in enumerate(self.blocks)
        ]

    def add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        """Add learned positions to embeddings [T, W], if the model has them."""
        return x if self.position_embedding is None else x + self.position_embedding(positions)

    def rope(self, positions: Tensor) -> Tensor | None:
        """Return the cosines and sines [2, T, 1, D] of rotary positions, if the model has them."""
        if not (frequencies := self.config.rope_frequencies):
            return None
        angles = positions[:, None, None] * _on_device(frequencies, positions.device)
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    def with_weights(self, replacements: Mapping[str, Tensor]) -> Self:
        """Return a new GPT that shares this one's tensors, except for those replaced."""
        shared = {id(parameter): parameter for parameter in self.parameters()}
        model = copy.deepcopy(self, shared)
        model.load_state_dict({**self.state_dict(), **replacements}, assign=True)
        return model.requires_grad_(False)


def last(outputs: Iterator[Tensor]) -> Tensor:
    """Run a forward pass to its end, without holding on to the earlier layers' outputs."""
    for x in outputs:  # noqa: B007
        pass
    return x


def _norm(config: ModelConfig, size: int) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(size, config.norm_eps)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    return torch.addcmul(x * rope[0], x.roll(x.shape[-1] // 2, -1), rope[1])


@cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


def _table(rows: int, width: int) -> nn.Embedding:
    # It is left empty for a checkpoint to fill. Random values on `meta` cost a second of imports.
    return cast(nn.Embedding, nn.Embedding.from_pretrained(torch.empty(rows, width)))
