"""A report as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gptclf.gate.report import AnyReport
from gptclf.records.classifier import ClassifierSpec
from gptclf.records.training import Scores
from gptclf.reports import charts, words

MOST_CONFUSED = 16  # classes in the matrix


def as_page(
    report: AnyReport, spec: ClassifierSpec | None = None, test: Scores | None = None
) -> str:
    checkpoints = getattr(report, "checkpoints", [])
    page = _template().render(
        report=report,
        spec=spec,
        test=test,
        words=words,
        checkpoints=checkpoints,
        accuracy_chart=charts.accuracy(checkpoints),
        drift_chart=charts.drift(checkpoints),
        calibration_chart=charts.calibration(test.calibration if test else []),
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
    """The classes of the commonest mistakes, side by side, and then others while there is room."""
    cells = Counter({(a, b): n for a, row in confusion.items() for b, n in row.items() if a != b})
    labels = list(
        dict.fromkeys([x for pair, _ in cells.most_common() for x in pair] + [*confusion])
    )
    return sorted(labels) if len(labels) <= MOST_CONFUSED else labels[:MOST_CONFUSED]
