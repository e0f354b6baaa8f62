"""The frozen base's activations, computed once and read in every epoch, within bounded memory."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
from torch import Tensor

from gptclf.backends import backend_for, upload
from gptclf.classifiers.activations import Activations, Needs, compute_activations
from gptclf.errors import GptclfError
from gptclf.model.batch import Batch, Tokens, in_batches
from gptclf.model.gpt import GPT
from gptclf.progress import Reporter
from gptclf.training.distributed import ONE_WORKER, WorkerGroup

_SPARE_DISK = 2**31


class MemoryStorage:
    """Holds rows like those of `example`, which are appended once and then read by index."""

    def __init__(self, example: Tensor, max_rows: int) -> None:
        self.rows = example.new_empty(max_rows, *example.shape[1:])
        self.filled = 0

    def append(self, rows: Tensor) -> None:
        self.rows[self.filled : self.filled + len(rows)] = rows
        self.filled += len(rows)

    def read(self, indexes: Tensor) -> Tensor:
        return self.rows.index_select(0, upload(indexes, self.rows.device))


class DiskStorage:
    """Does the same in a file. The file has no name, so even a kill removes it."""

    def __init__(self, example: Tensor, cleanup: ExitStack) -> None:
        self.example, self.row_bytes = example, example[0].nbytes
        self.file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def append(self, rows: Tensor) -> None:
        try:
            self.file.write(_bytes(rows.cpu()) if self.row_bytes else b"")
            self.file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise GptclfError(f"cannot cache activations in {folder}: {error.strerror}") from None

    def read(self, indexes: Tensor) -> Tensor:
        rows = self.example.new_empty(len(indexes), *self.example.shape[1:], device="cpu")
        if self.row_bytes:  # each run of consecutive rows takes one read
            starts = [0, *((indexes.diff() != 1).nonzero()[:, 0] + 1).tolist()]
            for at, run in zip(
                indexes[starts].tolist(), rows.tensor_split(starts[1:]), strict=True
            ):
                os.preadv(self.file.fileno(), [_bytes(run)], at * self.row_bytes)
        return upload(rows, self.example.device)


class ActivationCache:
    """Until `fill` is called, each `read` runs the backbone, and only pooled features are kept.

    A row here is an index into `texts`. A worker reads only its own shard of the rows, but `map`
    and `pooled` give every worker the results for all.
    """

    def __init__(
        self,
        backbone: GPT,
        texts: Sequence[Tokens],
        needs: Needs,
        pooled_rows: Tensor,
        workers: WorkerGroup = ONE_WORKER,
    ) -> None:
        self.backbone, self.texts, self.needs, self.workers = backbone, texts, needs, workers
        self.backend = backend_for(backbone.device)
        self.example = compute_activations(backbone, [texts[0][:2]], needs)
        self.shard = workers.shard(torch.arange(len(texts)))
        pooled_rows = workers.shard(pooled_rows)
        self._slots = torch.full([len(texts)], -1)
        self._slots[pooled_rows] = torch.arange(len(pooled_rows))
        # fp16 is ample, because normalized features lie within a few tens.
        size = len(pooled_rows), self.example.pooled.shape[1]
        self._pooled = self.example.pooled.new_zeros(size, dtype=torch.float16)
        self._seen = torch.zeros(len(pooled_rows), dtype=torch.bool)
        self.stored: _Stored | None = None

    def fill(self, cleanup: ExitStack, reporter: Reporter) -> None:
        """Store every row's activations in memory if they fit, or else on disk if it has room."""
        tokens = sum(len(self.texts[row]) for row in self.shard.tolist())
        size = tokens * (self.example.kv[0].nbytes + self.example.hidden[0].nbytes)
        size += len(self.shard) * (self.example.pooled.nbytes + self.example.readout.nbytes)
        folder, gigabytes = tempfile.gettempdir(), math.ceil(size / 1e9)
        if size <= self.backend.activation_budget():
            self.stored = _Stored(self, MemoryStorage, reporter)
        elif size + _SPARE_DISK <= shutil.disk_usage(folder).free and not _is_in_memory(folder):
            reporter.say(f"Caching up to {gigabytes} GB of activations in {folder}")
            self.stored = _Stored(self, lambda example, _: DiskStorage(example, cleanup), reporter)
        else:
            reporter.say(
                f"{folder} has no room on disk for {gigabytes} GB of activations, so each epoch "
                "computes them again. Set TMPDIR to a larger disk to train sooner"
            )

    def texts_of(self, rows: Tensor) -> list[Tokens]:
        return [self.texts[row] for row in rows.tolist()]

    def read(self, rows: Tensor) -> Activations:
        if self.stored:
            return self.stored.read(rows)
        device = self.backbone.device
        activations = compute_activations(self.backbone, self.texts_of(rows), self.needs)
        kept = (self._slots[rows] >= 0).nonzero()[:, 0]
        slots = self._slots[rows[kept]]
        self._pooled[upload(slots, device)] = activations.pooled[upload(kept, device)].half()
        self._seen[slots] = True
        return activations

    def pooled(self, rows: Tensor) -> Tensor:
        """Return [rows, features] in fp16, for rows among `pooled_rows`."""

        def compute(shard: Tensor) -> Tensor:
            for batch in self.batches(shard[~self._seen[self._slots[shard]]]):
                self.read(batch)
            return self._pooled[self._slots[shard]]

        return self.workers.all_gather(rows, compute)

    def batches(self, rows: Tensor, max_tokens: float | None = None) -> list[Tensor]:
        size = max_tokens or self.backend.tokens_per_batch
        return [rows[at] for at in in_batches(self.texts_of(rows), size)]

    @torch.no_grad()
    def map(self, function: Callable[[Activations], Tensor], rows: Tensor) -> Tensor:
        """Return the function's result for each of the rows, which must be in ascending order."""

        def compute(shard: Tensor) -> Tensor:
            if not (batches := self.batches(shard)):
                return function(self.example)[:0]
            results = torch.cat([function(self.read(batch)) for batch in batches])
            return results[torch.cat(batches).argsort()]

        return self.workers.all_gather(rows, compute)


class _Stored:
    """The activations of a worker's whole shard. Texts that shared rows go on sharing them."""

    def __init__(
        self,
        source: ActivationCache,
        storage: Callable[[Tensor, int], MemoryStorage | DiskStorage],
        reporter: Reporter,
    ) -> None:
        example, self.device = source.example, source.backbone.device
        self.lengths = torch.tensor([len(text) for text in source.texts])
        total = int(self.lengths[source.shard].sum())
        self.kv, self.hidden = storage(example.kv, total), storage(example.hidden, total)
        self.features = storage(example.pooled, len(source.shard))
        self.readouts = storage(example.readout, len(source.shard))
        self.tokens, self.positions = torch.empty(2, total, dtype=torch.long)
        # `paths` has the stored rows of each text's tokens, and `starts` says where each begins.
        self.paths = torch.empty(total, dtype=torch.long)
        self.starts, self.numbers = torch.empty_like(self.lengths), torch.empty_like(self.lengths)
        done = stored = texts = 0
        for rows in source.batches(source.shard):
            (batch, kv, hidden, pooled, readout), lengths = source.read(rows), self.lengths[rows]
            self.kv.append(kv)
            self.hidden.append(hidden)
            self.features.append(pooled)
            self.readouts.append(readout)
            new = slice(stored, stored + len(batch.tokens))
            self.tokens[new], self.positions[new] = batch.tokens, batch.positions
            paths = batch.grid[batch.mask] + stored
            self.paths[done : done + len(paths)] = paths
            self.starts[rows] = done + lengths.cumsum(0) - lengths
            self.numbers[rows] = texts + torch.arange(len(rows))
            done, stored, texts = done + len(paths), new.stop, texts + len(rows)
            reporter.progress("Caching activations", done, total)

    def read(self, rows: Tensor) -> Activations:
        lengths = self.lengths[rows]
        steps = torch.arange(int(lengths.max())).minimum(lengths[:, None] - 1)
        stored, grid = self.paths[self.starts[rows, None] + steps].unique(return_inverse=True)
        fields = self.tokens[stored], self.positions[stored], grid, lengths
        return Activations(
            batch=Batch._make(upload(values, self.device) for values in fields),
            kv=self.kv.read(stored),
            hidden=self.hidden.read(stored),
            pooled=self.features.read(self.numbers[rows]),
            readout=self.readouts.read(self.numbers[rows]),
        )


def _is_in_memory(folder: str) -> bool:
    """Many systems keep /tmp in RAM, where spilling would only hide the memory that is used."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((kinds[p] for p in (path, *path.parents) if p in kinds), "") in ("tmpfs", "ramfs")


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data
