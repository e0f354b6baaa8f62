"""Times every interface beside its peers, one part after another. `make bench` runs this.

python benchmarks/all.py DATA [--parts PART ...] [--bases BASE ...] [options of inference]

DATA holds sms-spam/SMSSpamCollection, and a train.csv and a test.csv in each of banking77, sst2 and
bbc-news. The parts are `inference` (Python and the command), `serving` (HTTP and generation),
`gate`, `methods` (those that tune the body) and `training` (whole runs of `readout` and `linear`).
Only the gate and inference on banking77 are timed on further bases, and only the latter at each
length. Other options are passed on to benchmarks/inference.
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
PARTS = ["inference", "serving", "gate", "methods", "training"]
BASES = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SETS = ["banking77", "sst2", "bbc-news"]
LENGTHS = ["mixed", "short", "long"]
TRAIN, TEST, SMS = "banking77/train.csv", "banking77/test.csv", "sms-spam/SMSSpamCollection"
NEEDS = {
    "inference": [f"{data}/{split}.csv" for data in SETS for split in ("train", "test")],
    "serving": [SMS],
    "methods": [TRAIN],
    "training": [TRAIN, TEST],
}
PEER_LR = 2e-4


def steps(part: str, given: argparse.Namespace, options: list[str]) -> Iterator[list[object]]:
    train, test = given.data / TRAIN, given.data / TEST
    if part == "inference":
        runs = [(SETS[0], base, lengths) for base in given.bases for lengths in given.lengths]
        runs += [(data, given.bases[0], "mixed") for data in SETS[1:]]
        store = given.output / "store"
        for data, base, lengths in runs:
            name, folder = f"{data}-{Path(base).name.lower()}", given.data / data
            if not (store.exists() and live(Store.of(store), name)):
                job = ["--base", base, "--name", name, "--store", store]
                yield ["-m", "gptclf", "run", folder / "train.csv", *job]
            saved = ["--lengths", lengths, "--json", given.output / f"{name}-{lengths}.json"]
            yield [HERE / "inference", store, name, folder / "test.csv", *saved, *options]
    elif part == "serving":
        yield [HERE / "serving/speed.py", given.data / SMS]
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
    add("--lengths", nargs="+", choices=LENGTHS, default=LENGTHS)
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
