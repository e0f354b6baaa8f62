"""The usual deployment: a transformers classifier behind Ray Serve, with `serve.batch`.

python benchmarks/serving/peer.py PORT

It gets the same private Ray as gptclf, and runs in bf16 if the CPU has that.
POST /tune sets how it batches.
"""

import asyncio
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from starlette.requests import Request

from gptclf.cluster.connect import connected


def main(port: int) -> None:
    import torch
    from ray import serve

    from gptclf.backends import CPU, DTYPES, backend_for
    from gptclf.cluster.patches import keep_replica_on_loopback

    dtype = DTYPES[backend_for(CPU).training_precision]

    class Peer:
        def __init__(self) -> None:
            keep_replica_on_loopback()
            self.thread = ThreadPoolExecutor(1)  # with several, torch is far slower
            self.thread.submit(self.load).result()

        def load(self) -> None:
            from transformers import AutoModelForSequenceClassification, AutoTokenizer

            self.tokenizer = AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")
            self.model = AutoModelForSequenceClassification.from_pretrained(
                "gpt2", dtype=dtype, pad_token_id=self.tokenizer.pad_token_id
            )
            self.together = 32

        def run(self, texts: list[str]) -> list[list[float]]:
            """Sorted by length and cut into parts, which saves most of the padding."""
            encoded = self.tokenizer(texts, truncation=True, max_length=256).input_ids
            order = sorted(range(len(texts)), key=lambda at: len(encoded[at]))
            probs: dict[int, list[float]] = {}
            for start in range(0, len(order), self.together):
                part = order[start : start + self.together]
                batch = self.tokenizer.pad(
                    {"input_ids": [encoded[at] for at in part]}, return_tensors="pt"
                )
                with torch.inference_mode():
                    logits = self.model(**batch, use_cache=False).logits
                probs.update(zip(part, logits.float().softmax(1).tolist(), strict=True))
            return [probs[at] for at in range(len(texts))]

        @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
        async def classify(self, texts: list[str]) -> list[list[float]]:
            return await asyncio.wrap_future(self.thread.submit(self.run, texts))

        async def __call__(self, request: Request) -> dict[str, object]:
            batched: Any = self.classify
            if request.url.path == "/classify":
                return {"probs": await batched((await request.json())["input"])}
            if request.url.path == "/tune":
                size, wait, self.together = await request.json()
                batched.set_max_batch_size(size)
                batched.set_batch_wait_timeout_s(wait)
            return {"status": "ok"}

    quiet = {"enable_access_log": False}
    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=quiet)
    options: dict[str, Any] = {"ray_actor_options": {"num_cpus": torch.get_num_threads()}}
    serve.run(
        serve.deployment(max_ongoing_requests=256, logging_config=quiet, **options)(Peer).bind()
    )
    signal.pause()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with connected(None), suppress(KeyboardInterrupt):
        main(int(sys.argv[1]))
