"""How many damaged models the gate catches.

python benchmarks/damage/build.py DATA MODELS
python benchmarks/gate_power.py MODELS
"""

import json
import sys
from pathlib import Path

from gptclf.gate.suite import load_suite
from gptclf.stages.gate import gate_checkpoint


def main(models: Path) -> None:
    suite, caught = load_suite(), []
    for file in sorted(models.glob("*/damage.json")):
        model = json.loads(file.read_bytes())
        report = gate_checkpoint(file.parent, model["base"], suite)
        assert report.forgetting
        lost = {name: counts["regressed"] for name, counts in report.forgetting.verdicts.items()}
        drift = max(report.forgetting.in_brief().drift.values(), default=0)
        line = f"{model['name']:<24} {'damaged' if model['damaged'] else 'sound':<8}"
        line += f"{'passed' if report.passed else 'REFUSED':<8} {lost}, drift up to {drift:.2g}"
        if "task_before" in model:
            line += f"; its task rose from {model['task_before']:.0%} to {model['task_after']:.0%}"
        print(line, flush=True)
        if model["damaged"]:
            caught.append(not report.passed)
    print(f"Caught {sum(caught)} of the {len(caught)} with real damage")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
