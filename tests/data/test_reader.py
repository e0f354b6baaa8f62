import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptclf.data import source
from gptclf.data.reader import read_labelled
from gptclf.data.reading import Reading
from gptclf.errors import InputError

ROWS = [("Café at 5, ok?", "NA"), ('He said "no"; twice', "007"), ("two\nlines", "None")]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def pairs(found):
    return [(row.text, *row.labels) for row in found.rows]


CLEAN = delimited([("text", "label"), *ROWS], lineterminator="\n")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, name="rows.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_labelled(folder / name, Reading(**options))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("utf16.csv", CLEAN.encode("utf-16")),
        ("crlf.CSV", delimited([("text", "label"), *ROWS])),
        ("semicolons.csv", delimited([("text", "label"), *ROWS], delimiter=";")),
        ("tabs.tsv", delimited([("text", "label"), *ROWS], delimiter="\t")),
        ("commas.tsv", CLEAN),
        ("tabs.txt", delimited([("text", "label"), *ROWS], delimiter="\t")),
        ("case.csv", delimited([(" Label", "TEXT "), *(row[::-1] for row in ROWS)])),
        ("blank.csv", "\n,\n" + CLEAN + ",\n\n"),
        ("index.csv", delimited([("", "text", "label"), *((n, *r) for n, r in enumerate(ROWS))])),
        ("rows.jsonl", "\r\n\n".join(json.dumps({"label": b, "text": a}) for a, b in ROWS)),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name, content):
    assert pairs(read(content, name)) == ROWS


CELLS = st.text('ab ,;|\t"\n\u2028é', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, st.sampled_from(["x", "y"])), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote_is_read_back(read, rows, separator):
    if separator == "\t":  # a cell that looks like whole lines of the file is read as such lines
        rows = [(text.replace("\t", " ") if "\n" in text else text, label) for text, label in rows]
    assert pairs(read(delimited([("text", "label"), *rows], delimiter=separator))) == rows


@pytest.mark.parametrize(
    "texts",
    [
        ['"Opens a quote', "between", 'closes it"'],
        ['"Hello" she said', "plain"],
        ['"never closed', "plain"],
    ],
)
def test_literal_quotes_in_a_tsv_swallow_no_row(read, texts):
    content = "".join(f"ham\t{text}\n" for text in texts)
    rows = pairs(read(content, "Collection", text_column="1", label_column="0"))
    assert rows == [(text, "ham") for text in texts]


def test_with_columns_by_position_a_header_is_told_from_a_row(read):
    body = "hi,a\nyo,b\nhey,a\n"
    for content in (body, "words,kind\n" + body):
        rows = pairs(read(content, text_column="0", label_column="1"))
        assert rows == [("hi", "a"), ("yo", "b"), ("hey", "a")]


def test_a_named_encoding_is_used(read):
    assert pairs(read(CLEAN.encode("cp1252"), encoding="cp1252")) == ROWS


def test_json_labels_keep_their_spelling(read):
    lines = [f'{{"text": "t", "label": {value}}}' for value in ("1", "1.0", "true", '"1.0"', "2.5")]
    labels = [label for _, label in pairs(read("\n".join(lines), "rows.jsonl"))]
    assert labels == ["1", "1", "true", "1.0", "2.5"]


def test_a_row_can_have_several_labels_or_none(read):
    expected = [("x", "a", "b"), ("y", "a"), ("z",)]
    lines = [json.dumps({"text": text, "labels": labels}) for text, *labels in expected]
    assert pairs(read("\n".join(lines), "rows.jsonl")) == expected
    assert pairs(read("text,labels\nx,a; b\ny,a\nz,\n", label_separator=";")) == expected


def test_rows_that_are_set_aside_are_counted(read):
    found = read("text,label\nhi,a\n ,a\nyo,\nsup,\ntext,label\n")
    assert pairs(found) == [("hi", "a")]
    for part in ("1 with no text", "2 with no label", "1 repeating the header"):
        assert part in found.summary


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no row with both"),
        ("a.csv", b"text,label\n\0\1\2,a", "binary"),
        ("a.csv", "text,label\nhi,a\nwell, hello,b\n", "line 3: 3 cells"),
        ("a.csv", "text,label\nhi,a\ncut off", "line 3: 1 cells"),
        ("a.csv", 'text,label\n"hi,a\nyo,b\n', "line 2: a quoted cell"),
        ("a.csv", "v1,v2\nhi,a\n", "'v1', 'v2'.*--text-column"),
        ("a.csv", "text,label,Label\nhi,a,b\n", "several columns could be the label"),
        ("a.xlsx", "text,label\nhi,a\n", "not an Excel workbook"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", "[1]", "line 1: not a JSON object"),
        ("a.jsonl", "{}", "no column is the text"),
        ("a.jsonl", '{"text": "a", "label": [["b"]]}', "must be one value"),
        ("a.jsonl", '{"text": "\\ud800", "label": "b"}', "lone surrogate"),
    ],
)
def test_a_bad_file_gets_a_message_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"text_column": "7"}, "no column is '7'"), ({"text_column": "label"}, "cannot both be")],
)
def test_a_wrong_column_is_refused(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, **columns)


def test_a_missing_or_oversized_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_labelled(tmp_path / "nothing.csv")
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read(CLEAN)
