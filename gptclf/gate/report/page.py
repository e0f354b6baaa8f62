"""A report as one HTML page with charts. It has no script, and nothing to fetch."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gptclf.gate.report import words
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.gate import AnyReport, GateReport
from gptclf.records.training import Bin, Epoch, Evaluation

MAX_CONFUSED = 16  # classes in the matrix
Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    """Every coordinate lies between 0 and 1."""

    lines: dict[str, list[Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def as_page(
    report: AnyReport, spec: ClassifierSpec | None = None, scores: Evaluation | None = None
) -> str:
    test = scores.test if scores else None
    checkpoints = report.checkpoints if isinstance(report, GateReport) else []
    page = _template().render(
        report=report,
        spec=spec,
        test=test,
        cross_validated=scores and scores.cross_validated == "test",
        words=words,
        checkpoints=checkpoints,
        accuracy_chart=_accuracy_chart(checkpoints),
        drift_chart=_drift_chart(checkpoints),
        calibration_chart=_calibration_chart(test.calibration if test else []),
        confused=_most_confused(report.fitness.confusion if report.fitness else {}),
    )
    return page.encode(errors="backslashreplace").decode()  # a path can hold a lone surrogate


@cache
def _template() -> Template:
    jinja = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["share"] = lambda value: "n/a" if value is None else f"{value:.1%}"
    jinja.filters["figure"] = lambda value: "n/a" if value is None else f"{value:.3g}"
    return jinja.get_template("report.html")


def _most_confused(confusion: Mapping[str, Mapping[str, int]]) -> list[str]:
    """List the classes of the commonest mistakes side by side, and others while there is room."""
    cells = Counter({(a, b): n for a, row in confusion.items() for b, n in row.items() if a != b})
    mistaken = [label for pair, _ in cells.most_common() for label in pair]
    labels = list(dict.fromkeys([*mistaken, *confusion]))
    return sorted(labels) if len(labels) <= MAX_CONFUSED else labels[:MAX_CONFUSED]


def _accuracy_chart(epochs: Sequence[Epoch]) -> Chart | None:
    values = [epoch.validation_accuracy for epoch in epochs]
    known = [value for value in values if value is not None]
    if not known:
        return None
    low = min(math.floor(min(known) * 10 - 0.1) / 10, 0.9) if min(known) > 0.01 else 0
    return _by_checkpoint({"accuracy": values}, low, 1, "{:.0%}")


def _drift_chart(epochs: Sequence[Epoch]) -> Chart | None:
    found = [epoch.forgetting.drift if epoch.forgetting else {} for epoch in epochs]
    lines = {name: [own.get(name) for own in found] for own in found for name in own}
    highest = max((value for own in found for value in own.values()), default=0)
    return _by_checkpoint(lines, 0, highest * 1.1, "{:.2g}") if highest else None


def _calibration_chart(bins: Sequence[Bin]) -> Chart | None:
    ticks = [(at / 4, f"{at / 4:.0%}") for at in range(5)]
    points = [(one.confidence, one.accuracy) for one in bins]
    return Chart({"accuracy": points}, ticks, ticks) if bins else None


def _by_checkpoint(
    lines: dict[str, list[float | None]], low: float, high: float, form: str
) -> Chart:
    count = len(next(iter(lines.values())))
    places = [(at + 0.5) / count for at in range(count)]
    points = {
        name: [(places[at], (y - low) / (high - low)) for at, y in enumerate(ys) if y is not None]
        for name, ys in lines.items()
    }
    x_ticks = [(x, str(at + 1)) for at, x in enumerate(places)][:: math.ceil(count / 12)]
    y_ticks = [(at / 2, form.format(low + (high - low) * at / 2)) for at in range(3)]
    return Chart(points, x_ticks, y_ticks)
