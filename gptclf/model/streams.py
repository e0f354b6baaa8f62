"""Independent passes side by side on a CPU, each on cores of its own.

One pass on all the cores has them wait for each other after every small operation, and for Python.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_STREAMS = 4  # they take turns at Python
_FEWEST_EACH = 2  # passes, or a stream would idle while another ends


def in_streams(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> Iterator[Result]:
    """Like `map`. The threads end with it, because idle ones would slow later work."""
    threads = torch.get_num_threads()
    most = min(_MOST_STREAMS, len(items) // _FEWEST_EACH) if device.type == "cpu" else 1
    streams = max((n for n in range(1, most + 1) if threads % n == 0), default=1)
    if streams == 1:
        yield from map(work, items)
        return

    def confine() -> None:
        torch.get_num_threads()  # a thread's first call takes the global setting, so it comes first
        torch.set_num_threads(threads // streams)

    pool = ThreadPoolExecutor(streams, initializer=confine)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # for threads that are yet to start
