"""What the gate found. A report is stored with the version that it judges."""

from datetime import datetime
from typing import Literal, get_args

from gptclf.config import OnForgetting
from gptclf.gate.baseline import BaseRef
from gptclf.schema import Schema

Verdict = Literal["unchanged", "changed", "regressed", "improved"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class Difference(Schema):
    """A case whose tokens are not the baseline's."""

    id: str
    category: str
    verdict: Verdict
    prompt: str
    baseline: str
    candidate: str
    faults: list[str]


class Answer(Schema):
    """To one of the gate's questions."""

    status: Literal["weights untouched", "passed", "failed", "not covered"]
    verdicts: dict[str, dict[Verdict, int]]  # by category; empty if no case ran
    differences: list[Difference]
    near_ties: int

    def count(self, verdict: Verdict) -> int:
        return sum(counts[verdict] for counts in self.verdicts.values())


class Decision(Schema):
    passed: bool
    regressions: int = 0
    reasons: list[str]  # for a refusal
    # Both are None when the evidence was missing or damaged, and no question could be asked.
    forgetting: Answer | None = None
    serving: Answer | None = None


class GateReport(Decision):
    format: Literal[1] = 1
    name: str
    version: int
    artifact: str  # the hash of the one artifact that this report speaks for
    base: BaseRef
    suite: str
    baseline: str
    on_forgetting: OnForgetting
    near_tie_margin: float
    device: str
    created: datetime
