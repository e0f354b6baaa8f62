"""What is remembered of a training run. None of it is a user's text."""

from gptclf.schema import Schema


class Settings(Schema):
    lr: float
    epochs: int
    batch_size: int
    seed: int


class Epoch(Schema):
    train_loss: float
    validation_loss: float | None
    validation_accuracy: float | None


class Training(Schema):
    settings: Settings
    device: str
    rows: int
    truncated: int  # texts on any side
    epochs: list[Epoch]
    chosen_epoch: int  # from 1
    seconds: float


class ClassScores(Schema):
    rows: int
    precision: float
    recall: float
    f1: float


class Scores(Schema):
    rows: int
    accuracy: float
    macro_f1: float  # over the classes that occur or are predicted
    classes: dict[str, ClassScores]


class Evaluation(Schema):
    """A side with no rows has no scores."""

    validation: Scores | None
    test: Scores | None
    test_unseen: Scores | None  # without the rows that also occur in training
    unevaluated: list[str]  # classes with no test row
