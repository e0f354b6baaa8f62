"""Tells texts that stand one to a line from a table, whose cells must be told apart."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

from gptclf.data.decoding import Document
from gptclf.data.formats.delimited import NO_SEPARATOR, SUFFIXES, delimited_table
from gptclf.data.header import MAX_TITLE_ROWS
from gptclf.data.names import BELIEVED, is_usual, looks_like_name, rank
from gptclf.data.table import Record, Table
from gptclf.errors import InputError
from gptclf.records.config import Reading

MIN_TO_TELL = 5  # lines that split alike, before that is no accident
_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?![\w@-]|\.\w)")  # and no id, address or date


def lines_or_table(document: Document, reading: Reading, likely: Sequence[str]) -> Table:
    declared = document.source.suffix in SUFFIXES
    if reading.header is False and not (declared or reading.text_column):
        return _lines(document)
    table = delimited_table(document, reading)
    rows = _first_rows(document, table)
    known = {name.strip().casefold() for name in [*likely, *(reading.text_column or [])]}
    if _has_header(rows, known):
        return table
    top = rows[0][0].strip().casefold()
    heads = top in known or rank(top, "text") in range(BELIEVED + 1) or (declared and is_usual(top))
    if len(rows[0]) == 1 and (reading.header or (heads and (declared or len(rows) > 1))):
        return _one_column(document, reading)
    asked = reading.header or (reading.text_column or ["0"]) not in (["0"], ["text"])
    if asked or _splits_alike(rows, table.separator, declared):
        return table
    return _one_column(document, reading) if declared else _lines(document)


def _first_rows(document: Document, table: Table) -> list[list[str]]:
    """With the spaces after the separators, and whatever the quotes of plain prose do."""
    if table.separator == "\t":
        found = (cells for _, cells in table.records())
    else:
        head = io.StringIO(document.head, newline="")
        found = (cells for cells in csv.reader(head, delimiter=table.separator or ","))
    rows: list[list[str]] = []
    with suppress(InputError):
        rows.extend(islice((row for row in found if "".join(row).strip()), 200))
    return rows or [[""]]


def _has_header(rows: list[list[str]], known: set[str]) -> bool:
    for at, row in enumerate(rows[:MAX_TITLE_ROWS]):
        names = sum(cell.strip().casefold() in known or is_usual(cell) for cell in row)
        spaced = any(cell.startswith(" ") for cell in row)  # "thanks, review" is a text
        if len(row) > 1 and names > spaced and all(map(looks_like_name, row)):
            below = rows[at + 1 :]
            alike = sum(len(other) >= len(row) for other in below) >= len(below) / 2
            return alike and (bool(below) or (at == 0 and names > 1))
    return False


def _splits_alike(rows: list[list[str]], separator: str | None, declared: bool) -> bool:
    split = [row for row in rows if len(row) > 1]
    names = len(rows) > 1 and len(split) == len(rows) and all(map(looks_like_name, rows[0]))
    one_width = len(set(map(len, split[:-1] or split))) == 1  # the last may be cut short
    if separator == "\t":
        filled = [row for row in split if sum(bool(cell.strip()) for cell in row) > 1]
        alike = len(filled) > len(rows) / 2 and (declared or len(rows) > 1)
    else:
        tight = sum(not _cut_in_prose(row[0], row[1]) for row in split)
        if declared:
            return tight > len(rows) / 2 or (names and one_width and len(rows) >= MIN_TO_TELL)
        names = names and not _cut_in_prose(rows[0][0], rows[0][1])
        alike = one_width and tight > len(rows) * 0.8 and (names or len(rows) >= MIN_TO_TELL)
    if declared:
        return alike
    if names and any(rank(cell, "text") is not None for cell in rows[0]):
        return True
    terse_header = names and not any(" " in cell for cell in rows[0])
    return alike and (terse_header or not _are_sentences(split, separator or ","))


def _cut_in_prose(before: str, after: str) -> bool:
    thousands = before[-1:].isdigit() and re.match(r"\d{3}(?!\d)", after)
    return after.startswith(" ") or bool(thousands and " " in before + after)


def _are_sentences(rows: list[list[str]], separator: str) -> bool:
    """Whether taking one column for the text would cut a number, or leave words out.

    Beside its text, a table has ids, numbers, dates and labels, which repeat.
    """
    if any(separator in cell for row in rows for cell in row):  # only quotes allow that
        return False
    columns = list(zip_longest(*rows, fillvalue=""))
    words = [sum(len(_WORD.findall(cell)) for cell in column) / len(rows) for column in columns]
    text_at = words.index(max(words))
    for at, column in enumerate(columns):
        repeats = len(set(column)) <= len(column) * 0.8
        if at != text_at and words[at] > (3 if repeats else 0.5):
            return True
    inside = re.compile(r"\d,\d| [,;|]")  # as in 12,50 and in a smiley
    cut = 0
    for row in rows:
        before, text, after = ["", *row, ""][text_at : text_at + 3]
        edges = before[-1:] + separator + text[:1], text[-1:] + separator + after[:1]
        cut += any(map(inside.search, edges))
    return cut > len(rows) / 2


def _one_column(document: Document, reading: Reading) -> Table:
    return replace(delimited_table(document, reading, NO_SEPARATOR), separator=None)


def _lines(document: Document) -> Table:
    def records() -> Iterator[Record]:
        return ((n, [line.rstrip("\r\n")]) for n, line in enumerate(document.open(), 1))

    notes = ["one text a line", *document.notes]
    options = ["encoding", "header"]
    return Table(document.name, records, document.hash, ["text"], notes=notes, options=options)
