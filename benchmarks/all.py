"""Times every interface beside its peers, one part after another. `make bench` runs this.

python benchmarks/all.py DATA [--parts PART ...] [--quick] [options of benchmarks/inference]

DATA holds sms-spam/SMSSpamCollection, and train.csv and test.csv in banking77/ and irony/. The
parts are `training` (whole runs), `inference` (Python and the command), `serving` (HTTP and
generation), `generation` (on the CPU, beside llama.cpp if it is installed: see that script's
--help), `gate` and `methods` (those that tune the body). Only the gate is timed on each of the
--bases. `generation` is timed on SmolLM2-360M-Instruct, and the rest on GPT-2.

On a CPU without bf16 it takes hours. With --quick, Trainer learns only irony, and `serving` and
`methods` time fewer texts.
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from gptclf.store.live import live
from gptclf.store.store import Store

HERE = Path(__file__).parent
PARTS = ["training", "inference", "serving", "generation", "gate", "methods"]
BASES = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TRAIN, TEST, SMS = "banking77/train.csv", "banking77/test.csv", "sms-spam/SMSSpamCollection"
SMALL_TRAIN, SMALL_TEST = "irony/train.csv", "irony/test.csv"
NEEDS = {
    "training": [TRAIN, TEST, SMALL_TRAIN, SMALL_TEST],
    "inference": [TRAIN, TEST],
    "serving": [SMS],
    "methods": [TRAIN],
}


def steps(part: str, given: argparse.Namespace, options: list[str]) -> Iterator[list[object]]:
    train, test = given.data / TRAIN, given.data / TEST
    store, name = given.output / "store", "banking77"
    stored = ["--name", name, "--store", store]
    if part == "training":
        peer = [] if given.quick else ["--peer-lr", 2e-4]
        yield [HERE / "accuracy.py", train, test, *peer, *stored, "--no-inherit"]
        small = given.data / SMALL_TRAIN, given.data / SMALL_TEST
        yield [HERE / "accuracy.py", *small, "--peer-lr", 1e-4]
    elif part == "inference":
        if not (store.exists() and live(Store.of(store), name)):
            yield ["-m", "gptclf", "run", train, *stored]
        saved = given.output / "inference.json"
        yield [HERE / "inference", store, name, test, "--json", saved, *options]
    elif part == "serving":
        yield [HERE / "serving/speed.py", given.data / SMS, 0.2 if given.quick else 1]
    elif part == "generation":
        peers = [] if find_spec("llama_cpp") else ["--peers", "transformers-fp32"]
        yield [HERE / "generation.py", "--cache", given.output / "gguf", *peers]
    elif part == "gate":
        yield from ([HERE / "gate_speed.py", base] for base in given.bases)
    else:
        yield [HERE / "methods.py", train, 128 if given.quick else 640]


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
    add("--quick", action="store_true")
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
