"""Batch prediction on Ray Data. Only texts go to the workers, and the driver keeps their order."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa

from gptclf.cluster.connect import connected
from gptclf.errors import GptclfError, InputError
from gptclf.progress import Reporter
from gptclf.stages.predict import ROWS_IN_A_CHUNK, Answer, Scorer

ROWS_AT_ONCE = 100_000  # bounds the driver's memory. The workers load the base anew each time
_BLOCKS_FOR_A_WORKER = 8  # so that a faster one can take more


class _Worker:
    def __init__(self, scorer: Scorer, cpus: int) -> None:
        from gptclf.process import configure_worker

        configure_worker(cpus)
        self.scorer = scorer

    def __call__(self, block: pa.Table) -> pa.Table:
        """An expected failure is a result here, or Ray Data would bury it in tracebacks."""
        try:
            self.scorer.version.require_in_sight()
            found = json.dumps(self.scorer.answers(block["texts"][0].as_py()))
        except GptclfError as error:
            found = json.dumps({"error": str(error), "input": isinstance(error, InputError)})
        return pa.table({"start": block["start"], "answers": [found]})


@contextmanager
def on_cluster(
    scorer: Scorer, address: str, workers: int | None, reporter: Reporter
) -> Iterator[Callable[[Sequence[str]], list[Answer]]]:
    """By default there is a worker for each free GPU, or else for each node with a free core."""
    with connected(address, reporter):
        import ray.data

        from gptclf.cluster import patches, resources

        count = workers or resources.workers_that_fit(scorer.device)
        each = resources.find_resources(scorer.device, count, None, reporter)
        reporter.say(f"Classifying on {count} workers of Ray Data")
        sent = replace(scorer, device=scorer.device if each.gpus else "cpu")

        def attempt(texts: Sequence[str]) -> list[Answer]:
            size = min(ROWS_IN_A_CHUNK, math.ceil(len(texts) / count / _BLOCKS_FOR_A_WORKER))
            parts = {start: texts[start : start + size] for start in range(0, len(texts), size)}
            blocks = [pa.table({"start": [at], "texts": [part]}) for at, part in parts.items()]
            rows = ray.data.from_arrow(blocks)
            rows.context.enable_progress_bars = rows.context.print_on_execution_start = False
            scored = rows.map_batches(
                _Worker,
                fn_constructor_args=[sent, each.cpus],
                batch_size=1,  # a row is a whole part of the texts
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=2),
                num_cpus=each.cpus,
                num_gpus=each.gpus,
                max_restarts=0,  # Ray warns that it may fail at this, so the attempt starts over
            )
            found = {}
            try:
                for row in scored.iter_rows():
                    own = found[row["start"]] = json.loads(row["answers"])
                    if isinstance(own, dict):
                        raise (InputError if own["input"] else GptclfError)(own["error"])
            except ray.exceptions.RayActorError as error:
                raise resources.worker_died(error) from None
            return [Answer(*answer) for start in parts for answer in found[start]]

        with patches.quiet_ray_data():
            yield lambda texts: resources.with_restarts(
                partial(attempt, texts), "prediction", reporter
            )
