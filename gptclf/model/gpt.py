"""The decoder. `GPT.run` is the only loop over its blocks, for generation and classification alike.

In the shapes, T counts the tokens of a batch, which lie end to end on one axis, and W is the width.
There are H query heads and G heads of keys and values, each of size D.

How to attend and which adapters to add are arguments, never state. One set of weights can therefore
generate for one caller and classify for another.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.backends import backend_for
from gptclf.backends.base import Adapter
from gptclf.model.config import ModelConfig
from gptclf.model.rotary import on_device, rotation

# (layer, queries [T, H, D], keys and values [T, 2, G, D], the layer's window or 0) -> [T, H, D]
Attend = Callable[[int, Tensor, Tensor, int], Tensor]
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
        y = F.linear(x, self.weight.float(), self.bias)
        if adapter:
            y = adapter(x, y)
        return y if self.activation is None else cast(Tensor, self.activation(y))


class Gated(nn.Module):
    """The activation of the first half of the features scales the second half, as in SwiGLU."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.split_with_sizes([x.shape[1] // 2] * 2, 1)
        scale: Tensor = self.activation(gate)
        return scale * up if scale.requires_grad else scale.mul_(up)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, offset: bool) -> None:
        """With `offset`, its weights are saved as their distance from one."""
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.ones(size)), eps, offset

    def forward(self, x: Tensor) -> Tensor:
        weight = 1 + self.weight if self.offset else self.weight
        return backend_for(x.device).rms_norm(x, weight, self.eps)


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
        if config.post_norms:
            self.attn_post_norm, self.mlp_post_norm = _norm(config, width), _norm(config, width)

    def before_attention(
        self, x: Tensor, rope: Tensor | None, adapters: Adapters
    ) -> tuple[Tensor, Tensor]:
        """Turn x [T, W] into queries [T, H, D], and keys and values [T, 2, G, D]."""
        config, rows = self.config, x.shape[0]
        heads, kv_heads, size = config.heads, config.kv_heads, config.head_size
        qkv = self.qkv(self.attn_norm(x), adapters.get("qkv")).view(
            rows, heads + 2 * kv_heads, size
        )
        dtype = qkv.dtype
        if config.qk_norm:
            q, k, v = qkv.float().split_with_sizes([heads, kv_heads, kv_heads], 1)
            qkv = torch.cat([self.q_norm(q) * config.query_scale, self.k_norm(k), v], 1)
        if rope is not None:
            qkv = backend_for(x.device).rotate(qkv, rope, heads + kv_heads)
        q, kv = qkv.to(dtype).split_with_sizes([heads, 2 * kv_heads], 1)
        return q, kv.view(rows, 2, kv_heads, size)

    def after_attention(self, x: Tensor, attended: Tensor, adapters: Adapters) -> Tensor:
        # x stays fp32, because a few of its channels are so large that bf16 would lose the rest.
        post_norms = self.config.post_norms
        y = self.attn_out(attended.flatten(1), adapters.get("attn_out"))
        x = x + (self.attn_post_norm(y.float()) if post_norms else y)
        hidden = self.mlp_in(self.mlp_norm(x), adapters.get("mlp_in"))
        y = self.mlp_out(hidden, adapters.get("mlp_out"))
        return cast(Tensor, x + (self.mlp_post_norm(y.float()) if post_norms else y))


class Layer(NamedTuple):
    """One step of a forward pass."""

    number: int
    block: Block
    adapters: Adapters


class GPT(nn.Module):
    """The body is everything but `out_head`, which here maps to the vocabulary.

    Its matrices keep the dtype that they were saved in. Norms, biases and hidden states are fp32.
    """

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

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor,
        adapters: Sequence[Adapters] = (),
        is_long: Tensor | None = None,
    ) -> Tensor:
        """Return the next token's logits [rows, vocabulary] for some rows of a batch."""
        x = self.add_positions(self.embed(tokens), positions)
        x = last(self.run(x, positions, attend, self.layers(adapters), rows, is_long))
        return cast(Tensor, self.out_head(self.final_norm(x)))

    def run(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        layers: Sequence[Layer],
        keep_rows: Tensor | None = None,
        is_long: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Pass x [T, W] through the layers, and yield it after each.

        Nothing attends to the last layer's output, so it is computed only for `keep_rows`.
        """
        windows = [self.config.window_of(layer.number) for layer in layers]
        ropes = {window: self.rope(positions, window, is_long) for window in set(windows)}
        for (number, block, adapters), window in zip(layers, windows, strict=True):
            attended = attend(number, *block.before_attention(x, ropes[window], adapters), window)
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

    def embed(self, tokens: Tensor) -> Tensor:
        x: Tensor = self.token_embedding(tokens).float()
        return x if self.config.embedding_scale == 1 else x * self.config.embedding_scale

    def add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        """Add learned positions to embeddings [T, W], if the model has them."""
        return x if self.position_embedding is None else x + self.position_embedding(positions)

    def rope(self, positions: Tensor, window: int, is_long: Tensor | None = None) -> Tensor | None:
        """Return the rotation for the layers with this window, if the model has rotary positions.

        `is_long` [T] says which rows belong to a text that has outgrown the short context.
        """
        config, device = self.config, positions.device
        if not config.rope_frequencies:
            return None
        own = config.window_rope_frequencies if window else ()
        frequencies = on_device(own or config.rope_frequencies, device)
        if is_long is not None:
            long = on_device(config.long_rope_frequencies, device)
            frequencies = torch.where(is_long[:, None], long, frequencies)
        return rotation(positions, frequencies, config.rope_scale)

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    @property
    def itemsize(self) -> int:
        """The bytes of one weight of its matrices."""
        return self.token_embedding.weight.itemsize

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
    if config.norm == "layer":
        return nn.LayerNorm(size, config.norm_eps)
    return RMSNorm(size, config.norm_eps, config.norm_offset)


def _table(rows: int, width: int) -> nn.Embedding:
    # It is left empty for a checkpoint to fill. Random values on `meta` cost a second of imports.
    return cast(nn.Embedding, nn.Embedding.from_pretrained(torch.empty(rows, width)))
