"""Accuracy against regressions, for each method and remedy.

python benchmarks/remedies.py TRAIN VALIDATION TEST [OPTIONS...]
"""

import sys

from commands import gptclf_run

RUNS = [
    "--method readout",
    "--method linear",
    "--method last-block",
    "--method last-block --lr 5e-5",
    "--method last-block --mix 0.05",
    "--method lora",
    "--method lora --lr 2e-4",
    "--method lora --rank 4 --modules qkv",
    "--method lora --mix 0.05",
    "--method full",
    "--method full --mix 0.05",
]


def main(train: str, validation: str, test: str, *runs: str) -> None:
    for options in runs or RUNS:
        files = [train, "--validation", validation, "--test", test]
        gate = gptclf_run(options, *files, *options.split()).output["gate"]
        broken = [len(epoch["forgetting"]["broken"]) for epoch in gate["checkpoints"]]
        drift = max((own["drift"] for own in gate["forgetting"]["categories"].values()), default=0)
        print(
            f"  {'passed' if gate['passed'] else 'REFUSED'}: {gate['regressions']} regressions in "
            f"checkpoint {gate['chosen_checkpoint']} of {broken}; drift {drift:.2g}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
