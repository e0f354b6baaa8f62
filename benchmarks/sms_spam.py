"""`gptclf run` beside the book's recipe, each timed as a whole command.

python benchmarks/sms_spam.py FOLDER, where FOLDER holds train.csv, validation.csv and test.csv
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean


def timed(title: str, *arguments: object) -> tuple[float, float]:
    """The test accuracy and the seconds of a Python command."""
    started = time.monotonic()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        sys.exit(done.stderr)
    accuracy = json.loads(done.stdout)["test"]["accuracy"]
    print(f"{title:<20} {accuracy:7.2%} {seconds:7.1f} s", flush=True)
    return accuracy, seconds


def main(folder: Path) -> None:
    files = [folder / "train.csv", "--validation", folder / "validation.csv"]
    files += ["--test", folder / "test.csv"]
    runs = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as store:
            command = ["-m", "gptclf", "run", *files, "--seed", seed, "--store", store, "--json"]
            runs.append(timed(f"gptclf, seed {seed}", *command))
    accuracy, seconds = map(mean, zip(*runs, strict=True))
    print(f"{'gptclf, mean':<20} {accuracy:7.2%} {seconds:7.1f} s", flush=True)
    _, theirs = timed("the book's recipe", Path(__file__).with_name("book_recipe.py"), folder)
    print(f"gptclf is {theirs / seconds:.1f} times as fast")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
