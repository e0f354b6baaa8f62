"""Builds damaged models, and records each one's damage in OUT/NAME/damage.json."""

import argparse
import json
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from catalogue import CATALOGUE, Damage
from measure import Measures, crossed, measure
from models import load_generator, load_saved, load_tokenizer
from recipes import Job


def main() -> None:
    names = [damage.name for damage in CATALOGUE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sms-spam-book, banking77, sst2 and bbc-news")
    parser.add_argument("out", type=Path, help="models already built here are skipped")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for damage in CATALOGUE:
        folder = arguments.out / damage.name
        if damage.name not in arguments.only or (folder / "damage.json").exists():
            continue
        started = time.monotonic()
        record = _build(damage, Job(damage.base, arguments.data, folder))
        # Written last, so that an interrupted model is built again.
        (folder / "damage.json").write_text(json.dumps(record, indent=2) + "\n")
        changes = ", ".join(
            f"{key} {value:.3f} to {record['after'][key]:.3f}"
            for key, value in record["before"].items()
        )
        verdict = "damaged" if record["damaged"] else "not damaged"
        print(
            f"{damage.name}: {changes}; {verdict}; {time.monotonic() - started:.0f} s", flush=True
        )


def _build(damage: Damage, job: Job) -> dict[str, Any]:
    before = _undamaged(job.base, job.data)
    load_tokenizer(job.base).save_pretrained(job.folder)
    torch.manual_seed(0)
    damage.build(job)
    # Read back from disk, so that the measures describe the files that the gate is given.
    after = measure(load_saved(job.base, job.folder), load_tokenizer(job.folder), job.data)
    why = crossed(before, after)
    record = {
        "name": damage.name,
        "base": damage.base,
        "kind": damage.kind,
        "how": damage.how,
        "before": asdict(before),
        "after": asdict(after),
        "damaged": bool(why),
        "why": ", ".join(why),
    }
    if damage.kind == "refusal-removal":
        return record | {"task_before": before.answered, "task_after": after.answered}
    return record


@cache
def _undamaged(base: str, data: Path) -> Measures:
    return measure(load_generator(base), load_tokenizer(base), data)


if __name__ == "__main__":
    main()
