import csv
import gzip
import io
import json
import os
import random
import re
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

from gptclf.data import source
from gptclf.data.formats import json as json_tables
from gptclf.data.reader import SAMPLE, read_labelled
from gptclf.errors import InputError
from gptclf.store import s3
from tests.data.files import ROWS, TICKETS, delimited, jsonl, objects, pairs, parquet, xlsx

GRID = [("text", "label"), *ROWS]
FRAME = pd.DataFrame(objects(ROWS))
FILES = {
    "rows.csv": delimited(GRID).encode(),
    "rows.jsonl": jsonl(objects(ROWS)).encode(),
    "rows.json": json.dumps(objects(ROWS), indent=1).encode(),
    "rows.parquet": parquet(objects(ROWS)),
    "rows.xlsx": xlsx(GRID),
}


@pytest.mark.parametrize("name", FILES)
def test_a_format_reads_alike_from_a_file_a_pipe_and_gzip(read, name):
    content, packed = FILES[name], gzip.compress(FILES[name])
    found = [read(content, name), read(content, "-"), read(packed, f"{name}.gz"), read(packed, "-")]
    assert [pairs(one) for one in found] == [ROWS] * 4
    assert len({one.hash for one in found}) == 1


def test_a_path_that_is_a_pipe_is_read():
    ours, theirs = os.pipe()
    os.write(theirs, FILES["rows.csv"])
    os.close(theirs)
    assert pairs(read_labelled(f"/dev/fd/{ours}")) == ROWS
    os.close(ours)


@pytest.mark.cluster
def test_an_object_is_read_as_a_file_is(bucket, monkeypatch):
    name, key = s3.split_uri(f"{bucket}/rows.xlsx")
    s3.client().put_object(Bucket=name, Key=key, Body=FILES["rows.xlsx"])
    assert pairs(read_labelled(f"{bucket}/rows.xlsx")) == ROWS
    with pytest.raises(InputError, match="No such object"):
        read_labelled(f"{bucket}/other.csv")
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_labelled(f"{bucket}/rows.xlsx")


@pytest.mark.parametrize("uri", ["s3://only-a-bucket", "gs://bucket/rows.csv"])
def test_a_uri_of_no_object_is_refused(uri):
    with pytest.raises(InputError, match=r"names a bucket|s3://BUCKET/PATH"):
        read_labelled(uri)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"name": "x", "data": {"rows": objects(ROWS)}, "by": [{"who": "me"}]}),
        json.dumps({"info": {"title": "x"}, "data": {"name": "y", "rows": objects(ROWS)}}),
        json.dumps({"classes": ["a", "b", "c"], "rows": objects(ROWS)}),
        json.dumps({f"T-{n}": {"body": t, "tag": x, "by": [{}]} for n, (t, x) in enumerate(ROWS)}),
        json.dumps(GRID),
        json.dumps(FRAME.to_dict("list")),
        jsonl(objects(ROWS)),
        *(FRAME.to_json(orient=way) for way in ("columns", "split", "index", "table")),
    ],
)
def test_the_usual_json_layouts_read_alike(read, content):
    assert pairs(read(content, "rows.json")) == ROWS


def test_fasttext_lines_have_any_number_of_labels_anywhere(read):
    found = read("__label__a __label__b Hi, you\n\nBye __label__007\nnone\n", "x.train")
    assert pairs(found) == [("Hi, you", "a", "b"), ("Bye", "007")]
    assert found.set_aside == {"with no label": 1}


def test_a_tsv_that_starts_like_another_format_is_still_a_tsv(read):
    for label, meant in ("__label__a", "__label__a"), ('["a"]', "a"):
        found = read(f"{label}\thi\n{label}\tyo\n", "a.txt", text_column=1, label_column=0)
        assert pairs(found) == [("hi", meant), ("yo", meant)]


def test_a_sheet_is_read_as_it_is_shown(read):
    rows = [[], [None, "Tickets"], [None, "Text", "Label"], [None, "a", 1.0], [None, "b"]]
    content = xlsx([*rows, [], [None, 42, "007"]], lambda book: book.active.merge_cells("C4:C5"))
    expected = [("a", "1"), ("b", "1"), ("42", "007")]
    assert pairs(read(content, "a.xlsx")) == expected
    assert pairs(read(content, "a.xlsx", text_column=1, label_column=2)) == expected


def test_notes_and_hidden_sheets_are_passed_over(read):
    def hide(book):
        book["Old"].sheet_state = "hidden"

    content = xlsx(edit=hide, Notes=[["Read me"], ["By", "Ana"]], Old=GRID, Blank=[], New=TICKETS)
    found = read(content, "a.xlsx")
    assert (pairs(found), "sheet 'New'" in found.summary) == (TICKETS, True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", xlsx(train=GRID + TICKETS, test=GRID)),
        ("a.json", json.dumps({"train": objects(TICKETS), "test": objects(ROWS)})),
    ],
    ids=["sheets", "keys"],
)
def test_one_of_several_tables_must_be_chosen(read, name, content):
    for sheet in (None, "dev"):
        with pytest.raises(InputError, match="'train', 'test' with --sheet"):
            read(content, name, sheet=sheet)
    assert pairs(read(content, name, sheet="Test")) == ROWS


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def test_a_folder_has_a_class_for_each_subfolder(tmp_path):
    files = {"README": b"no", "a/1.txt": b"x\ny", "a/.DS_Store": b"\0", "a/2": b"", "b/1": b"\xa35"}
    found = read_labelled(tree(tmp_path, files))
    assert (pairs(found), found.records) == ([("x\ny", "a"), ("£5", "b")], 3)
    assert "read as cp1252" in found.summary
    assert "left out 1 files" in found.summary
    assert read_labelled(tree(tmp_path, {"a/1.txt": b"z"})).hash != found.hash


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("train/good/1.txt", "Did you mean .*train"),
        ("train/rows.csv", "is a table"),
        ("rows.txt", "no folder of documents"),
        ("a/1.png", "1.png.*binary"),
    ],
)
def test_a_folder_of_something_else_is_refused(tmp_path, file, message):
    with pytest.raises(InputError, match=message):
        read_labelled(tree(tmp_path, {file: b"\x89PNG\r\n\x1a\n\0\0\0"}))


def zipped(content, names=("xl/worksheets/sheet1.xml",)):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


def test_a_zip_is_read_as_its_one_file(read):
    assert pairs(read(zipped(FILES["rows.jsonl"], ["d/all.jsonl", "__MACOSX/x"]), "a.zip")) == ROWS


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_single_quotes_need_their_option(read, quoting):
    content = delimited(
        [row[::-1] for row in [*TICKETS[1:], ("a; b", "app")]],
        delimiter=";",
        quotechar="'",
        quoting=quoting,
    )
    with pytest.raises(InputError, match="--quote"):
        read(content)
    assert pairs(read(content, quote="'")) == [*TICKETS[1:], ("a; b", "app")]


def test_an_option_that_does_not_apply_is_named(read):
    options = {"sheet": "Sheet1", "encoding": "utf-8", "quote": '"', "header": True}
    unused = {"csv": "sheet", "jsonl": "header quote sheet", "xlsx": "encoding quote"}
    for suffix, keys in unused.items():
        summary = read(FILES[f"rows.{suffix}"], f"a.{suffix}", **options).summary
        assert re.findall(r"--(\w+) does not apply", summary) == keys.split()


def far_cell(book):
    book.active["BZ1000000"] = 1


def test_a_far_cell_is_found_whatever_extent_the_sheet_declares(read):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(xlsx(GRID, far_cell))) as old,
        zipfile.ZipFile(file, "w") as new,
    ):
        for name in old.namelist():  # stored unpacked, and so of over a megabyte
            content = old.read(name).replace(b"A1:BZ1000000", b"A1:B4")
            new.writestr(name, content.replace(b"<sheetData>", b"<sheetData>" + b" " * 2**20))
    with pytest.raises(InputError, match="column BZ and row 1,000,000"):
        read(file.getvalue(), "a.xlsx")


def test_an_empty_cell_far_off_does_no_harm(read):
    def styled(book):
        book.active["BZ1000000"].number_format = "0.0"

    assert pairs(read(xlsx(GRID, styled), "a.xlsx")) == ROWS


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.json", "rows.parquet"])
def test_too_many_rows_are_refused(read, monkeypatch, name):
    monkeypatch.setattr(source, "MAX_ROWS", 3)
    assert pairs(read(FILES[name], name)) == ROWS  # the CSV has more lines than rows
    monkeypatch.setattr(source, "MAX_ROWS", 2)
    monkeypatch.setattr(json_tables, "MAX_OBJECTS", 2)
    literal_quotes = 'text\tlabel\n"hi\ta\n' + "yo\tb\n" * 3
    for content in FILES[name], delimited([("text", "label"), *TICKETS[1:]]), literal_quotes:
        with pytest.raises(InputError, match="over the limit of 2 "):
            read(content, "-")


BAD = {
    "cut.csv.gz": (gzip.compress(FILES["rows.csv"])[:-9], "truncated, damaged"),
    "cut.xlsx": (FILES["rows.xlsx"][:-40], "truncated"),
    "cut.parquet": (FILES["rows.parquet"][:-40], "truncated"),
    "cut.json": (FILES["rows.json"][:-2], "line 13: not JSON, or truncated"),
    "other.zip": (zipped("x"), "not an Excel workbook"),
    "blank.xlsx": (xlsx([]), "is empty"),
    "far.xlsx": (xlsx(GRID, far_cell), "column BZ and row 1,000,000"),
    "nlu.yml": (b"nlu: []", "YAML is not read"),
    "twice.zip": (zipped(zipped("x", ["a.csv"]), ["a.zip"]), "not an Excel workbook"),
    "bomb.zip": (zipped(b"a" * 2**22, ["a.csv"]), "200 times its size"),
    "two.zip": (zipped("x", ["a.csv", "b.csv"]), "a zip of 2 files. Unzip it"),
    "more.json": (b'[{"text": "a"}] [1]', "more follows its array"),
    "joined.json": (b'[{"text": "a"}\n{"text": "b"}]', "line 1: not JSON"),
    "cut-object.json": (b'{"rows":\n[{"text": ', "line 2: not JSON"),
    "none.json": (b"[]", "no row"),
    "number.json": (b"5", "one JSON value"),
    "deep.json": (b"[" * 10**5, "not JSON"),
    "mixed.json": (b'[{"text": "a"}, 5]', "item 2: not of the first"),
    "ragged.json": (b'{"text": ["a"], "label": []}', "a text must be one value"),
    "bytes.parquet": (parquet([{"text": b"\xff", "label": "a"}]), "row 1: the text is binary"),
    "bomb.csv.gz": (gzip.compress(b"a" * 2**22), "200 times its size"),
    "bomb.xlsx": (zipped(b" " * 2**22), "200 times its size"),
    "line.csv": (b"a" * 2**18, "131,072 characters in a line"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_one_line_with_the_cause(read, monkeypatch, name):
    monkeypatch.setattr(source, "HARMLESS_BYTES", 2**20)
    monkeypatch.setattr(source, "MAX_LINE", 2**17)
    with pytest.raises(InputError, match=BAD[name][1]) as raised:
        read(BAD[name][0], name)
    assert "\n" not in str(raised.value)


def test_the_limit_holds_for_what_is_piped_or_unpacked(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 5000)
    rows = [("x" * 100, "a")] * 100
    for content in (
        delimited(rows),
        gzip.compress(delimited(rows).encode()),
        parquet(objects(rows)),
    ):
        with pytest.raises(InputError, match="over the limit of 5,000"):
            read(content, "-")


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(read, name):
    draw = random.Random(name)
    for _ in range(20):
        content = bytearray(FILES[name])
        content[draw.randrange(len(content))] = draw.randrange(256)
        try:
            said = read(bytes(content), name).summary
        except InputError as error:
            said = str(error)
        assert name in said


@pytest.mark.parametrize("block", [7, 64])
def test_an_array_reads_alike_wherever_its_blocks_end(read, monkeypatch, block):
    monkeypatch.setattr(source, "BLOCK", block)
    items = [{"text": text, "label": x, "n": [float("nan"), 2**70]} for text, x in ROWS * 3]
    for indent in (None, 1):
        assert pairs(read(json.dumps(items, indent=indent), "a.json")) == ROWS * 3
    with pytest.raises(InputError, match="line 73: not JSON"):
        read(json.dumps(items, indent=1)[:-2], "a.json")


def test_a_key_may_first_occur_in_a_late_row(read):
    found = read(jsonl([{}, {"text": "a"}, {"label": "x", "text": "b"}]), "a.jsonl")
    assert (pairs(found), found.unlabelled) == ([("b", "x")], ["a"])


def test_reading_a_csv_imports_nothing_heavy():
    code = (
        "import sys; from gptclf.data import dataset, reader, writers\n"
        f"reader.read_labelled({str(SAMPLE)!r})\n"
        "print({'torch', 'pyarrow', 'pandas', 'boto3', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
