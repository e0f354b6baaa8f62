"""Bulk prediction on Ray Data. Only texts go to the workers; the driver keeps the rows in order."""

import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa

from gptclf.errors import GptclfError, InputError
from gptclf.pipeline.cluster import connected
from gptclf.pipeline.scoring import ROWS_IN_A_CHUNK, Answer, Scorer
from gptclf.progress import Reporter

ROWS_AT_ONCE = 100_000  # bounds the driver's memory. The workers load the base anew for each lot
_BLOCKS_FOR_A_WORKER = 8  # so that a faster one can take more


class _Worker:
    def __init__(self, scorer: Scorer, cpus: int) -> None:
        from gptclf.pipeline.resources import use_threads

        use_threads(cpus)
        self.scorer = scorer

    def __call__(self, block: pa.Table) -> pa.Table:
        """An expected failure is a result here, or Ray Data would bury it in tracebacks."""
        try:
            self.scorer.version.require_in_sight()
            found = json.dumps(self.scorer.answers(block["text"].to_pylist()))
        except GptclfError as error:
            found = json.dumps({"error": str(error), "input": isinstance(error, InputError)})
        return pa.table({"start": block["start"][:1], "answers": [found]})


@contextmanager
def on_cluster(
    scorer: Scorer, address: str, workers: int | None, reporter: Reporter
) -> Iterator[Callable[[Sequence[str]], list[Answer]]]:
    """By default there is a worker for each free GPU, or else for each node with a free core."""
    with connected(address, reporter):
        import ray.data

        from gptclf.pipeline.resources import find_room, free_places

        count = workers or free_places(scorer.device)
        room = find_room(scorer.device, count, None, reporter)
        reporter.say(f"Classifying on {count} workers of Ray Data")
        sent = replace(scorer, device=scorer.device if room.gpus else "cpu")
        for handler in logging.getLogger("ray.data").handlers:
            if type(handler).__name__ != "SessionFileHandler":  # which writes its log file
                handler.setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "`ray_remote_args`")  # the only way to max_restarts
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False

        def attempt(texts: Sequence[str]) -> list[Answer]:
            size = min(ROWS_IN_A_CHUNK, math.ceil(len(texts) / count / _BLOCKS_FOR_A_WORKER))
            parts = {start: texts[start : start + size] for start in range(0, len(texts), size)}
            blocks = [pa.table({"text": p, "start": [at] * len(p)}) for at, p in parts.items()]
            scored = ray.data.from_arrow(blocks).map_batches(
                _Worker,
                fn_constructor_args=[sent, room.cpus],
                batch_size=None,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=2),
                num_cpus=room.cpus,
                num_gpus=room.gpus,
                max_restarts=0,  # which Ray warns that it may fail at, so a lot starts over
            )
            found = {}
            for row in scored.iter_rows():
                own = found[row["start"]] = json.loads(row["answers"])
                if isinstance(own, dict):
                    raise (InputError if own["input"] else GptclfError)(own["error"])
            return [Answer(*answer) for start in parts for answer in found[start]]

        yield lambda texts: with_restarts(partial(attempt, texts), reporter)


def with_restarts(attempt: Callable[[], list[Answer]], reporter: Reporter) -> list[Answer]:
    from ray.exceptions import RayActorError

    from gptclf.pipeline.resources import RESTARTS

    for _ in range(1 + RESTARTS):
        try:
            return attempt()
        except RayActorError:
            reporter.say("A worker was lost, so its lot of texts starts over")
    raise GptclfError("Ray Data goes on losing workers, perhaps for lack of memory")
