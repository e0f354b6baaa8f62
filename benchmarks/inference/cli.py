"""Times classification beside its peers, on the CPU. It needs the `peers` extra, and Linux.

python benchmarks/inference STORE NAME FILE [options]

Each engine has its own process and the same distinct texts, and its time includes tokenizing.
Peers run the classifier's base with a head on the last token, in sorted batches of the size that
a trial finds best. OpenVINO's int8 comes two ways: NNCF's static quantization with SmoothQuant,
and int8 weights with activations quantized as the model runs.
"""

import argparse
import sys
from pathlib import Path

from gptclf.errors import GptclfError
from inference.compare import compare
from inference.engines import PEERS


def main() -> None:
    parser = argparse.ArgumentParser(
        "inference", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, engines = parser.add_argument, ["gptclf", "command", *PEERS]
    add("store")
    add("name")
    add("file", type=Path, help="Labelled rows that the classifier was not trained on.")
    add("--version", type=int, help="By default, the live one.")
    add("--engines", nargs="+", choices=engines, default=engines)
    add("--precision", nargs="+", choices=["auto", "int8", "bf16", "fp32"], default=["auto"])
    add("--texts", type=int, default=10_000, help="The most to time in bulk.")
    add("--seconds", type=float, default=20, help="About the most that an engine gets in bulk.")
    add("--turns", type=int, default=2, help="The calls that the bulk texts are split into.")
    add("--threads", type=int, help="For every engine. By default, as many as torch takes.")
    add("--cache", type=Path, default=Path.home() / ".cache/gptclf-peers", help="Of conversions.")
    add("--json", type=Path, help="A file for the results.")
    given = parser.parse_args()
    if min(given.texts, given.seconds, given.turns) <= 0:
        parser.error("--texts, --seconds and --turns must be positive")
    try:
        results = compare(given)
    except GptclfError as error:
        sys.exit(str(error))
    print(*results.lines(), sep="\n")
    if given.json:
        given.json.parent.mkdir(parents=True, exist_ok=True)
        given.json.write_text(results.model_dump_json(indent=1) + "\n")
