"""What a classifier needs from the frozen base, and the pass that computes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptclf.backends import backend_for
from gptclf.backends.base import next_power_of_two
from gptclf.model.attention import Causal, OneToken
from gptclf.model.batch import Batch, Tokens, in_batches, pack
from gptclf.model.gpt import GPT, last
from gptclf.progress import Reporter

# One normalized vector for each text, at a depth. A depth is the number of blocks passed.
Feature = tuple[Literal["mean", "last", "readout"], int]
Features = dict[Feature, Tensor]  # each [B, W]


@dataclass(frozen=True)
class Needs:
    kv_depth: int = 0  # the keys and values of the blocks up to this depth
    # Before this depth, they give way to the state that `readout_from` reaches after each text.
    readout_at: int = 0
    readout_from: int = 0
    hidden_at: int | None = None  # every token's hidden state at this depth
    pooled: tuple[Feature, ...] = ()  # the mean or the last token, at these depths

    @property
    def depth(self) -> int:
        """The blocks that must be run whole. Keys and values take only a block's first matmul."""
        return max((self.kv_depth - 1, self.hidden_at or 0, *(depth for _, depth in self.pooled)))


EMBEDDINGS = Needs(pooled=(("mean", 0),))  # all that an exit before the first block reads


class Activations(NamedTuple):
    """What was not needed has a size of 0 on its second axis."""

    batch: Batch
    kv: Tensor  # [T, kv_depth - readout_at, 2, G, D], in the backbone's precision
    hidden: Tensor  # [T, W]
    pooled: Tensor  # [B, W for each pooled feature]
    readout: Tensor  # [B, W]

    def padded(self) -> Activations:
        """Add rows and cells that nothing reads, to give them a shape that recurs."""
        tokens, positions, grid, lengths = self.batch
        rows, length = next_power_of_two(len(tokens)), next_power_of_two(grid.shape[1])
        grid = torch.cat([grid, grid[:, -1:].expand(-1, length - grid.shape[1])], 1)
        tokens, positions, kv, hidden = (
            torch.cat([part, part.new_zeros(rows - len(part), *part.shape[1:])])
            for part in (tokens, positions, self.kv, self.hidden)
        )
        return self._replace(batch=Batch(tokens, positions, grid, lengths), kv=kv, hidden=hidden)


@torch.no_grad()
def compute_activations(backbone: GPT, texts: Sequence[Tokens], needs: Needs) -> Activations:
    """Run only as much of the backbone as `needs` calls for."""
    batch = pack(texts, backbone.device)
    x = backbone.add_positions(backbone.embed(batch.tokens), batch.positions)
    causal, all_kv, hidden = Causal.of_batch(batch), x[:, :0], x[:, :0]
    features: Features = {}

    def keep(layer: int, kv: Tensor) -> None:
        nonlocal all_kv
        if layer == 0:
            all_kv = kv.new_empty(len(kv), needs.kv_depth, *kv.shape[1:])
        if layer < needs.kv_depth:
            all_kv[:, layer] = kv

    def attend(layer: int, q: Tensor, kv: Tensor, window: int) -> Tensor:
        keep(layer, kv)
        return causal.attend(layer, q, kv, window)

    outputs = backbone.run(x, batch.positions, attend, backbone.layers()[: needs.depth])
    for depth, x in enumerate(chain([x], outputs)):  # noqa: B020
        features |= pool(x, depth, batch, needs.pooled)
        if depth == needs.hidden_at:
            hidden = x
    if needs.kv_depth > needs.depth:
        rope = backbone.rope(batch.positions, backbone.config.window_of(needs.depth))
        keep(needs.depth, backbone.blocks[needs.depth].before_attention(x, rope, {})[1])
    readout = nothing = x.new_empty(len(texts), 0)
    if needs.readout_at:
        readout = _readout_state(backbone, batch, all_kv, needs)
        all_kv = all_kv[:, needs.readout_at :].contiguous()
    pooled = torch.cat([nothing, *(features[feature] for feature in needs.pooled)], 1)
    return Activations(batch, all_kv, hidden, pooled, readout)


def pooled_features(
    backbone: GPT, texts: Sequence[Tokens], needs: Needs, reporter: Reporter
) -> Tensor:
    """Return `Activations.pooled` for any number of texts, on the CPU."""
    pooled, done = torch.empty(len(texts), len(needs.pooled) * backbone.config.width), 0
    for rows in in_batches(texts, backend_for(backbone.device).tokens_per_batch):
        found = compute_activations(backbone, [texts[row] for row in rows], needs)
        pooled[rows] = found.pooled.float().cpu()
        reporter.progress("Reading the texts", done := done + len(rows), len(texts))
    return pooled


def _readout_state(backbone: GPT, batch: Batch, kv: Tensor, needs: Needs) -> Tensor:
    positions = batch.lengths  # each token's is just after its text
    x = backbone.embed(torch.full_like(positions, needs.readout_from))
    x, layers = backbone.add_positions(x, positions), backbone.layers()[: needs.readout_at]
    return last(backbone.run(x, positions, OneToken(batch, kv).attend, layers))


def pool(x: Tensor, depth: int, batch: Batch, wanted: Sequence[Feature]) -> Features:
    """Take the wanted features of this depth from its hidden states x [T, W]."""
    features: Features = {}
    if ("mean", depth) in wanted:
        features["mean", depth] = batch.mean(normalized(x))
    if ("last", depth) in wanted:
        features["last", depth] = normalized(x[batch.last_rows])
    return features


def normalized(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[1:])
