"""A base's greedy replies to a suite, recorded before any training."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial

from gptclf.backends import describe_device
from gptclf.errors import CaseError, InputError, RefusedError
from gptclf.gate.replies import Reply, finish
from gptclf.gate.suite import BUILT_IN, Case, Suite, load_suite
from gptclf.inference.engine import Engine
from gptclf.progress import SILENT, Reporter
from gptclf.records.gate import Baseline, BaseRef, Output


def record_baseline(
    engine: Engine,
    base_id: str,
    suite: Suite,
    reporter: Reporter = SILENT,
    kept: Mapping[str, Output] | None = None,
) -> Baseline:
    """Of every case that has no `kept` output."""

    def ask(cases: Sequence[Case], hinted: bool) -> dict[str, Output]:
        replies = [Reply(engine.base, case, hinted) for case in cases]
        finish(replies, engine.step, partial(reporter.progress, "Baseline" + ", hinted" * hinted))
        return {r.case.id: _output(r, hinted, suite.case_hashes[r.case.id]) for r in replies}

    outputs = dict(kept or {})
    if cases := [case for case in suite.cases if case.id not in outputs]:
        where = describe_device(engine.device)
        reporter.say(f"Recording the baseline of {base_id} for {len(cases)} cases on {where}")
    outputs |= ask(cases, False)
    outputs |= ask([case for case in cases if case.hints and not outputs[case.id].passed], True)
    return Baseline(
        created=datetime.now(UTC),
        base=BaseRef(id=base_id, hash=engine.base.hash),
        suite=suite.hash,
        outputs={case.id: outputs[case.id] for case in suite.cases},
    )


def _output(reply: Reply, hinted: bool, case: str) -> Output:
    try:
        passed = not reply.faults()
    except CaseError as error:
        raise InputError(f"the case {reply.case.id!r} cannot be used: {error}") from None
    return Output(tokens=reply.tokens, text=reply.text, passed=passed, hinted=hinted, case=case)


def shipped_baselines() -> list[Baseline]:
    files = sorted((BUILT_IN / "baseline").glob("*.json"))
    return [Baseline.model_validate_json(file.read_bytes()) for file in files]


def baseline_for(
    engine: Engine,
    base_id: str,
    suite: Suite,
    stored: Sequence[Baseline],
    reporter: Reporter = SILENT,
) -> Baseline:
    """A stored or shipped baseline. Only cases that this base has never had are recorded.

    Where the base or a case has changed under its name, a person must decide that it is meant.
    """
    shipped = shipped_baselines()
    known = [*stored, *shipped]
    own = [baseline for baseline in known if baseline.base.hash == engine.base.hash]
    if exact := next((baseline for baseline in own if baseline.suite == suite.hash), None):
        return exact
    if not own and any(baseline.base.id == base_id for baseline in known):
        raise _stale(base_id, "the base's weights or tokenizer have changed since")
    by_hash = {output.case: output for b in reversed(own) for output in b.outputs.values()}
    kept = {key: by_hash[case] for key, case in suite.case_hashes.items() if case in by_hash}
    built_in = load_suite().case_hashes
    for key, case in suite.case_hashes.items():
        # A release may edit a built-in case, and that must not stop the users of other bases.
        earlier = [b for b in own if b in shipped or case != built_in.get(key)]
        if key not in kept and any(key in baseline.outputs for baseline in earlier):
            raise _stale(base_id, f"the case {key!r} has been edited since")
    return record_baseline(engine, base_id, suite, reporter, kept)


def _stale(base_id: str, why: str) -> RefusedError:
    return RefusedError(
        f"the baseline of {base_id} is stale: {why}. If that is meant, record a new one with "
        "`gptclf baseline`, giving it the same --base, --suite, --cases and --store"
    )
