"""One step of generation: how its tokens are laid out as tensors, and the pass that reads them.

The pass depends only on the shapes of those tensors. On a backend with graphs, a decoding step is
padded to shapes that recur, so that it is captured once and then replayed.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from gptclf.backends import backend_for, upload
from gptclf.inference.kv_pool import BLOCK_TOKENS, SCRATCH_BLOCK, BlockTable
from gptclf.model.attention import Paged, Pages
from gptclf.model.batch import Tokens
from gptclf.model.gpt import GPT, Adapters

# Sequences that decode together are padded to the longest. These bound that waste.
_MIN_PADDED_BLOCKS, _MAX_GROUP_BLOCKS = 16, 2048


class Chunk(NamedTuple):
    """The tokens by which one sequence advances."""

    table: BlockTable
    is_long: bool  # see `GPT.rope`
    tokens: Tokens
    scored: int  # how many of the first get logits, for the prompt's scores
    choosing: int  # how many of the last get logits, for the reply

    @property
    def blocks(self) -> list[int]:
        """Those that its tokens attend to."""
        return self.table.blocks[: (self.table.length + len(self.tokens) - 1) // BLOCK_TOKENS + 1]


class StepInputs(NamedTuple):
    """All that a step reads, besides the weights and the pool."""

    tokens: Tensor  # [T], as are the next three
    positions: Tensor
    slots: Tensor
    is_long: Tensor
    logit_rows: Tensor
    groups: tuple[Pages, ...]


def forward(
    model: GPT,
    adapters: Sequence[Adapters],
    pool: Sequence[Tensor],
    inputs: StepInputs,
    before_layer: Callable[[], None] = lambda: None,
) -> Tensor:
    paged = Paged(pool, inputs.slots, inputs.groups)

    def attend(layer: int, q: Tensor, kv: Tensor, window: int) -> Tensor:
        before_layer()
        return paged.attend(layer, q, kv, window)

    is_long = inputs.is_long.bool() if model.config.long_rope_after else None
    tokens, positions, rows = inputs.tokens, inputs.positions, inputs.logit_rows
    logits: Tensor = model(tokens, positions, attend, rows, adapters, is_long)
    return logits


def lay_out(chunks: Sequence[Chunk], model: GPT) -> tuple[StepInputs, list[slice]]:
    """Return the step's inputs, and where each chunk's logits will lie among its outputs."""
    static_size = backend_for(model.device).static_size
    rows: list[tuple[int, int, int, int]] = []  # each a token, a position, a slot and `is_long`
    logit_rows: list[int] = []
    tables, shapes, places = [], [], [slice(0)] * len(chunks)
    for group in _grouped(chunks):
        first = chunks[group[0]]
        count, length, width = len(group), len(first.tokens), len(first.blocks)
        if length == 1:
            count, width = static_size(count), static_size(width, _MIN_PADDED_BLOCKS)
        table: list[int] = []
        for at in group:
            chunk, start, end = chunks[at], len(rows), len(rows) + length
            for position, token in enumerate(chunk.tokens, chunk.table.length):
                rows.append((token, position, chunk.table.slot(position), chunk.is_long))
            places[at] = slice(len(logit_rows), len(logit_rows) + chunk.scored + chunk.choosing)
            logit_rows += chain(
                range(start, start + chunk.scored), range(end - chunk.choosing, end)
            )
            blocks = chunk.blocks  # padded with one of its own, which no other can fill with NaN
            table += blocks + blocks[:1] * (width - len(blocks))
        rows += [(0, 0, SCRATCH_BLOCK * BLOCK_TOKENS, 0)] * (count - len(group))
        tables.append(table + table[:width] * (count - len(group)))
        shapes.append((count, length))
    if all(length == 1 for _, length in shapes):
        logit_rows += [0] * (len(rows) - len(logit_rows))

    lists = [*zip(*rows, strict=True), logit_rows, *tables]
    whole = upload(list(chain.from_iterable(lists)), model.device)
    tokens, positions, slots, is_long, wanted, *by_group = whole.split(list(map(len, lists)))
    own_positions = positions.split([count * length for count, length in shapes])
    groups = tuple(
        Pages(table.view(shape[0], -1), own.view(shape))
        for table, own, shape in zip(by_group, own_positions, shapes, strict=True)
    )
    return StepInputs(tokens, positions, slots, is_long, wanted, groups), places


def _grouped(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Single tokens attend together if their sequences are about as long. Others attend alone."""
    widths = {at: len(chunk.blocks) for at, chunk in enumerate(chunks) if len(chunk.tokens) == 1}
    groups: list[list[int]] = []
    for at in sorted(widths, key=lambda at: -widths[at]):
        longest = widths[groups[-1][0]] if groups else 0
        is_alike = longest <= max(2 * widths[at], _MIN_PADDED_BLOCKS)
        if groups and is_alike and (len(groups[-1]) + 1) * longest <= _MAX_GROUP_BLOCKS:
            groups[-1].append(at)
        else:
            groups.append([at])
    return groups + [[at] for at in range(len(chunks)) if at not in widths]
