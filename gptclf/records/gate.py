"""What the gate stores: baselines, and a report on each version that it judges."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import Field, SerializationInfo, field_serializer

from gptclf.choices import OnForgetting, Precision
from gptclf.records import Schema
from gptclf.records.display import as_html
from gptclf.records.training import Epoch, Forgetting, Status

Verdict = Literal["unchanged", "changed", "regressed", "improved", "errored"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class BaseRef(Schema):
    id: str  # as the user named it; for people and routes, never for loading
    hash: str


class BaselineReply(Schema):
    tokens: list[int]
    text: str
    passed: bool
    hinted: bool = False  # whether the base needed the case's hints
    case: str | None = None  # its hash
    # What changes the size of rounding do to it. Both are None until that has been measured.
    flips: float | None = None  # the share of them that turn its pass into a failure, or back
    wobble: float | None = None  # the most that they move the log odds of one of its tokens

    @property
    def firm(self) -> bool:
        return self.passed and not self.flips


class PassageScore(Schema):
    passage: str  # its hash
    losses: list[float]  # in nats, for parts of equal length
    rounded: list[float]  # the whole passage's loss under each change the size of rounding


class Baseline(Schema):
    format: Literal[1] = 1
    created: datetime
    base: BaseRef
    suite: str  # its hash
    outputs: dict[str, BaselineReply]  # by case id
    passages: dict[str, PassageScore] = Field(default_factory=dict)


class Difference(Schema):
    """A case whose reply is not the baseline's."""

    id: str
    category: str
    verdict: Verdict
    system: str = ""
    prompt: str
    baseline: str
    candidate: str
    faults: list[str]
    # For a case that the base passes and the candidate fails:
    margin: float | None = None  # how far the base was from giving this reply, in logits
    within_noise: bool = False  # whether the case is fragile, or rounding could give this reply


class Category(Schema):
    status: Literal["passed", "failed", "not covered"]
    guarded: list[str]  # the cases that the base passes, which alone can regress
    unguarded: list[str]
    firm: int | None = None  # how many of the guarded ones no rounding made the base fail
    candidate_passes: int
    relative_drop: float | None  # (the base's passes - the candidate's) / the base's
    drift: float | None  # KL(base || candidate), in nats for each token of the base's replies


class Slice(Schema):
    """How the loss on some passages changed. The figures are shares of the base's loss."""

    rise: float
    uncertainty: float
    rounding: float  # the most that a change the size of rounding moved it
    failed: bool


class SuiteResult(Schema):
    """What one run of the suite found, which answers question 1 or 2."""

    status: Status
    verdicts: dict[str, dict[Verdict, int]] = Field(default_factory=dict)  # empty if no case ran
    categories: dict[str, Category] = Field(default_factory=dict)
    differences: list[Difference] = Field(default_factory=list)  # the worst first
    near_ties: int = 0
    slices: dict[str, Slice] = Field(default_factory=dict)

    def count(self, verdict: Verdict) -> int:
        return sum(counts.get(verdict, 0) for counts in self.verdicts.values())

    @property
    def broken(self) -> list[Difference]:
        return [d for d in self.differences if d.verdict in ("regressed", "errored")]

    @property
    def excused(self) -> list[Difference]:
        """The flips that noise can explain, which do not refuse."""
        return [d for d in self.differences if d.within_noise and d.verdict == "changed"]

    @property
    def failed_slices(self) -> dict[str, Slice]:
        return {name: own for name, own in self.slices.items() if own.failed}

    def in_brief(self) -> Forgetting:
        drift = {name: c.drift for name, c in self.categories.items() if c.drift is not None}
        broken = [*(d.id for d in self.broken), *self.failed_slices]
        return Forgetting(status=self.status, broken=broken, drift=drift)


class WordWeights(Schema):
    """How far each word of a text raises the log odds of a label."""

    label: str
    words: list[tuple[str, float]]  # which join into the text


class ReportedRow(Schema):
    """One of the user's rows."""

    row: str  # its hash
    text: str | None = None
    labels: list[str]
    candidate: list[str]
    confidence: float
    live: list[str] | None = None
    weights: WordWeights | None = None

    @field_serializer("text", "weights")
    def _unless_stored(
        self, quoted: str | WordWeights | None, info: SerializationInfo
    ) -> str | WordWeights | None:
        # A stored report is bound by hash, so it could never be deleted.
        return None if info.context == "stored" else quoted


class Requirement(Schema):
    """A test score, and what it had to reach."""

    name: str
    needed: float
    found: float | None  # None if no row measures it
    met: bool


class PairedTest(Schema):
    """The candidate against the live version, on all rows or on one class."""

    label: str | None
    rows: int
    lost: int  # rows that only the live version gets right
    won: int
    credited: int = 0  # wins that stand for the live version's mistakes among the corrections
    p_value: float  # one-sided, after the correction for the number of tests
    worse: bool


class Comparison(Schema):
    live: int  # its version
    status: Literal["passed", "failed", "not compared"]
    overall: PairedTest | None = None
    classes: list[PairedTest] = Field(default_factory=list)  # the worst first
    too_small: list[str] = Field(default_factory=list)  # classes in which no loss could be shown
    added: list[str] = Field(default_factory=list)
    dropped: list[str] = Field(default_factory=list)
    renamed: dict[str, str] = Field(default_factory=dict)  # the new names, by the live version's
    flipped: list[ReportedRow] = Field(
        default_factory=list
    )  # some of the rows lost, then of those won


class Fitness(Schema):
    """The answer to question 3."""

    status: Literal["passed", "failed"]
    reasons: list[str]
    guessing: Requirement
    minimums: list[Requirement]
    pinned: int
    pinned_wrong: list[ReportedRow]
    corrections: int = 0
    corrections_wrong: list[ReportedRow] = Field(default_factory=list)  # they do not refuse
    comparison: Comparison | None  # None if no other version was live
    confusion: dict[str, dict[str, int]]  # test rows, by their label and then the one chosen
    mistakes: list[ReportedRow]  # the most confident ones


class PrecisionCheck(Schema):
    """How far one precision moves the answers that training's precision gives."""

    precision: Precision
    approved: bool
    rows: int
    # All are None if there were too few rows.
    loss: float | None = None  # of accuracy
    changed: float | None = None  # the share of the answers
    shift: float | None = None  # of the confidence, on average
    coarse: bool = False  # whether the weights were rounded as on a CPU without VNNI


class Remedy(Schema):
    name: str
    how: str = ""  # options or a command


class Decision(Schema):
    passed: bool
    regressions: int = 0
    reasons: list[str]  # for a refusal
    notes: list[str] = Field(default_factory=list)  # on how far the suite's word goes
    # None when a stored file was missing or damaged, and the question could not be asked.
    forgetting: SuiteResult | None = None
    serving: SuiteResult | None = None
    fitness: Fitness | None = None

    @property
    def waivable(self) -> bool:
        """Whether question 3 alone stands in the way."""
        return not self.passed and self.fitness is not None and self.reasons == self.fitness.reasons


class Report(Decision):
    """A decision, with what it rests on."""

    format: Literal[1] = 1
    artifact: str  # the hash of the one artifact that this report speaks for
    base: BaseRef
    suite: str
    baseline: str
    near_tie_margin: float
    device: str
    created: datetime
    remedies: list[Remedy] = Field(default_factory=list)  # those that cost no accuracy first

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1, context="stored").encode() + b"\n"


class GateReport(Report):
    name: str
    version: int
    on_forgetting: OnForgetting
    checkpoints: list[Epoch] = Field(default_factory=list)
    chosen_checkpoint: int | None = None  # from 1
    precisions: list[Precision]  # those that it may be served in
    trials: list[PrecisionCheck] = Field(default_factory=list)

    @property
    def tried_coarse_int8(self) -> bool:
        return any(trial.coarse for trial in self.trials)

    @property
    def subject(self) -> str:
        return f"{self.name} version {self.version}"

    def _repr_html_(self) -> str:
        verdict = "passed" if self.passed else "refused"
        return as_html(f"{self.subject}: {verdict}", [*self.reasons, *self.notes])


class CheckpointReport(Report):
    """A report on weights that were tuned elsewhere."""

    checkpoint: str

    @property
    def subject(self) -> str:
        return self.checkpoint


AnyReport = GateReport | CheckpointReport
