"""A baseline as it is stored."""

from datetime import datetime
from typing import Literal

from gptclf.schema import Schema


class BaseRef(Schema):
    id: str  # as the user named it; for people and routes, never for loading
    hash: str


class Output(Schema):
    tokens: list[int]
    text: str
    passed: bool
    hinted: bool = False  # whether the base needed the case's hints
    case: str | None = None  # its hash


class Baseline(Schema):
    format: Literal[1] = 1
    created: datetime
    base: BaseRef
    suite: str  # its hash
    outputs: dict[str, Output]  # by case id
