"""Frozen work, computed once and read in every epoch, within a fixed amount of memory."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
from torch import Tensor

from gptclf.model.device import upload
from gptclf.model.frozen import Frozen, Needs, frozen_pass
from gptclf.model.gpt import GPT
from gptclf.model.packing import TOKENS_PER_PASS, Layout, Tokens, passes
from gptclf.progress import Reporter
from gptclf.training.shelves import InMemory, OnDisk, Shelf
from gptclf.training.team import ALONE, Team

MEMORY_BUDGET = 3 * 2**29  # bytes, on a CPU; a GPU gives half of what it has free
_SPARE_DISK = 2**31


class FrozenWork:
    """Runs the trunk whenever it is asked, and keeps only the pooled features of chosen rows.

    A worker takes only its own rows. `map` and `pooled` give every worker the results for all.
    """

    def __init__(
        self, trunk: GPT, texts: Sequence[Tokens], needs: Needs, pooling: Tensor, team: Team = ALONE
    ) -> None:
        self.team = team
        self.own = team.own(torch.arange(len(texts)))
        pooling = team.own(pooling)
        self.trunk = trunk
        self.texts = texts
        self.needs = needs
        self.like = frozen_pass(trunk, [texts[0][:2]], needs)
        self._slots = torch.full([len(texts)], -1)
        self._slots[pooling] = torch.arange(len(pooling))
        # fp16 is ample, because normed features lie within a few tens.
        self._pooled = self.like.pooled.new_zeros(len(pooling), self.like.pooled.shape[1]).half()
        self._seen = torch.zeros(len(pooling), dtype=torch.bool)

    def take(self, rows: Tensor) -> Frozen:
        frozen = frozen_pass(self.trunk, [self.texts[row] for row in rows.tolist()], self.needs)
        places = (self._slots[rows] >= 0).nonzero()[:, 0]
        slots, device = self._slots[rows[places]], self.trunk.device
        self._pooled[upload(slots, device)] = frozen.pooled[upload(places, device)].half()
        self._seen[slots] = True
        return frozen

    def pooled(self, rows: Tensor) -> Tensor:
        """[rows, features] in fp16, for rows among those given as `pooling`."""

        def compute(own: Tensor) -> Tensor:
            for group in self.groups(own[~self._seen[self._slots[own]]]):
                self.take(group)
            return self._pooled[self._slots[own]]

        return self.team.gather(rows, compute)

    def groups(self, rows: Tensor, most: float | None = None) -> list[Tensor]:
        """The rows, in passes of at most so many tokens."""
        texts = [self.texts[row] for row in rows.tolist()]
        return [rows[g] for g in passes(texts, most or TOKENS_PER_PASS[self.trunk.device.type])]

    @torch.no_grad()
    def map(self, function: Callable[[Frozen], Tensor], rows: Tensor) -> Tensor:
        """The function's result for each of the rows, which are in ascending order."""

        def compute(own: Tensor) -> Tensor:
            if not (groups := self.groups(own)):
                return function(self.like)[:0]
            results = torch.cat([function(self.take(group)) for group in groups])
            return results[torch.cat(groups).argsort()]

        return self.team.gather(rows, compute)


class KeptWork(FrozenWork):
    """Runs the trunk once over the worker's texts, and from then on reads shelves."""

    def fill(self, shelf: Callable[[Tensor, int], Shelf], reporter: Reporter) -> None:
        """`shelf` makes room for at most so many rows like those of a tensor."""
        self.lengths = torch.tensor([len(text) for text in self.texts])
        total = int(self.lengths[self.own].sum())
        self.kv, self.hidden = shelf(self.like.kv, total), shelf(self.like.hidden, total)
        self.features = shelf(self.like.pooled, len(self.own))
        self.tokens = torch.empty(total, dtype=torch.long)
        # The texts' lines of their grids lie end to end in `lines`, in the order of the passes.
        self.lines = torch.empty(total, dtype=torch.long)
        self.starts, self.places = torch.empty_like(self.lengths), torch.empty_like(self.lengths)
        done = stored = texts = 0
        for group in self.groups(self.own):
            part, lengths = super().take(group), self.lengths[group]
            self.kv.append(part.kv)
            self.hidden.append(part.hidden)
            self.features.append(part.pooled)
            self.tokens[stored : stored + part.layout.rows] = part.tokens
            lines = part.layout.grid[part.layout.inside] + stored
            self.lines[done : done + len(lines)] = lines
            self.starts[group] = done + lengths.cumsum(0) - lengths
            self.places[group] = texts + torch.arange(len(group))
            done, stored, texts = done + len(lines), stored + part.layout.rows, texts + len(group)
            reporter.progress("Frozen pass", done, total)

    def take(self, rows: Tensor) -> Frozen:
        lengths, device = self.lengths[rows], self.trunk.device
        steps = torch.arange(int(lengths.max())).minimum(lengths[:, None] - 1)
        wanted, grid = self.lines[self.starts[rows, None] + steps].unique(return_inverse=True)
        return Frozen(
            layout=Layout(upload(grid, device), upload(lengths, device), len(wanted)),
            tokens=upload(self.tokens[wanted], device),
            kv=self.kv.read(wanted),
            hidden=self.hidden.read(wanted),
            pooled=self.features.read(self.places[rows]),
        )


def frozen_work(
    trunk: GPT,
    texts: Sequence[Tokens],
    needs: Needs,
    pooling: Tensor,
    epochs: int,
    cleanup: ExitStack,
    reporter: Reporter,
    team: Team = ALONE,
) -> FrozenWork:
    """Kept in memory if it fits, or else on disk. With no room or no reuse, it is not kept."""
    if epochs == 1 or not (needs.depth or needs.kv_depth):
        return FrozenWork(trunk, texts, needs, pooling, team)
    work = KeptWork(trunk, texts, needs, pooling, team)
    like = work.like
    size = sum(len(texts[row]) for row in work.own.tolist()) * (
        like.kv[0].nbytes + like.hidden[0].nbytes
    )
    size += len(work.own) * like.pooled.nbytes
    folder, gigabytes = tempfile.gettempdir(), math.ceil(size / 1e9)
    if size <= _budget(trunk.device):
        work.fill(InMemory, reporter)
    elif size + _SPARE_DISK <= shutil.disk_usage(folder).free and not _is_memory(folder):
        reporter.say(f"Keeping up to {gigabytes} GB of frozen work in {folder}")
        work.fill(lambda like, _: OnDisk(like, cleanup), reporter)
    else:
        reporter.say(
            f"{folder} has no room on disk for {gigabytes} GB of frozen work, so each epoch "
            "repeats it. Set TMPDIR to a larger disk to train sooner"
        )
        return FrozenWork(trunk, texts, needs, pooling, team)
    return work


def _budget(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else MEMORY_BUDGET


def _is_memory(folder: str) -> bool:
    """Many systems keep /tmp in RAM, where spilling would only hide the memory used."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((kinds[p] for p in (path, *path.parents) if p in kinds), "") in ("tmpfs", "ramfs")
