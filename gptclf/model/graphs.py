"""CUDA graphs. Small work on a GPU is mostly the launching of kernels, which a graph does at once.

This has never run on a GPU, so only `device.tuned` switches it on.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Replay = Callable[[], None]

PLAIN_CALLS = 2  # before a shape is recorded. They also let the libraries set themselves up
MOST_GRAPHS = 64
_MOST_SHAPES = 4096  # that are counted
_RECORDING = threading.Lock()  # torch allows one at a time


class Graphs(Generic[Arguments, Result]):
    """Does what the function does, by a recording for each shape of its arguments that recurs.

    The function must not look at a tensor's values or upload any. Its arguments are tensors on the
    device and hashable values, perhaps in tuples. Any other tensor that it uses must stay in place.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.function: Callable[..., Result] = function
        self._calls: Counter[Hashable] = Counter()
        self._recorded: dict[Hashable, tuple[list[Tensor], Replay, Result]] = {}
        self._earlier: list[Any] = []
        self._lock = threading.Lock()

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        assert not named
        key = tree_map_only(Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), arguments)
        with self._lock:
            if key not in self._recorded:
                if len(self._calls) >= _MOST_SHAPES:
                    self._calls.clear()
                self._calls[key] += 1
                if self._calls[key] <= PLAIN_CALLS or len(self._recorded) >= MOST_GRAPHS:
                    return self.function(*arguments)
                fixed = tree_map_only(Tensor, torch.clone, arguments)
                replay, result = record(lambda: self.function(*fixed), self._earlier)
                self._recorded[key] = _tensors(fixed), replay, result
            inputs, replay, result = self._recorded[key]
            for into, given in zip(inputs, _tensors(arguments), strict=True):
                into.copy_(given)
            replay()
            copied: Result = tree_map_only(Tensor, torch.clone, result)  # graphs share their memory
            return copied


def record(work: Callable[[], Result], earlier: list[Any]) -> tuple[Replay, Result]:
    """The work is not done until it is replayed. It shares the memory of the earlier graphs."""
    graph, pool = torch.cuda.CUDAGraph(), earlier[0].pool() if earlier else None
    with _RECORDING, torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        result = work()
    earlier.append(graph)
    return graph.replay, result


def bucket(size: int, least: int = 16) -> int:
    """A power of two, so that there are few shapes to record."""
    return max(least, 1 << (size - 1).bit_length())


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
