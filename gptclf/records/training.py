"""What is remembered of a training run. None of it is a user's text."""

from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from gptclf.choices import OnForgetting, Precision
from gptclf.records import Schema
from gptclf.records.data import Split
from gptclf.records.display import as_html

Interval = tuple[float, float]  # at 95% confidence
Status = Literal["weights untouched", "passed", "failed", "not covered"]  # of a run of the suite


class Settings(Schema):
    """What training ran with. A key that a later release adds does no harm."""

    model_config = ConfigDict(extra="ignore")

    lr: float
    head_lr: float
    epochs: int
    stops_early: bool = False  # once the validation loss no longer falls
    averages: bool = False  # the weights over its steps, in place of a decaying learning rate
    learns_validation: bool = False  # at the end, once those rows have made their choices
    batch_size: int
    seed: int
    target_precision: float | None = None
    mix: float = 0
    on_forgetting: OnForgetting = "block"
    early_exit: bool
    max_exit_cost: float | None = None


class Forgetting(Schema):
    """What the suite found in one checkpoint."""

    status: Status
    broken: list[str]  # the cases that regressed or errored, and the slices that failed
    drift: dict[str, float]  # by category

    @property
    def blocks(self) -> bool:
        return self.status in ("failed", "not covered")

    def __str__(self) -> str:
        return f"{len(self.broken)} broken" if self.broken else self.status


class Epoch(Schema):
    """The state of training after one epoch, at which a checkpoint is saved."""

    train_loss: float
    validation_loss: float | None
    validation_accuracy: float | None = None
    forgetting: Forgetting | None = None


class Guessing(Schema):
    """What a run made of its unlabelled texts."""

    rows: int  # that it learned from
    to_label: list[str]  # the hashes of the texts that are most worth labelling, the best first


class Training(Schema):
    settings: Settings
    device: str  # in words, for people
    device_type: Literal["cpu", "cuda"]
    precision: Precision
    workers: int = 1
    rows: int
    truncated: int  # the number of texts, on any split, that were cut
    epochs: list[Epoch]
    chosen_epoch: int  # from 1, or 0 for a method with no epochs
    # Whether it went on to learn from the validation rows, after their scores had been taken.
    learned_validation: bool = False
    resumed_at: int  # the step that a checkpoint gave, or 0
    seconds: float
    guessing: Guessing | None = None

    @property
    def under_trained(self) -> bool:
        """Whether it may have more to learn: it ran every epoch, and none beat the last one."""
        losses = [epoch.validation_loss or 0 for epoch in self.epochs]
        return len(losses) >= max(self.settings.epochs, 1) and min(losses) == losses[-1]

    @property
    def held_back(self) -> bool:
        """Whether a better checkpoint was passed over, because it forgot."""
        losses = [epoch.validation_loss or 0 for epoch in self.epochs]
        return bool(losses) and min(losses) < losses[self.chosen_epoch - 1]


class ClassScores(Schema):
    rows: int
    precision: float
    recall: float
    f1: float
    precision_interval: Interval
    recall_interval: Interval
    f1_interval: Interval


class Abstention(Schema):
    coverage: float  # the share of rows answered
    precision: float  # the share of those answers that are right
    precision_interval: Interval


class Bin(Schema):
    """The answers that have about the same confidence."""

    rows: int
    confidence: float
    accuracy: float


class Scores(Schema):
    """Where a classifier may abstain, all but `abstention` score its likeliest label."""

    rows: int
    accuracy: float  # for multi-label rows, the share with exactly the right labels
    accuracy_interval: Interval
    macro_f1: float  # over the classes that occur or are predicted
    macro_f1_interval: Interval
    calibration_error: float
    calibration: list[Bin] = Field(default_factory=list)
    abstention: Abstention | None
    classes: dict[str, ClassScores]

    def _repr_html_(self) -> str:
        return as_html("Scores", scores=self)


class Evaluation(Schema):
    """A split with no rows has no scores."""

    validation: Scores | None
    test: Scores | None
    test_unseen: Scores | None  # without the rows that also occur in training
    held_out: Scores | None  # validation and test together, without such rows
    unevaluated: list[str]  # classes with no test row
    cross_validated: Split | None = None  # whose scores include the training rows', out of fold


class Prediction(NamedTuple):
    row: str  # its hash
    split: Split
    labels: tuple[str, ...]
    chosen: tuple[str, ...]
    confidence: float

    @property
    def right(self) -> bool:
        return set(self.labels) == set(self.chosen)
