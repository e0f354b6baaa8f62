"""Small files of each kind, as bytes."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = [("Café at 5, ok?", "NA"), ('He said "no"; twice', "007"), ("two\nlines", "None")]
TEXTS = [
    "My card has not arrived, and it's been weeks",
    "Please send the invoice for March again",
    "Why was I charged twice this month?",
    "The app crashes whenever I log in",
    "Can I change the address on my order?",
    "Nothing loads since the last update",
]
TICKETS = list(zip(TEXTS, ["cards", "billing", "billing", "app", "cards", "app"], strict=True))


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def objects(rows, keys=("text", "label")):
    return [dict(zip(keys, row, strict=True)) for row in rows]


def jsonl(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def xlsx(rows=None, edit=None, **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, cells in (sheets or {"Sheet1": rows}).items():
        sheet = book.create_sheet(name)
        for row in cells:
            sheet.append(row)
    if edit:
        edit(book)
    book.save(file)
    return file.getvalue()


def parquet(table):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, file)
    return file.getvalue()


def pairs(found):
    return [(row.text, *row.labels) for row in found.rows]
