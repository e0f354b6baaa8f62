"""A pass over the suite beside transformers' `generate`, all in fp32 with the model loaded.

python benchmarks/gate_speed.py BASE

Both sides have the same prompts, token limits and stop strings, and their replies are compared.
gptclf's time includes packing the tuned weights, the checks and the drift.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, StoppingCriteria, StoppingCriteriaList

from gptclf.backends import CPU
from gptclf.gate.baseline import Reply, baseline_for
from gptclf.gate.foreign import load_tuned
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import load_suite
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base

# Noise on every matrix of every block, as a share of that matrix's own spread.
MODELS = {"unchanged": 0.0, "lightly tuned": 0.03, "heavily damaged": 0.3}
BATCH = 16


class Ended(StoppingCriteria):
    """Hands each new token to its reply, which knows its own limit and stop strings."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self.replies = replies

    def __call__(self, input_ids: Tensor, scores: Any, **more: Any) -> Any:
        for reply, token in zip(self.replies, input_ids[:, -1].tolist(), strict=True):
            if not reply.finish_reason:
                reply.take(token)
        return torch.tensor([bool(reply.finish_reason) for reply in self.replies])


def generate(model: Any, replies: Sequence[Reply], size: int) -> float:
    started = time.perf_counter()
    ordered = sorted(replies, key=lambda reply: (reply.max_tokens // 16, len(reply.prompt)))
    for at in range(0, len(ordered), size):
        batch = ordered[at : at + size]
        width = max(len(reply.prompt) for reply in batch)
        pads = torch.tensor([width - len(reply.prompt) for reply in batch])
        model.generate(
            torch.tensor([[0] * (width - len(r.prompt)) + list(r.prompt) for r in batch]),
            attention_mask=(torch.arange(width) >= pads[:, None]).long(),
            max_new_tokens=max(reply.max_tokens for reply in batch),
            stopping_criteria=StoppingCriteriaList([Ended(batch)]),
            do_sample=False,
            pad_token_id=0,
        )
    return time.perf_counter() - started


def main(base_id: str) -> None:
    suite, engine = load_suite(), Engine(load_base(locate_base(base_id)), CPU)
    baseline = baseline_for(engine, base_id, suite, [])
    examiner, started = Examiner(engine, suite, baseline), time.perf_counter()
    examiner.is_it_still_the_base(None, for_drift=True)
    print(f"The base's own pass, once in a run: {time.perf_counter() - started:.1f} s")
    for name, noise in MODELS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(base_id, dtype=torch.float32)
        for key, weight in model.named_parameters():
            if weight.dim() == 2 and any(map(str.isdigit, key)):
                weight.data += torch.randn_like(weight) * weight.data.std() * noise
        with TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            # Under another hash, or the unchanged model would not be run at all.
            tuned = replace(load_tuned(Path(folder), engine.base), tensor_hashes={})
        started = time.perf_counter()
        answer = examiner.did_it_forget(tuned)
        ours = time.perf_counter() - started
        texts = {key: output.text for key, output in baseline.outputs.items()}
        texts |= {case.id: case.candidate for case in answer.differences}
        print(f"{name}: {len(answer.differences)} replies differ; gptclf {ours:.1f} s")
        for size in (1, BATCH):
            replies = [Reply(tuned, case, baseline.outputs[case.id].hinted) for case in suite.cases]
            theirs = generate(model, replies, size)
            same = sum(reply.text == texts[reply.case.id] for reply in replies)
            print(f"  {size} at a time: {theirs:.1f} s, {theirs / ours:.1f}x; {same} replies equal")


if __name__ == "__main__":
    main(sys.argv[1])
