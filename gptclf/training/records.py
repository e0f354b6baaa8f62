"""What is remembered of a training run. None of it is a user's text."""

from gptclf.schema import Schema

Interval = tuple[float, float]  # at 95% confidence


class Settings(Schema):
    lr: float
    head_lr: float
    epochs: int
    batch_size: int
    seed: int
    target_precision: float | None = None


class Epoch(Schema):
    train_loss: float
    validation_loss: float | None


class Training(Schema):
    settings: Settings
    device: str
    rows: int
    truncated: int  # texts on any side
    epochs: list[Epoch]
    chosen_epoch: int  # from 1
    resumed_at: int  # the step that a checkpoint gave, or 0
    seconds: float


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


class Scores(Schema):
    """Where a classifier may abstain, all but `abstention` score its likeliest label."""

    rows: int
    accuracy: float  # for multi-label rows, the share with exactly the right labels
    accuracy_interval: Interval
    macro_f1: float  # over the classes that occur or are predicted
    macro_f1_interval: Interval
    calibration_error: float
    abstention: Abstention | None
    classes: dict[str, ClassScores]


class Evaluation(Schema):
    """A side with no rows has no scores."""

    validation: Scores | None
    test: Scores | None
    test_unseen: Scores | None  # without the rows that also occur in training
    unevaluated: list[str]  # classes with no test row
