"""How much latency a shadow adds, if it shares the live version's pass and if it cannot.

python benchmarks/serving/shadow.py SMSSpamCollection [--texts 400] [--store DIR]

A request for NAME@1 gets the live version with no shadow, so one server answers both kinds. They
take turns, on the same texts, because the machine's speed drifts.
"""

import argparse
import asyncio
import statistics
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory

from rig import Running, Timed, add_rollout, load, post, running, session, sms_texts, try_out

from gptclf.store.store import Store

NAME = "moving"


async def compare(server: Running, texts: Sequence[str], connections: int) -> None:
    size = 10 if connections == 1 else 2 * connections
    turns: dict[str, list[Timed]] = {f"{NAME}@1": [], NAME: []}
    cpu = dict.fromkeys(turns, 0.0)
    async with session(server) as client:
        await load(partial(post, client, model=NAME), texts[:size], connections)
        for turn, start in enumerate(range(0, len(texts), size)):
            for model in sorted(turns, reverse=bool(turn % 2)):
                before, ask = server.cpu_seconds("ServeReplica"), partial(post, client, model=model)
                turns[model].append(await load(ask, texts[start : start + size], connections))
                cpu[model] += server.cpu_seconds("ServeReplica") - before
    alone, shadowed = map(Timed.joined, turns.values())
    mean = statistics.mean(shadowed.seconds) / statistics.mean(alone.seconds)
    print(f"  {connections} connections: {alone} alone; {shadowed} with the shadow")
    print(
        f"    {shadowed.ms(0.5) / alone.ms(0.5):.2f}x the median, {mean:.2f}x the mean, "
        f"{cpu[NAME] / cpu[f'{NAME}@1']:.2f}x the replica's CPU time",
        flush=True,
    )


async def measure(server: Running, store: Store, texts: Sequence[str]) -> None:
    while not server.health()["replayed"]:
        await asyncio.sleep(1)
    for number, kind in (2, "In the same pass"), (3, "In a pass of its own"):
        try_out(store, NAME, number, shadow=True)
        await server.until_serving(store, NAME)
        print(f"{kind}, beside {server.health()['precisions'][NAME]}:")
        for connections in 1, 16:
            await compare(server, texts, connections)
    print(server.candidate_texts())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--store", help="Keeps the trained versions for another run.")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        location = given.store or folder
        add_rollout(location, NAME)
        with running("-m", "gptclf", "serve", "--store", location, "--port") as server:
            asyncio.run(measure(server, Store.open(location), sms_texts(given.file)[: given.texts]))


if __name__ == "__main__":
    main()
