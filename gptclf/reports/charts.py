"""The figures behind the page's line charts. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gptclf.records.training import Bin, Epoch

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    """Every coordinate lies between 0 and 1."""

    lines: dict[str, list[Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def accuracy(epochs: Sequence[Epoch]) -> Chart | None:
    values = [epoch.validation_accuracy for epoch in epochs]
    known = [value for value in values if value is not None]
    if not known:
        return None
    low = min(math.floor(min(known) * 10 - 0.1) / 10, 0.9) if min(known) > 0.01 else 0
    return _by_checkpoint({"accuracy": values}, low, 1, "{:.0%}")


def drift(epochs: Sequence[Epoch]) -> Chart | None:
    found = [epoch.forgetting.drift if epoch.forgetting else {} for epoch in epochs]
    lines = {name: [own.get(name) for own in found] for own in found for name in own}
    highest = max((value for own in found for value in own.values()), default=0)
    return _by_checkpoint(lines, 0, highest * 1.1, "{:.2g}") if highest else None


def calibration(bins: Sequence[Bin]) -> Chart | None:
    ticks = [(at / 4, f"{at / 4:.0%}") for at in range(5)]
    points = [(one.confidence, one.accuracy) for one in bins]
    return Chart({"accuracy": points}, ticks, ticks) if bins else None


def _by_checkpoint(
    lines: dict[str, list[float | None]], low: float, high: float, form: str
) -> Chart:
    count = len(next(iter(lines.values())))
    places = [(at + 0.5) / count for at in range(count)]
    return Chart(
        {
            name: [
                (x, (y - low) / (high - low))
                for x, y in zip(places, values, strict=True)
                if y is not None
            ]
            for name, values in lines.items()
        },
        [(x, str(at + 1)) for at, x in enumerate(places)][:: math.ceil(count / 12)],
        [(at / 2, form.format(low + (high - low) * at / 2)) for at in range(3)],
    )
