"""Times every interface beside its peers, one part after another. `make bench` runs this.

python benchmarks/all.py DATA [--parts PART ...] [--bases BASE ...] [options of inference]

DATA holds sms-spam/SMSSpamCollection, banking77/train.csv and banking77/test.csv. The parts are
`inference` (Python and the command), `serving` (HTTP and generation), `generation` (on the CPU,
beside llama.cpp, which its --help says how to build), `gate`, `methods` (those that tune the body)
and `training` (whole runs of `readout` and `linear`). Only the gate is timed on each of the bases.
`generation` is timed on SmolLM2-360M-Instruct, and the rest on GPT-2. Other options are passed on
to benchmarks/inference.
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gptclf.store.live import live
from gptclf.store.store import Store

HERE = Path(__file__).parent
PARTS = ["inference", "serving", "generation", "gate", "methods", "training"]
BASES = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TRAIN, TEST, SMS = "banking77/train.csv", "banking77/test.csv", "sms-spam/SMSSpamCollection"
NEEDS = {
    "inference": [TRAIN, TEST],
    "serving": [SMS],
    "methods": [TRAIN],
    "training": [TRAIN, TEST],
}
PEER_LR = 2e-4


def steps(part: str, given: argparse.Namespace, options: list[str]) -> Iterator[list[object]]:
    train, test = given.data / TRAIN, given.data / TEST
    if part == "inference":
        store, name = given.output / "store", "banking77"
        if not (store.exists() and live(Store.of(store), name)):
            yield ["-m", "gptclf", "run", train, "--name", name, "--store", store]
        saved = given.output / "inference.json"
        yield [HERE / "inference", store, name, test, "--json", saved, *options]
    elif part == "serving":
        yield [HERE / "serving/speed.py", given.data / SMS]
    elif part == "generation":
        yield [HERE / "generation.py", "--cache", given.output / "gguf"]
    elif part == "gate":
        yield from ([HERE / "gate_speed.py", base] for base in given.bases)
    elif part == "methods":
        yield [HERE / "methods.py", train]
    else:
        yield [HERE / "accuracy.py", train, test, "--peer-lr", PEER_LR]
        yield [HERE / "accuracy.py", train, test, "--method", "linear"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("data", type=Path)
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--bases", nargs="+", default=BASES)
    add(
        "--output",
        type=Path,
        default=Path.home() / ".cache/gptclf-bench",
        help="For a store and the JSON.",
    )
    add("--dry-run", action="store_true", help="Only print the commands.")
    given, options = parser.parse_known_args()
    needed = {given.data / file for part in given.parts for file in NEEDS.get(part, [])}
    if missing := sorted(str(file) for file in needed if not file.is_file()):
        parser.error(f"cannot find {', '.join(missing)}")
    failed = []
    for part in given.parts:
        for step in steps(part, given, options):
            arguments = list(map(str, step))
            print(f"\n$ python {shlex.join(arguments)}", flush=True)
            if not given.dry_run and subprocess.call([sys.executable, *arguments]):
                failed.append(part)
                break
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
