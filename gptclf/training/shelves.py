"""Places for a tensor that is appended to once, and then read by rows."""

import os
import tempfile
from contextlib import ExitStack

import torch
from torch import Tensor

from gptclf.errors import GptclfError
from gptclf.model.device import upload


class InMemory:
    def __init__(self, like: Tensor, most: int) -> None:
        self.whole = like.new_empty(most, *like.shape[1:])
        self.filled = 0

    def append(self, part: Tensor) -> None:
        self.whole[self.filled : self.filled + len(part)] = part
        self.filled += len(part)

    def read(self, rows: Tensor) -> Tensor:
        return self.whole.index_select(0, upload(rows, self.whole.device))


class OnDisk:
    """The file has no name, so even a kill removes it. Mapping it would count as memory."""

    def __init__(self, like: Tensor, cleanup: ExitStack) -> None:
        self.like = like
        self.row_bytes = like[0].nbytes
        self.file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def append(self, part: Tensor) -> None:
        if self.row_bytes:
            try:
                self.file.write(_bytes(part.cpu()))
                self.file.flush()
            except OSError as error:
                folder = tempfile.gettempdir()
                raise GptclfError(
                    f"cannot keep frozen work in {folder}: {error.strerror}"
                ) from None

    def read(self, rows: Tensor) -> Tensor:
        found = self.like.new_empty(len(rows), *self.like.shape[1:], device="cpu")
        if self.row_bytes:
            # One read for each run of consecutive rows.
            firsts = [0, *((rows.diff() != 1).nonzero()[:, 0] + 1).tolist()]
            for row, run in zip(rows[firsts].tolist(), found.tensor_split(firsts[1:]), strict=True):
                os.preadv(self.file.fileno(), [_bytes(run)], row * self.row_bytes)
        return upload(found, self.like.device)


Shelf = InMemory | OnDisk


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data
