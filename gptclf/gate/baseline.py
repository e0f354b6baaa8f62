"""A base's greedy replies to a suite, recorded before any training."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from gptclf.errors import RefusedError
from gptclf.gate.replies import get_replies
from gptclf.gate.suite import BUILT_IN, Suite
from gptclf.inference.engine import Engine
from gptclf.progress import SILENT, Reporter
from gptclf.schema import Schema


class BaseRef(Schema):
    id: str  # as the user named it; for people and routes, never for loading
    hash: str


class Output(Schema):
    tokens: list[int]
    text: str
    passed: bool


class Baseline(Schema):
    format: Literal[1] = 1
    created: datetime
    base: BaseRef
    suite: str  # its hash
    outputs: dict[str, Output]  # by case id


def record_baseline(
    engine: Engine, base_id: str, suite: Suite, reporter: Reporter = SILENT
) -> Baseline:
    progress = partial(reporter.progress, "Baseline")
    replies = get_replies(engine.base, suite.cases, engine.step, {}, on_progress=progress)
    outputs = {
        case.id: Output(tokens=reply.tokens, text=reply.text, passed=not case.faults(reply.text))
        for case, reply in zip(suite.cases, replies, strict=True)
    }
    base = BaseRef(id=base_id, hash=engine.base.hash)
    return Baseline(created=datetime.now(UTC), base=base, suite=suite.hash, outputs=outputs)


def shipped_baselines() -> list[Baseline]:
    files = sorted((BUILT_IN / "baseline").glob("*.json"))
    return [Baseline.model_validate_json(file.read_bytes()) for file in files]


def find_baseline(known: Iterable[Baseline], base: BaseRef, suite: Suite) -> Baseline | None:
    """The first baseline of this base and suite, or None for a base that never had one.

    If the base had one and it no longer fits, a person must decide that the change is meant.
    """
    stale = None
    for baseline in known:
        if baseline.base.hash == base.hash:
            if baseline.suite == suite.hash:
                return baseline
            stale = "it was recorded with other cases"
        elif baseline.base.id == base.id:
            stale = stale or "the base's weights or tokenizer have changed since"
    if stale:
        raise RefusedError(
            f"the baseline of {base.id} is stale: {stale}. If that is meant, record a new one "
            "with `gptclf baseline`, giving it the same --base, --suite and --store"
        )
    return None
