"""The JSON records of a version. Their fields are a stored format: see docs/store.md."""

from datetime import datetime
from typing import Literal

from gptclf.config import RunConfig
from gptclf.data.splits import Side
from gptclf.gate.baseline import BaseRef
from gptclf.model.spec import Spec
from gptclf.schema import Schema
from gptclf.training.records import Evaluation, Training


class Plan(Schema):
    """What `prepare` settled. The later stages take everything from here."""

    format: Literal[1] = 1
    created: datetime
    config: RunConfig
    files: dict[Side, str]  # hashes, as are `suite` and `baseline`
    base: BaseRef
    suite: str
    baseline: str
    spec: Spec


class Manifest(Schema):
    """A trained classifier. It names its weights by hash, so its own hash covers the artifact."""

    format: Literal[1] = 1
    created: datetime
    base: BaseRef
    spec: Spec
    weights: str
    training: Training
    evaluation: Evaluation


class Pointer(Schema):
    """One entry in a classifier's log. The last entry says what is live."""

    format: Literal[1] = 1
    created: datetime
    action: Literal["promote", "rollback"]
    version: int
    report: int  # which of the version's gate reports let it in
    report_hash: str
