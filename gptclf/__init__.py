"""Turns a pretrained GPT into text classifiers and proves that the GPT still works.

docs/python.md describes the names here. Each is imported on first use, so that `--help` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gptclf.errors import GptclfError, InputError, RefusedError

if TYPE_CHECKING:
    from gptclf.api import Predictor, audit, load, promote, rollback, run_gate, train

__version__ = "0.6.0"
__all__ = [
    "GptclfError",
    "InputError",
    "Predictor",
    "RefusedError",
    "audit",
    "load",
    "promote",
    "rollback",
    "run_gate",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'gptclf' has no attribute {name!r}")
        return getattr(import_module("gptclf.api"), name)
