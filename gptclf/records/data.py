"""Texts and rows, and the hashes by which a store knows them.

A text is one string, even if it has several fields, such as a subject and a body.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple, Self, get_args

from pydantic import Field

from gptclf.errors import InputError, listed
from gptclf.records import Schema, hash_bytes

# ASCII's unit separator. It is whitespace to Python, so it changes no row's hash.
FIELD_SEPARATOR = "\x1f"

_FEW_MARKS = 32  # `unicodedata` puts so many in order quickly
_MAYBE_MANY_MARKS = re.compile(rf"[^\w\s]{{{_FEW_MARKS}}}")

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Source = Split | Literal["unlabelled", "corrections"]  # what a run's file is for


class Row(NamedTuple):
    text: str  # from `join_fields`
    labels: tuple[str, ...]  # exactly one, unless the file lists them


def row_hash(text: str) -> str:
    """Texts that differ only in letter case or spacing are the same row."""
    folded = " ".join(nfc(text).casefold().split())
    return hash_bytes(folded.encode())[:32]


class Assignments(Schema):
    """The hashes of the rows on each split. It holds no text."""

    rows: dict[Split, list[str]]
    absent: dict[str, Split]  # rows of earlier versions, in case they come back
    corrected: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # the corrections' labels

    @classmethod
    def of(cls, splits: Mapping[Split, Sequence[Row]], earlier: Mapping[str, Split]) -> Self:
        rows = {split: sorted({row_hash(row.text) for row in splits[split]}) for split in SPLITS}
        present = {key for keys in rows.values() for key in keys}
        return cls(rows=rows, absent={k: split for k, split in earlier.items() if k not in present})

    def splits(self) -> dict[str, Split]:
        """A row that users' files put on two splits counts as on the earlier, such as training."""
        return self.absent | {key: split for split in reversed(SPLITS) for key in self.rows[split]}


def join_fields(fields: Sequence[str]) -> str:
    """Every text from a user passes here, so that none can bring a separator of its own.

    The result is empty if every field is blank.
    """
    text = FIELD_SEPARATOR.join(map(as_lines, fields))
    return "" if text.isspace() else text


def as_lines(text: str) -> str:
    """Return the text as people should see it, with a line break between its fields."""
    return text.replace(FIELD_SEPARATOR, "\n")


def order_fields[Cell](
    given: Mapping[str, Cell] | Sequence[Cell], columns: Sequence[str]
) -> Sequence[Cell]:
    """Match a row's fields, by name or by position, to the text columns of a classifier."""
    names = listed([repr(name) for name in columns], 20)
    if not isinstance(given, Mapping):
        if len(given) != len(columns):
            count = "1 field" if len(columns) == 1 else f"{len(columns)} fields"
            raise InputError(f"the classifier reads {count} ({names}), and got {len(given)}")
        return given
    # As in a file, a name may be in any letter case, and other fields are passed over.
    folded = {str(key).strip().casefold(): key for key in given}
    keys = [name if name in given else folded.get(name.casefold()) for name in columns]
    if None in keys:
        missing = columns[keys.index(None)]
        raise InputError(f"the field {missing!r} is missing: the classifier reads {names}")
    return [given[key] for key in keys if key is not None]


def nfc(text: str) -> str:
    """Return Unicode's form NFC, in linear time.

    `unicodedata` takes quadratic time to sort a run of combining marks, so it gets them sorted.
    """
    if text.isascii() or not _MAYBE_MANY_MARKS.search(text):
        return unicodedata.normalize("NFC", text)
    pieces = (text[at : at + _FEW_MARKS] for at in range(0, len(text), _FEW_MARKS))
    decomposed = "".join(unicodedata.normalize("NFD", piece) for piece in pieces)
    ordered = _many_marks().sub(
        lambda run: "".join(sorted(run[0], key=unicodedata.combining)), decomposed
    )
    return unicodedata.normalize("NFC", ordered)


@cache
def _many_marks() -> re.Pattern[str]:
    marks = "".join(filter(unicodedata.combining, map(chr, range(0x20000))))
    return re.compile(f"[{marks}]{{{_FEW_MARKS},}}")
