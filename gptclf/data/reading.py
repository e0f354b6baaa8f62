"""What a user can say about how a file is to be read. It imports nothing heavy."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from gptclf.schema import Schema
from gptclf.store.s3 import is_uri

STANDARD_INPUT = "-"


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return name


def _located(value: object) -> object:
    """Absolute, because Ray's workers start in another folder."""
    if not isinstance(value, str | Path) or value == STANDARD_INPUT or is_uri(value):
        return value
    return str(Path(value).expanduser().absolute())


Location = Annotated[str, BeforeValidator(_located)]  # a path, an S3 URI or standard input
Column = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Columns = Annotated[
    list[Column],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value),
]


class Reading(Schema):
    """None leaves the choice to the reader. A run's settings include these."""

    text_column: Columns | None = Field(
        default=None,
        title="COLUMN",
        description="A name, or a position from 0. Repeat it to join several.",
    )
    label_column: Column | None = Field(
        default=None, title="COLUMN", description="A name, or a position from 0."
    )
    label_separator: str | None = Field(
        default=None, min_length=1, description="Splits a label cell, for rows with several labels."
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        default=None, description="If it is not found rightly."
    )
    header: bool | None = Field(default=None, description="If the file leaves that unclear.")
    sheet: Column | None = Field(default=None, description="Of a workbook, or a JSON file's key.")

    def is_inherited(self, key: str) -> bool:
        """Whether the setting was given for an earlier run's file, and so may not fit this one."""
        return False
