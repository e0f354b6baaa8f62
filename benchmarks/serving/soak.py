"""Mixed load with trials, promotions, rollbacks and a spell of overload. Every answer is checked.

python benchmarks/serving/soak.py SMSSpamCollection [--minutes 10] [--methods ...] [--store DIR]

One classifier always has a shadow, one always has a canary, and one goes through every move.
"""

import argparse
import asyncio
import json
import random
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import aiohttp
from rig import Running, add_rollout, add_version, running, session, sms_texts, try_out

from gptclf.backends import CPU
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import load_for_inference, stored_base
from gptclf.records.version import split_version
from gptclf.store.live import live, roll_back
from gptclf.store.store import Store

METHODS = ["linear", "last-block", "lora", "full"]  # besides readout
NEW_TOKENS, TOLERANCE = 48, 0.05
CONNECTIONS, OVERLOAD_CONNECTIONS, OVERLOAD_SECONDS = 8, 600, 30
SECONDS_BETWEEN_MOVES = 10
# A version and how it is promoted, or None for a rollback.
MOVES: list[tuple[int, dict[str, object]] | None] = [
    (2, {"shadow": True}),
    (2, {"canary": 50}),
    (2, {}),
    (3, {"shadow": True}),
    (3, {"canary": 50}),
    None,
    None,
]


class Soak:
    def __init__(self, store: Store, texts: Sequence[str]) -> None:
        """The right answers come from the engine here, for each text alone."""
        self.store, self.texts = store, texts
        self.models = [*store.names(), "moving@1", "moving@3"]
        pointer = live(store, "canaried")
        assert pointer
        self.canary = pointer.candidate
        self.statuses: Counter[int] = Counter()
        self.wrong, self.gap = 0, 0.0
        self.delays: list[float] = []
        engine = Engine(stored_base(store, store.version("moving").plan().base), CPU)
        self.probs, self.replies, tokenizer = {}, {}, engine.base.tokenizer
        scored: dict[str, dict[str, float]] = {}  # copies of a version are scored once
        for version in (version for name in store.names() for version in store.versions(name)):
            head = load_for_inference(version, version.manifest(), engine)
            if (weights := version.manifest().weights) not in scored:
                tokens = {text: engine.encode(head, text).tokens for text in texts}
                scored[weights] = {
                    t: engine.classify(head, [tokens[t]])[0, 0].item() for t in texts
                }
            self.probs[version.name, version.number] = scored[weights]  # of ham
        for text in texts[:8]:
            generation = Generation(tokenizer, tokenizer.encode(text), NEW_TOKENS)
            while not generation.done:
                engine.step([generation])
            self.replies[text] = generation.text

    async def classify(self, client: aiohttp.ClientSession, pick: random.Random) -> None:
        text, name = pick.choice(self.texts), pick.choice(self.models)
        path = pick.choice(["/classify", f"/predict?model={name}", f"/models/{name}"])
        body = (
            {"input": text, "model": pick.sample(self.models, 2)}
            if path == "/classify"
            else {"inputs": text}
        )
        async with client.post(path, json=body) as response:
            self.statuses[response.status] += 1
            if not response.ok:
                await asyncio.sleep(int(response.headers["Retry-After"]))
                return
            answer = await response.json()
        if path == "/classify":
            found = [(one["model"], one["version"], one["probs"][0]) for one in answer["data"]]
        else:
            scores = {one["label"]: one["score"] for one in (answer if "?" in path else answer[0])}
            found = [(name, int(response.headers["X-Classifier-Version"]), scores["ham"])]
        for model, version, ham in found:
            name, named = split_version(model)
            canaried = 2 if self.canary and self.canary.takes(text) else 1
            expected = named or {"moving": version, "canaried": canaried}.get(name, 1)
            gap = abs(ham - self.probs[name, version][text])
            self.wrong += gap > TOLERANCE or version != expected
            self.gap = max(self.gap, gap)

    async def generate(self, client: aiohttp.ClientSession, pick: random.Random) -> None:
        prompt = pick.choice(list(self.replies))
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "stream": True}
        async with client.post("/v1/completions", json=body) as response:
            self.statuses[response.status] += 1
            if pick.random() < 0.8:  # the others hang up
                events = [line[6:] async for line in response.content if line[:7] == b"data: {"]
                text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
                self.wrong += text != self.replies[prompt]

    async def move(self, server: Running) -> None:
        await asyncio.sleep(SECONDS_BETWEEN_MOVES)
        if move := MOVES[len(self.delays) % len(MOVES)]:
            try_out(self.store, "moving", move[0], **move[1])
        else:
            roll_back(self.store, "moving")
        moved = time.monotonic()
        await server.until_serving(self.store, "moving")
        self.delays.append(time.monotonic() - moved)


async def run(soak: Soak, server: Running, seconds: float) -> None:
    started = time.monotonic()

    async def repeat(kind: str, seed: int, begin: float = 0, end: float = seconds) -> None:
        pick = random.Random(seed)
        await asyncio.sleep(begin)
        while time.monotonic() - started < end:
            await (soak.move(server) if kind == "move" else getattr(soak, kind)(client, pick))

    async def watch() -> None:
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            memory = await asyncio.to_thread(server.memory)
            print(
                f"{time.monotonic() - started:.0f} s: {memory / 1e9:.2f} GB, {soak.statuses}",
                flush=True,
            )

    spell = seconds * 0.4, seconds * 0.4 + OVERLOAD_SECONDS
    async with session(server) as client:
        await asyncio.gather(
            *(repeat("classify", n) for n in range(CONNECTIONS)),
            *(repeat("classify", -n, *spell) for n in range(OVERLOAD_CONNECTIONS)),
            *(repeat("generate", n) for n in range(2)),
            repeat("move", 0),
            watch(),
        )
    print(f"{soak.wrong} wrong answers; a probability moved by at most {soak.gap:.3f}")
    print(f"{len(soak.delays)} moves, served within {max(soak.delays):.1f} s")
    print(f"Statuses {dict(soak.statuses)}; replays {server.health()['replayed']}")
    print(f"Candidates' texts: {server.candidate_texts()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--store", help="Keeps the trained versions for another run.")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        location = given.store or folder
        add_rollout(location, "moving")
        store = Store.open(location)
        for method in set(given.methods).difference(store.names()):
            add_version(location, method, method=method)
        for name in {"shadowed", "canaried"}.difference(store.names()):
            shutil.copytree(f"{location}/classifiers/moving", f"{location}/classifiers/{name}")
        try_out(store, "shadowed", 2, shadow=True)
        try_out(store, "canaried", 2, canary=30)
        soak = Soak(store, sms_texts(given.file)[:100])
        with running("-m", "gptclf", "serve", "--store", location, "--port") as server:
            asyncio.run(run(soak, server, given.minutes * 60))


if __name__ == "__main__":
    main()
