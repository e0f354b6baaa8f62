"""Where a run saves its state, so that it can be killed and go on."""

import pickle
import time
from contextlib import AbstractContextManager, suppress
from typing import IO, Any, Protocol

import torch

from gptclf.errors import GptclfError
from gptclf.progress import Reporter

SECONDS_BETWEEN = 60.0


class Place(Protocol):
    """A store's files, which every node can reach."""

    def reading(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    def replacing(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    def delete(self, key: str) -> None: ...


class Checkpoints:
    """Only the latest is kept. A run that cannot save one is slower to redo, but goes on."""

    def __init__(self, place: Place, folder: str, reporter: Reporter) -> None:
        """`folder` must be particular to everything that decides the run's course."""
        self.place = place
        self.folder = folder
        self.reporter = reporter
        self.saved = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self.saved >= SECONDS_BETWEEN

    def save(self, state: dict[str, Any]) -> None:
        try:
            with self.place.replacing(f"{self.folder}/latest.pt") as file:
                torch.save(state, file)
        except (GptclfError, OSError, RuntimeError) as error:
            self.reporter.say(f"Could not save a checkpoint: {error}")
        self.saved = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        try:
            with self.place.reading(f"{self.folder}/latest.pt") as file:
                # weights_only reads tensors and plain values, and runs no code.
                return dict(torch.load(file, "cpu", weights_only=True))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            self.reporter.say("The last checkpoint is damaged, so training starts afresh")
            return None

    def clear(self) -> None:
        with suppress(GptclfError, OSError):
            self.place.delete(self.folder)
