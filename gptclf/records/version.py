"""The records of a classifier's versions, of which one is live, and of its jobs."""

import re
from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, Field, JsonValue

from gptclf.errors import DamagedError, InputError
from gptclf.records import Schema, hash_bytes
from gptclf.records.classifier import ClassifierSpec, Probe
from gptclf.records.config import Reading, RunConfig, SettledConfig
from gptclf.records.data import Row, Source, row_hash
from gptclf.records.gate import BaseRef
from gptclf.records.training import Evaluation, Prediction, Training

Stage = Literal["prepare", "wait", "finetune", "gate", "promote"]

SECONDS_BETWEEN_HEARTBEATS = 10
SECONDS_UNTIL_CRASHED = 120  # with no heartbeat


class Plan(Schema):
    """What `prepare` settled. The later stages take everything from here."""

    format: Literal[2] = 2
    created: datetime
    settings: dict[str, JsonValue]  # those that were given or inherited, and no defaults
    inherited: list[str] = Field(default_factory=list)  # the keys of the inherited settings
    files: dict[Source, str]  # hashes, as are `suite` and `baseline`
    base: BaseRef
    suite: str
    added_cases: list[str] | None = None  # the ids of those that `cases` added to the suite
    baseline: str
    spec: ClassifierSpec
    # What question 3 requires, with what was inherited from the live version.
    minimums: dict[str, float] = Field(default_factory=dict)
    pinned: str | None = None  # a hash
    columns: Reading | None = None  # those of the training file that have names, for later files

    @property
    def config(self) -> SettledConfig:
        """The settings that this release knows, with defaults for those that were not given."""
        known = {k: value for k, value in self.settings.items() if k in RunConfig.model_fields}
        try:
            return SettledConfig.checked(known | {"inherited": self.inherited}, "its settings")
        except InputError as error:
            raise DamagedError(f"a plan is damaged, or is from a newer gptclf: {error}") from None


class Pinned(Schema):
    """Examples that a classifier must get right."""

    rows: list[Row]


class Predictions(Schema):
    """A version's answers for its held-out rows, so that it is compared with no second pass."""

    rows: list[Prediction]

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


class Manifest(Schema):
    """A trained classifier. It names its weights by hash, so its own hash covers the artifact."""

    format: Literal[1] = 1
    created: datetime
    base: BaseRef
    spec: ClassifierSpec
    weights: str
    predictions: str | None = None
    probes: list[Probe] = Field(default_factory=list)
    training: Training
    evaluation: Evaluation


class Approval(Schema):
    """A version, and the grounds on which it may be served."""

    created: datetime
    version: int
    report: int  # which of the version's gate reports let it in
    report_hash: str
    accepted: str | None = None  # why someone waived question 3


class Candidate(Approval):
    """A version on trial beside the live one. A shadow answers nothing, and a canary a share."""

    percent: float | None = Field(default=None, gt=0, le=100)  # None for a shadow

    @property
    def role(self) -> Literal["shadow", "canary"]:
        return "canary" if self.percent else "shadow"

    def __str__(self) -> str:
        return f"canary for {self.percent:g}% of the texts" if self.percent else "shadow"

    def takes(self, text: str) -> bool:
        """Return whether it answers this text. A larger share includes every smaller one."""
        place = int(hash_bytes(f"{self.version} {row_hash(text)}".encode())[:8], 16) / 16**8
        return 100 * place < (self.percent or 0)


class Pointer(Approval):
    """One entry in a classifier's log. The last entry says what is live, and what is on trial."""

    format: Literal[1] = 1
    action: Literal["promote", "rollback", "release"]
    candidate: Candidate | None = None

    def to_bytes(self) -> bytes:
        """An entry with no candidate lacks the key, so that earlier releases can read it."""
        unset = None if self.candidate else {"candidate"}
        return self.model_dump_json(indent=1, exclude=unset).encode() + b"\n"


class Job(Schema):
    """One `run`, `prepare`, `finetune` or `gate`. It holds no message, which could quote a text."""

    format: Literal[1] = 1
    started: AwareDatetime
    heartbeat: AwareDatetime  # once the job has ended, when it did
    progressed: AwareDatetime  # when the work was last seen to move
    stage: Stage  # the present one, or the last; "wait" is for Ray and its nodes
    seconds: dict[Stage, float] = Field(default_factory=dict)  # so far
    version: int | None = None
    device: Literal["cpu", "cuda"] | None = None  # that training got
    fallback: bool = False  # whether CUDA was wanted, and the CPU was used
    exit_code: int | None = None  # None while it runs, and for ever if it was killed

    def alive(self, now: datetime) -> bool:
        silence = (now - self.heartbeat).total_seconds()
        return self.exit_code is None and silence < SECONDS_UNTIL_CRASHED


def split_version(name: str, number: int | None = None) -> tuple[str, int | None]:
    """Take NAME or NAME@VERSION apart. `number` is a version that was given beside it."""
    bare, at, digits = name.partition("@")
    if not at:
        return name, number
    if not re.fullmatch(r"[1-9][0-9]{0,8}", digits):
        raise InputError("a version's number must follow the '@', as in tickets@3")
    if number not in (None, int(digits)):
        raise InputError(f"two versions were given, {digits} and {number}")
    return bare, int(digits)
