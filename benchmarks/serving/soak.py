"""Mixed load with promotions, rollbacks and a spell of overload. Every answer is checked.

python benchmarks/serving/soak.py SMSSpamCollection [MINUTES]
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import aiohttp
from rig import Running, add_version, running, session, sms_texts

from gptclf.backends import CPU
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import load_for_inference, stored_base
from gptclf.store.live import promote, roll_back
from gptclf.store.store import Store

METHODS = ["readout", "linear", "last-block", "lora", "full"]
NEW_TOKENS, TOLERANCE = 48, 0.05
CONNECTIONS, OVERLOAD_CONNECTIONS, OVERLOAD_SECONDS = 8, 600, 30


class Soak:
    def __init__(self, store: Store, texts: Sequence[str]) -> None:
        """The right answers come from the engine here, for each text alone."""
        self.store, self.texts = store, texts
        self.statuses: Counter[int] = Counter()
        self.wrong, self.gap = 0, 0.0
        self.delays: list[float] = []
        engine = Engine(stored_base(store, store.version("readout").plan().base), CPU)
        self.probs, self.replies, tokenizer = {}, {}, engine.base.tokenizer
        for version in (version for name in METHODS for version in store.versions(name)):
            head = load_for_inference(version, version.manifest(), engine)
            for text in texts:
                found = engine.classify(head, [engine.encode(head, text).tokens])
                self.probs[version.name, version.number, text] = found[0, 0].item()  # of ham
        for text in texts[:8]:
            generation = Generation(tokenizer, tokenizer.encode(text), NEW_TOKENS)
            while not generation.done:
                engine.step([generation])
            self.replies[text] = generation.text

    async def classify(self, client: aiohttp.ClientSession, pick: random.Random) -> None:
        text, name = pick.choice(self.texts), pick.choice(METHODS)
        path = pick.choice(["/classify", f"/predict?model={name}", f"/models/{name}"])
        body = (
            {"input": text, "model": pick.sample(METHODS, 2)}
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
        gap = max(abs(ham - self.probs[name, version, text]) for name, version, ham in found)
        self.wrong, self.gap = self.wrong + (gap > TOLERANCE), max(self.gap, gap)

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
        for wanted in (1, 2):
            await asyncio.sleep(15)
            if wanted == 1:
                roll_back(self.store, "readout")
            else:
                promote(self.store, self.store.version("readout", 2), "for a benchmark")
            moved = time.monotonic()
            while (await asyncio.to_thread(server.health) or {}).get("classifiers", {}).get(
                "readout"
            ) != wanted:
                await asyncio.sleep(0.1)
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


def main(file: str, minutes: str = "10") -> None:
    with TemporaryDirectory() as store:
        for method in METHODS:
            add_version(store, method, method=method)
        add_version(store, "readout", seed=1, lr=3e-4)
        soak = Soak(Store.open(store), sms_texts(file)[:100])
        with running("-m", "gptclf", "serve", "--store", store, "--port") as server:
            asyncio.run(run(soak, server, float(minutes) * 60))


if __name__ == "__main__":
    main(*sys.argv[1:])
