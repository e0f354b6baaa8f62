"""Where a shared pass puts its rows: the texts' tokens, some spare, and the readout tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gptclf.model import attention
from gptclf.model.device import tuned, upload
from gptclf.model.graphs import bucket
from gptclf.model.packing import Tokens, as_grid, trie

FEW_ROWS = 256  # up to which a GPU waits for Python


class Rows(NamedTuple):
    """For B texts on N rows. Each of the first E texts has a readout token."""

    positions: Tensor  # [N]
    grid: Tensor  # [B, L], as in a Layout
    lengths: Tensor  # [B]
    owners: Tensor  # [E]: the place of each token's head in a stack
    only: int | None  # that place, if all have one
    # A text is a line, which ends in its first head's token. Further heads attend apart.
    lines: attention.Lines
    apart: Tensor  # [A]
    visible: Tensor  # [A, N]

    def attend(self, q: Tensor, kv: Tensor) -> Tensor:
        attended = self.lines.attend(q, kv)
        if len(self.apart):
            attended[self.apart] = attention.masked(self.visible, q[self.apart], kv)
        return attended


class Arranged(NamedTuple):
    rows: Rows
    tokens: list[int]  # of the rows before the readout tokens
    paths: list[list[int]]  # each text's rows, with its readout token if it has one

    def taken_from(self, earlier: "Arranged", kept: Sequence[int]) -> list[int]:
        """Where each row lay, when these texts were the `kept` ones of an earlier arrangement."""
        sources = [0] * len(self.rows.positions)
        for path, at in zip(self.paths, kept, strict=True):
            for row, source in zip(path, earlier.paths[at], strict=True):
                sources[row] = source
        return sources


def arrange(texts: Sequence[Tokens], owners: Sequence[int], device: torch.device) -> Arranged:
    """All the counting is done here, on the CPU, so that the pass need never wait for a GPU."""
    tokens, paths = trie(texts)
    needed, longest = len(tokens) + len(owners), max(map(len, texts))
    # oneDNN takes milliseconds to compile kernels for a new number of rows, and keeps only so many.
    count = needed + -needed % max(4, bucket(needed) // 32)
    if tuned(device) and needed <= FEW_ROWS:
        count, longest = bucket(needed), bucket(longest)
    grid = as_grid(paths, longest)
    tokens += [0] * (count - needed)
    positions = [0] * count
    lines, apart = [], []
    firsts: dict[int, int | None] = {}  # a text's last row -> its first head
    for at, path in enumerate(paths):
        owner = owners[at] if at < len(owners) else None
        lined = firsts.setdefault(path[-1], owner) == owner
        if owner is not None:
            path.append(len(tokens) + at)
        for position, row in enumerate(path):
            positions[row] = position
        if lined:
            lines.append(path)
        elif owner is not None:
            apart.append(path)
    visible = torch.zeros(len(apart), count, dtype=torch.bool)
    if apart:
        visible.scatter_(1, torch.tensor(as_grid(apart, longest + 1)), True)
    rows = Rows(
        positions=upload(positions, device),
        grid=upload(grid, device),
        lengths=upload([len(text) for text in texts], device),
        owners=upload(owners, device),
        only=owners[0] if len(set(owners)) == 1 else None,
        lines=attention.Lines.of(lines, count, device),
        apart=upload([path[-1] for path in apart], device),
        visible=upload(visible, device),
    )
    return Arranged(rows, tokens, paths)
