"""Reads a run's rows. It imports no torch, so that a bad file is refused at once."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gptclf.data.reader import SAMPLE, Labelled, read_labelled
from gptclf.records.config import Reading, RunConfig
from gptclf.records.data import SIDES, Side

Given = Mapping[Side, Labelled]


def read_sides(config: RunConfig, given: Given | None = None) -> Given:
    """`given` has the sides that are in memory already."""
    given = given or {}
    places = dict(zip(SIDES, (config.data or SAMPLE, config.validation, config.test), strict=True))
    return {s: given.get(s) or read_file(place, config) for s, place in places.items() if place}


def read_file(location: str | Path, config: RunConfig) -> Labelled:
    reading, likely = split_columns(config)
    return noting_absent(read_labelled(location, reading, likely), likely)


def split_columns(config: RunConfig) -> tuple[Reading, Reading]:
    """Return how a file must be read, and the inherited columns, which it need not have."""
    keys = [key for key in ("text_column", "label_column") if config.is_inherited(key)]
    likely = {key: getattr(config, key) for key in keys if not by_position(config, key)}
    return config.model_copy(update=dict.fromkeys(likely)), Reading(**likely)


def by_position(reading: Reading, key: str) -> bool:
    """Whether `text_column` or `label_column` counts columns instead of naming them."""
    columns = reading.text_column if key == "text_column" else [reading.label_column or ""]
    return any(column.isdecimal() for column in columns or [])


def noting_absent(file: Labelled, likely: Reading) -> Labelled:
    """Add to the file's summary which of the inherited columns it lacks."""
    present = {str(name).strip().casefold() for name in file.columns}
    wanted = filter(None, [*(likely.text_column or []), likely.label_column])
    notes = [
        f"the inherited column {name!r} is not there"
        for name in wanted
        if name.strip().casefold() not in present
    ]
    return replace(file, summary="; ".join([file.summary, *notes]))


def name_of(config: RunConfig) -> str:
    stem = Path(str(config.data or SAMPLE).removesuffix(".gz")).stem
    words = re.findall(r"[A-Za-z0-9_]+", stem)
    return config.name or "-".join(words).lstrip("_-")[:64] or "classifier"
