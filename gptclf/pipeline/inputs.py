"""Reads a run's rows. It imports no torch, so that a bad file is refused at once."""

import re
from collections.abc import Mapping
from pathlib import Path

from gptclf.config import RunConfig
from gptclf.data.reader import SAMPLE, Labelled, read_labelled
from gptclf.data.splits import SIDES, Side

Given = Mapping[Side, Labelled]


def read_sides(config: RunConfig, given: Given | None = None) -> Given:
    """`given` has the sides that are in memory already."""
    given = given or {}
    places = dict(zip(SIDES, (config.data or SAMPLE, config.validation, config.test), strict=True))
    return {s: given.get(s) or read_labelled(place, config) for s, place in places.items() if place}


def name_of(config: RunConfig) -> str:
    stem = Path(str(config.data or SAMPLE).removesuffix(".gz")).stem
    words = re.findall(r"[A-Za-z0-9_]+", stem)
    return config.name or "-".join(words).lstrip("_-")[:64] or "classifier"
