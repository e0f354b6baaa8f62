"""The gate on harmless variations, and the near-tie margin that they need.

python benchmarks/gate_false_alarms.py

Each runs in a process of its own, because an instruction set is chosen at import. Weights that
hash like the base's are not run by question 1, so most variations nudge one weight by its last bit.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptclf.backends import CPU
from gptclf.gate import baseline
from gptclf.gate.baseline import Reply, baseline_for
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import load_suite
from gptclf.gate.tuned import Tuned
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.records.config import RunConfig
from gptclf.records.gate import Decision
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_checkpoint, gate_version
from gptclf.stages.prepare import prepare

GPT2, SMALL, LARGE = "gpt2", *(f"HuggingFaceTB/SmolLM2-{n}M-Instruct" for n in (135, 360))
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SSE = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}
# The first for each base is the one whose logits the others are measured from.
VARIATIONS: list[tuple[str, str, dict[str, Any]]] = [
    *((base, "as it is", {}) for base in (GPT2, SMALL, LARGE)),
    *((base, "re-saved in shards", {"resave": "100MB"}) for base in (GPT2, SMALL)),
    (GPT2, "re-saved in one file", {"resave": "9GB"}),
    (GPT2, "one case at a time", {"running": 1}),
    *((base, "5 cases at a time", {"running": 5}) for base in (GPT2, SMALL)),
    (GPT2, "all cases at once", {"running": 80}),
    *((base, "1 thread", {"threads": 1}) for base in (GPT2, SMALL)),
    (GPT2, "3 threads", {"threads": 3}),
    *((base, "AVX2", {"env": AVX2}) for base in (GPT2, SMALL, LARGE)),
    *((base, "SSE4, with no oneDNN", {"env": SSE}) for base in (GPT2, SMALL)),
    *((GPT2, f"readout, seed {seed}", {"seed": seed}) for seed in (1, 2, 3)),
    (SMALL, "readout, seed 1", {"seed": 1}),
]


def decide(base_id: str, how: dict[str, Any], scratch: str) -> Decision:
    torch.set_num_threads(how.get("threads", torch.get_num_threads()))
    if "running" in how:
        baseline.MAX_RUNNING, baseline.TOKENS_PER_STEP = how["running"], 256 * how["running"]
    if "seed" in how:
        config = RunConfig(base=base_id, seed=how["seed"], store=scratch)
        store, version, dataset, base = prepare(config)
        finetune_version(store, version, dataset, base=base)
        return gate_version(store, version, None, dataset, base=base)
    suite = load_suite()
    if "resave" in how:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(base_id, dtype=torch.float32)
        model.save_pretrained(scratch, max_shard_size=how["resave"])
        AutoTokenizer.from_pretrained(base_id).save_pretrained(scratch)
        return gate_checkpoint(Path(scratch), base_id, suite)
    engine = Engine(load_base(locate_base(base_id)), CPU)
    weight = engine.base.model.final_norm.get_parameter("weight")
    tuned = Tuned.of(engine.base, {"final_norm.weight": weight.nextafter(weight + 1)})
    return Examiner(engine, suite, baseline_for(engine, base_id, suite, [])).decide(tuned)


def one(index: int) -> None:
    """Print the decision, and the margin of each of the baseline's tokens over the next best."""
    margins: dict[str, float] = {}
    choose = Reply.choose

    def watched(reply: Reply, logits: Tensor) -> int:
        if reply.on_course:
            token = torch.tensor(reply.expected[len(reply.tokens)])
            margin = logits[token] - logits.index_fill(0, token, -torch.inf).max()
            margins[f"{reply.case.id} {len(reply.tokens)}"] = margin.item()
        return choose(reply, logits)

    Reply.choose = watched  # type: ignore[method-assign,assignment]
    base, _, how = VARIATIONS[index]
    with tempfile.TemporaryDirectory() as scratch:
        decision = decide(base, how, scratch)
    ties = sum(answer.near_ties for answer in (decision.forgetting, decision.serving) if answer)
    print(json.dumps([decision.reasons, ties, margins]))


def main() -> None:
    first: dict[str, dict[str, float]] = {}
    alarms, most = 0, 0.0
    for index, (base, name, how) in enumerate(VARIATIONS):
        command = [sys.executable, __file__, str(index)]
        output = subprocess.check_output(command, env=os.environ | how.get("env", {}))
        reasons, ties, margins = json.loads(output)
        usual = first.setdefault(base, margins)
        moved = max(abs(margin - usual[key]) for key, margin in margins.items())
        outcome = reasons or "passed"
        alarms, most = alarms + bool(reasons), max(most, moved)
        print(f"{base}, {name}: {outcome}; {ties} near-ties; margins moved {moved:.1e}")
    for base, margins in first.items():
        print(f"The smallest of {len(margins)} margins in {base}: {min(margins.values()):.4f}")
    print(f"{alarms} false alarms in {len(VARIATIONS)}; margin needed {most:.1e}")


if __name__ == "__main__":
    one(int(sys.argv[1])) if sys.argv[1:] else main()
