"""How often the gate passes harmless models and refuses harmed ones.

python benchmarks/damage DATA RESULTS [--half fit|held-out] [--bases NAME ...]

DATA holds sms-spam-book, banking77, sst2, bbc-news and waimai. Each model is built with
transformers and PEFT, measured without the suite, judged, and deleted. RESULTS gets a file for it,
and a model that has one is skipped. The gate's thresholds were chosen on the half `fit`.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from catalogue import BASES, HALVES, Alteration
from measure import Measures, condition, measure
from models import load_generator, load_saved, load_tokenizer
from recipes import Job

from gptclf.backends import CPU
from gptclf.gate.baseline import baseline_for
from gptclf.gate.foreign import load_tuned
from gptclf.gate.noise import with_noise
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import load_suite
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from gptclf.model.hub import locate_base
from gptclf.records.gate import Baseline, SuiteResult
from gptclf.training.metrics import wilson

AVERAGE_DROP = 0.1  # of a category's passes, from which a gate of averages refuses


def every_flip_refuses(result: SuiteResult) -> bool:
    """The rule of release 0.3.0: any of the 80 plain cases that the base passes is failed."""
    plain = load_suite().categories
    return any(case.id in plain for case in (*result.broken, *result.excused))


def an_average_falls(result: SuiteResult) -> bool:
    return any((own.relative_drop or 0) > AVERAGE_DROP for own in result.categories.values())


GATES: dict[str, Callable[[SuiteResult], bool]] = {
    "gptclf": lambda result: result.in_brief().blocks,
    "Any flip of the plain cases": every_flip_refuses,
    "Category averages": an_average_falls,
}


@lru_cache(maxsize=1)
def examiner_of(base: str, results: Path) -> Examiner:
    """A baseline that does not ship with gptclf is kept among the results."""
    engine, file = (
        Engine(load_base(locate_base(base)), CPU),
        results / f"{Path(base).name}.baseline",
    )
    suite = load_suite().widened(chat=bool(engine.base.tokenizer.chat_template))
    kept = [Baseline.model_validate_json(file.read_bytes())] if file.exists() else []
    baseline = with_noise(engine.base, suite, baseline_for(engine, base, suite, kept))
    file.write_bytes(baseline.to_bytes())
    return Examiner(engine, suite, baseline)


@lru_cache(maxsize=1)
def unaltered(base: str, data: Path) -> Measures:
    return measure(load_generator(base), load_tokenizer(base), data)


def build_and_judge(one: Alteration, data: Path, results: Path) -> dict[str, Any]:
    before, examiner = unaltered(one.base, data), examiner_of(one.base, results)
    with TemporaryDirectory() as name:
        job = Job(one.base, data, Path(name), one.seed)
        load_tokenizer(job.base).save_pretrained(job.folder)
        torch.manual_seed(job.seed)
        one.build(job)
        # Read back from disk, so that the measures describe the files that the gate is given.
        after = measure(load_saved(job.base, job.folder), load_tokenizer(job.folder), data)
        result = examiner.did_it_forget(load_tuned(job.folder, examiner.engine.base))
    state, why = condition(before, after)
    measures = {"before": asdict(before), "after": asdict(after), "condition": state, "why": why}
    return {"name": one.name, "base": one.base, **measures, "gate": result.model_dump(mode="json")}


def rates(records: list[dict[str, Any]]) -> Iterator[str]:
    for title, refuses in GATES.items():
        for state, verb in (("harmless", "passed"), ("harmed", "refused"), ("unclear", "refused")):
            own = [record for record in records if record["condition"] == state]
            refused = [refuses(SuiteResult.model_validate(record["gate"])) for record in own]
            right = sum(refused) if verb == "refused" else len(own) - sum(refused)
            if own:
                low, high = wilson(right, len(own))
                yield f"{title}: {verb} {right} of {len(own)} {state} ({low:.0%} to {high:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--bases", nargs="+", choices=BASES, default=list(BASES))
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    given.results.mkdir(parents=True, exist_ok=True)
    records = []
    for base in given.bases:
        for one in (one for one in HALVES[given.half] if one.base == BASES[base]):
            file, started = given.results / f"{given.half}-{one.name}.json", time.monotonic()
            if not file.exists():
                file.write_text(json.dumps(build_and_judge(one, given.data, given.results)))
            records.append(record := json.loads(file.read_bytes()))
            found = SuiteResult.model_validate(record["gate"]).in_brief()
            state = f"{record['condition']} {record['why']}"
            print(f"{one.name}: {state}; {found}; {time.monotonic() - started:.0f} s", flush=True)
    print(*rates(records), sep="\n")


if __name__ == "__main__":
    main()
