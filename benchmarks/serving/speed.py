"""`gptclf serve` beside the usual deployment, and beside transformers' `generate`.

python benchmarks/serving/speed.py SMSSpamCollection [SHARE]

Both servers are behind Ray Serve's proxy, and neither caches answers. Figures are taken after a
warm-up on other texts. The classifier has no early exit, so every text passes every block. On a
slow machine, a SHARE such as 0.2 sends fewer requests.
"""

import asyncio
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
from rig import Running, Timed, add_version, load, post, running, session, sms_texts
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 128
BASE_BYTES = 124_439_808 * 4  # GPT-2's weights in fp32
# The peer's largest batch, seconds that it waits to fill one, and texts in each sorted part.
PEER_SETTINGS = [(8, 0, 8), (16, 0, 4), (32, 0.05, 4), (32, 0.05, 8), (32, 0.05, 16)]


async def stream(client: aiohttp.ClientSession, prompt: str, most: int) -> int:
    body = {"prompt": prompt, "max_tokens": most, "stream": True}
    body["stream_options"] = {"include_usage": True}
    async with client.post("/v1/completions", json=body) as response:
        events = (await response.text()).split("data: ")
    return int(json.loads(events[-2])["usage"]["completion_tokens"])


async def time_beside_peer(server: Running, texts: Sequence[str], share: float) -> None:
    """The two take turns, because the machine's speed drifts."""
    with running(Path(__file__).with_name("peer.py")) as peer:
        async with session(server) as ours, session(peer) as theirs:
            asks, rates = (partial(post, ours), partial(post, theirs)), {}
            trial = texts[200:][: int(400 * share)]
            for ask in asks:
                await load(ask, texts[: int(200 * share)], 1)
                await load(ask, trial, 32)
            for settings in PEER_SETTINGS:
                await theirs.post("/tune", json=settings)
                rates[settings] = (await load(asks[1], trial, 32)).rate
            print("The peer's settings:", {key: round(rate) for key, rate in rates.items()})
            for connections, start, size in (1, 1000, 50), (32, 2000, 200):
                best = max(rates, key=rates.__getitem__) if connections > 1 else (1, 0, 1)
                await theirs.post("/tune", json=best)
                parts = [texts[start + size * turn :][:size] for turn in range(int(10 * share))]
                turns = [[await load(ask, part, connections) for ask in asks] for part in parts]
                mine, other = (Timed.joined(own) for own in zip(*turns, strict=True))
                print(f"{connections} connections: {mine}; the peer {other}")
                latency, rate = mine.ms(0.5) / other.ms(0.5), mine.rate / other.rate
                print(f"  {latency:.2f} of its median latency, {rate:.2f}x its throughput")


async def time_sharing(server: Running, store: str, texts: Sequence[str], share: float) -> None:
    timed = texts[1000:][: int(500 * share)]
    async with session(server) as client:
        ask = partial(post, client, model="head-0")
        alone = await load(ask, timed, 1)
        print(f"One head: {alone}")
        before, names = server.memory("ServeReplica"), [f"head-{n}" for n in range(10)]
        for name in names[1:]:
            shutil.copytree(f"{store}/classifiers/head-0", f"{store}/classifiers/.{name}")
            Path(store, "classifiers", f".{name}").rename(Path(store, "classifiers", name))
        while len(server.health()["classifiers"]) < len(names):
            await asyncio.sleep(0.5)
        await load(partial(post, client, model=names), texts[: int(100 * share)], 1)
        ten = await load(partial(post, client, model=names), timed, 1)
        each = (server.memory("ServeReplica") - before) / 9
        print(f"Ten heads: {ten}; {ten.ms(0.5) / alone.ms(0.5):.2f}x one head's median")
        print(f"Each further head: {each / 1e6:.1f} MB, {each / BASE_BYTES:.1%} of the base")

        async def keep_streaming(prompt: str) -> None:
            while True:
                await stream(client, prompt, 512)

        for count in (1, 8):
            prompts = [" ".join(texts[4000 + 12 * n :][:12]) for n in range(count)]
            streams = [asyncio.create_task(keep_streaming(prompt)) for prompt in prompts]
            beside = await load(ask, timed, 1)
            for task in streams:
                task.cancel()
            print(
                f"Beside {count} streams: {beside}; {beside.ms(0.99) / alone.ms(0.99):.2f}x the p99"
            )


async def time_generating(server: Running, texts: Sequence[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(
        "gpt2", pad_token="<|endoftext|>", padding_side="left"
    )
    model: Any = AutoModelForCausalLM.from_pretrained("gpt2")
    async with session(server) as client:
        for count in (1, 1, 8, 8):  # the first of each pair warms both up
            prompts = texts[5000 : 5000 + count]
            started = time.perf_counter()
            tokens = await asyncio.gather(*(stream(client, p, NEW_TOKENS) for p in prompts))
            ours, started = sum(tokens) / (time.perf_counter() - started), time.perf_counter()
            batch = tokenizer(prompts, padding=True, return_tensors="pt")
            model.generate(
                **batch, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=50256
            )
            theirs = count * NEW_TOKENS / (time.perf_counter() - started)
            print(
                f"{count} streams: {ours:.0f} tokens/s against {theirs:.0f}, {ours / theirs:.2f}x"
            )


async def main(file: str, share: float = 1) -> None:
    os.environ["RAY_SERVE_ENABLE_DIRECT_INGRESS"] = "0"
    texts = sms_texts(file)
    with TemporaryDirectory() as store:
        add_version(store, "head-0", method="readout", early_exit=False)
        started = time.perf_counter()
        with running("-m", "gptclf", "serve", "--store", store, "--port") as server:
            print(f"Start to first answer: {time.perf_counter() - started:.0f} s")
            while not server.health()["replayed"]:
                await asyncio.sleep(0.5)
            print(f"Served in {server.health()['precisions']['head-0']}")
            await time_generating(server, texts)
            await time_beside_peer(server, texts, share)
            await time_sharing(server, store, texts, share)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(float, sys.argv[2:])))
