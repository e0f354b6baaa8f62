"""Frozen work, computed once and read in every epoch."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from gptclf.errors import GptclfError
from gptclf.model.frozen import Frozen, Needs, frozen_pass
from gptclf.model.gpt import GPT
from gptclf.model.packing import Tokens, passes
from gptclf.progress import SILENT, Reporter

MEMORY_BUDGET = 3 * 2**30  # bytes, on a CPU; a GPU gives half of what it has free
_SPARE_DISK = 2**30
_ROWS_AT_ONCE = 64


class FrozenCache:
    """Per-token work stays in memory if it fits the budget, and otherwise goes to a file."""

    def __init__(
        self,
        trunk: GPT,
        texts: Sequence[Tokens],
        needs: Needs,
        cleanup: ExitStack,
        reporter: Reporter = SILENT,
    ) -> None:
        self.lengths = torch.tensor([len(text) for text in texts])
        self.starts = torch.empty_like(self.lengths)
        tokens = int(self.lengths.sum())
        like = frozen_pass(trunk, [texts[0][:2]], needs)
        self.pooled = like.pooled.new_empty(len(texts), like.pooled.shape[1])
        size = tokens * (like.kv[0].nbytes + like.hidden[0].nbytes)
        self.spilled = size > _budget(trunk.device)
        self.kv: _InMemory | _OnDisk
        self.hidden: _InMemory | _OnDisk
        if self.spilled:
            _check_disk(size)
            reporter.say(f"Keeping {size / 1e9:.1f} GB of frozen work in {tempfile.gettempdir()}")
            self.kv, self.hidden = _OnDisk(like.kv, cleanup), _OnDisk(like.hidden, cleanup)
        else:
            self.kv, self.hidden = _InMemory(like.kv, tokens), _InMemory(like.hidden, tokens)
        done = 0
        for group in passes(self.lengths.tolist(), trunk.device):
            part = frozen_pass(trunk, [texts[i] for i in group], needs)
            self.kv.write(done, part.kv)
            self.hidden.write(done, part.hidden)
            self.starts[group] = done + part.starts
            self.pooled[group] = part.pooled
            done += len(part.kv)
            reporter.progress("Frozen pass", done, tokens)

    @torch.no_grad()
    def map(self, function: Callable[[Frozen], Tensor], rows: Tensor) -> Tensor:
        """The function's result for each of the rows, of which there is at least one."""
        order = self.lengths[rows].argsort(stable=True)
        parts = [function(self.take(batch)) for batch in rows[order].split(_ROWS_AT_ONCE)]
        return torch.cat(parts)[order.argsort()]

    def take(self, rows: Tensor) -> Frozen:
        starts, lengths = self.starts[rows], self.lengths[rows]
        return Frozen(
            starts=lengths.cumsum(0) - lengths if self.spilled else starts,
            lengths=lengths,
            kv=self.kv.read(starts, lengths),
            hidden=self.hidden.read(starts, lengths),
            pooled=self.pooled[rows],
        )


class _InMemory:
    """Reading copies nothing: it gives the whole tensor, in which the texts keep their starts."""

    def __init__(self, like: Tensor, tokens: int) -> None:
        self.whole = like.new_empty(tokens, *like.shape[1:])

    def write(self, start: int, part: Tensor) -> None:
        self.whole[start : start + len(part)] = part

    def read(self, starts: Tensor, lengths: Tensor) -> Tensor:
        return self.whole


class _OnDisk:
    """Reading packs the texts end to end. The file has no name, so even a kill removes it."""

    def __init__(self, like: Tensor, cleanup: ExitStack) -> None:
        self.like = like
        self.token_bytes = like[0].nbytes
        self.file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def write(self, start: int, part: Tensor) -> None:
        if self.token_bytes:
            self.file.write(part.cpu().view(torch.uint8).numpy().data)
            self.file.flush()

    def read(self, starts: Tensor, lengths: Tensor) -> Tensor:
        packed = self.like.new_empty(int(lengths.sum()), *self.like.shape[1:], device="cpu")
        if self.token_bytes:
            for start, text in zip(starts.tolist(), packed.split(lengths.tolist()), strict=True):
                into = text.view(torch.uint8).numpy().data
                os.preadv(self.file.fileno(), [into], start * self.token_bytes)
        return packed.to(self.like.device)


def _budget(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else MEMORY_BUDGET


def _check_disk(size: int) -> None:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if free < size + _SPARE_DISK:
        raise GptclfError(
            f"the frozen work needs {(size + _SPARE_DISK) / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Set TMPDIR, lower --max-tokens, or use --method linear"
        )
