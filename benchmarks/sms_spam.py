"""`gptclf run` with three seeds, beside the book's recipe.

python benchmarks/sms_spam.py FOLDER, where FOLDER holds train.csv, validation.csv and test.csv
"""

import sys
from pathlib import Path
from statistics import mean

from commands import gptclf_run, peer


def main(folder: Path) -> None:
    files = [folder / "train.csv", "--validation", folder / "validation.csv"]
    files += ["--test", folder / "test.csv"]
    runs = [gptclf_run(f"gptclf, seed {seed}", *files, "--seed", seed) for seed in range(3)]
    accuracy = mean(run.output["test"]["accuracy"] for run in runs)
    seconds = mean(run.seconds for run in runs)
    print(f"gptclf, mean: accuracy {accuracy:.4f}; {seconds:.1f} s", flush=True)
    theirs = peer("the book's recipe", "book_recipe.py", folder)
    print(f"gptclf is {theirs.seconds / seconds:.1f} times as fast")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
