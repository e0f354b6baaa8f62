"""A running `gptclf serve` with one classifier on GPT-2, timed and checked over HTTP.

python benchmarks/serving.py PORT FILE, where FILE has the texts to send
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from transformers import AutoModelForCausalLM, AutoTokenizer

from gptclf.data.reader import read_labelled

NEW_TOKENS = 64


def main(port: str, file: str) -> None:
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    texts = [row.text for row in read_labelled(Path(file)).rows][:300]

    def post(route: str, **body: object) -> tuple[Any, float]:
        started = time.monotonic()
        return client.post(route, json=body).raise_for_status().json(), time.monotonic() - started

    alone = [post("/classify", input=text) for text in texts]
    print(f"one connection: median {median(seconds for _, seconds in alone) * 1000:.1f} ms")
    started = time.monotonic()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda text: post("/classify", input=text), texts))
    print(f"32 connections: {len(texts) / (time.monotonic() - started):.0f} texts/s")
    together, seconds = post("/classify", input=texts)
    print(f"one request: {len(texts) / seconds:.0f} texts/s")
    gap = max(
        abs(first - second)
        for (own, _), shared in zip(alone, together["data"], strict=True)
        for first, second in zip(own["data"][0]["probs"], shared["probs"], strict=True)
    )
    print(f"largest difference in probability, alone and in a batch: {gap:.4f}")

    tokenizer = AutoTokenizer.from_pretrained("gpt2")
    reference: Any = AutoModelForCausalLM.from_pretrained("gpt2")
    same, tokens, ours, theirs = 0, 0, 0.0, 0.0
    for prompt in texts[:8]:
        reply, seconds = post("/v1/completions", prompt=prompt, max_tokens=NEW_TOKENS)
        ids = tokenizer(prompt, return_tensors="pt")
        started = time.monotonic()
        output = reference.generate(**ids, max_new_tokens=NEW_TOKENS, pad_token_id=50256)
        ours, theirs = ours + seconds, theirs + time.monotonic() - started
        new = output[0, ids["input_ids"].shape[1] :]
        same += reply["choices"][0]["text"] == tokenizer.decode(new, skip_special_tokens=True)
        tokens += len(new)
    print(f"completions equal to transformers': {same} of 8")
    print(f"tokens/s: {tokens / ours:.0f}, transformers {tokens / theirs:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
