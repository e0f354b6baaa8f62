"""How much other busy processes slow gptclf down, with its own OpenMP setting and with others.

python benchmarks/busy.py [--base BASE] [--spins N ...]

With as many busy processes as cores, a fair share of the machine would double each time.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from gptclf.process import configure_command

TEXTS, NEW_TOKENS = 20, 20


def time_work(base: str) -> str:
    configure_command()
    import methods

    from gptclf.backends import CPU
    from gptclf.data.reader import SAMPLE, read_labelled
    from gptclf.inference.engine import Engine
    from gptclf.inference.generation import Generation
    from gptclf.model.checkpoint import load_base
    from gptclf.model.hub import locate_base

    engine, rows = Engine(load_base(locate_base(base), CPU), CPU), read_labelled(SAMPLE).rows[::3]
    labels = sorted({row.labels[0] for row in rows})
    with ExitStack() as cleanup:
        loop = methods.new_loop(engine, "readout", rows, labels, cleanup)
        classifier, steps = loop.classifier, loop.steps()

        def classify() -> None:
            for text in loop.cache.texts[:TEXTS]:
                engine.logits([(classifier.eval(), text)])

        def generate() -> None:
            reply = Generation(engine.base.tokenizer, loop.cache.texts[0], NEW_TOKENS)
            while not reply.done:
                engine.step([reply])

        next(steps)
        works: dict[str, Callable[[], object]] = {"training": lambda: list(steps)}
        works |= {"one text at a time": classify, "generating": generate}
        return ", ".join(f"{name} {seconds(work):.2f} s" for name, work in works.items())


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="gpt2")
    parser.add_argument("--spins", nargs="*", default=["300000"], help="libgomp's own is 300000.")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        print(time_work(given.base))
        return
    for busy in (0, os.process_cpu_count() or 1):
        with ExitStack() as cleanup:
            for _ in range(busy):
                cleanup.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            for spins in (None, *given.spins):
                command = [sys.executable, __file__, "--child", "--base", given.base]
                env = os.environ | ({"GOMP_SPINCOUNT": spins} if spins else {})
                found = subprocess.check_output(command, env=env, text=True).strip()
                print(f"{busy} busy, {spins or 'default'} spins: {found}", flush=True)


if __name__ == "__main__":
    main()
