"""Where a run saves its state, so that it can be killed and go on."""

import os
import pickle
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from gptclf.progress import Reporter

SECONDS_BETWEEN = 60.0


class Checkpoints:
    """Only the latest is kept. A run that cannot save one is slower to redo, but goes on."""

    def __init__(self, folder: Path, reporter: Reporter) -> None:
        """`folder` must be particular to everything that decides the run's course."""
        self.folder = folder
        self.reporter = reporter
        self.saved = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self.saved >= SECONDS_BETWEEN

    def save(self, state: dict[str, Any]) -> None:
        staged = self.folder / uuid4().hex
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with staged.open("wb") as file:
                torch.save(state, file)
                os.fsync(file.fileno())
            staged.replace(self.folder / "latest.pt")
        except (OSError, RuntimeError) as error:
            self.reporter.say(f"Could not save a checkpoint: {error}")
            with suppress(OSError):
                staged.unlink()
        self.saved = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        try:
            # weights_only reads tensors and plain values, and runs no code.
            return dict(torch.load(self.folder / "latest.pt", "cpu", weights_only=True))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            self.reporter.say("The last checkpoint is damaged, so training starts afresh")
            return None

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
