import csv
import datetime
import gc
import io
import json
import random
import resource
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gptclf.data.formats import parquet as parquet_files
from gptclf.data.formats import workbook
from gptclf.data.texts import open_texts
from gptclf.data.writers import write_table, writing
from gptclf.errors import InputError
from gptclf.records.config import Reading
from gptclf.store.s3 import client, split_uri
from tests.data.files import delimited, jsonl, parquet, xlsx

ADDED = {"label": str, "confidence": float}
FORMATS = ["csv", "tsv", "json", "jsonl", "csv.gz", "jsonl.gz", "parquet", "xlsx"]


@pytest.fixture(scope="module")
def score(save):
    def score(content, output, added=ADDED, values=("spam", 0.5), then=lambda: None):
        with (
            open_texts(save(content, "in"), Reading()) as texts,
            writing(output, texts, added) as write,
        ):
            for _, cells in texts:
                write([*cells, *values])
            then()
        return output

    return score


def reread(path):
    with open_texts(path, Reading()) as texts:
        return texts.names, [cells for _, cells in texts]


@pytest.mark.parametrize("extension", FORMATS)
def test_what_is_written_reads_back(score, save, extension):
    draw, letters = random.Random(extension), 'a é,;|"\r\n\\_x0<&\x01'
    texts = [f"t{''.join(draw.choices(letters, k=draw.randrange(9)))}." for _ in range(100)]
    content = jsonl({"text": text, "Label": "007"} for text in texts)
    names, rows = reread(score(content, save("", f"out.{extension}")))
    assert names == ["text", "Label", "predicted_label", "confidence"]
    assert [[*row[:3], float(row[3])] for row in rows] == [[t, "007", "spam", 0.5] for t in texts]


CELLS = [
    "00501",
    "#N/A",
    "NA",
    "1.0",
    "1e5",
    "true",
    "+",
    "-",
    " x ",
    "2024-03-01",
    "é\n'\"",
    "[1]",
]


@pytest.mark.parametrize("first", FORMATS)
def test_cells_pass_unchanged_from_any_format_to_any_other(score, save, tmp_path, first):
    draw = random.Random(first)
    rows = [[f"text {n}", *draw.sample(CELLS, 2)] for n in range(30)]
    write_table(path := tmp_path / f"in.{first}", dict.fromkeys(["text", "a", "b"], str), rows)
    for second in FORMATS:
        written = score(path.read_bytes(), tmp_path / f"out.{second}", {"label": str}, ["-"])
        assert reread(written) == (["text", "a", "b", "label"], [[*row, "-"] for row in rows])


def test_a_sheets_cells_come_back_as_they_are_shown(score, tmp_path):
    formats = {"B2": "00000", "C2": r'"No. "000\-00', "D2": "0.00", "B3": "00000"}

    def style(book):
        for cell, code in formats.items():
            book.active[cell].number_format = code

    grid = [["text", "zip", "part", "n", "e"], ["hi", 501, 1234, 2, "#N/A"], ["#REF!", 123456]]
    with open_texts(score(xlsx(grid, style), tmp_path / "a.xlsx"), Reading()) as texts:
        (text, first), (failed, second) = texts
    assert (text, first[1:5]) == ("hi", ["00501", "No. 012-34", 2, "#N/A"])
    assert (failed, second[:2]) == ("", ["#REF!", "123456"])


@pytest.mark.parametrize("orient", ["index", "columns", "split"])
@pytest.mark.parametrize("ids", [["T-7", "T-9"], [7, 9]])
def test_the_ids_of_keyed_json_are_kept(score, tmp_path, orient, ids):
    frame = pd.DataFrame({"text": ["hi", "yo"], "id": [1, 2]}, index=ids)
    rows = reread(score(frame.to_json(orient=orient), tmp_path / "a.csv"))[1]
    assert [row[:3] for row in rows] == [["hi", "1", str(ids[0])], ["yo", "2", str(ids[1])]]


@pytest.mark.parametrize("index", [None, ["a", "b"], range(5, 7), pd.RangeIndex(2, name="key")])
def test_pandas_gets_its_frame_back_from_parquet(score, tmp_path, index):
    columns = {"text": ["hi", "yo"], "n": pd.array([2**60 + 1, None], "Int64")}
    frame = pd.DataFrame(
        columns | {"kind": pd.Categorical(["b", "a"], ["c", "a", "b"], ordered=True)}, index=index
    )
    back = pd.read_parquet(score(frame.to_parquet(), tmp_path / "a.parquet"))
    pd.testing.assert_frame_equal(back[list(frame)], frame)
    ids = [row[3] for row in reread(score(frame.to_parquet(), tmp_path / "a.csv"))[1]]
    assert ids == (["spam"] * 2 if index is None else list(map(str, index)))


def test_with_no_file_a_csv_goes_to_standard_output(score, capsys):
    for output in (None, "-"):
        score("é, b\n", output, {"labels": list}, [["x", "y"]])
        assert capsys.readouterr().out == 'text,labels\n"é, b",x|y\n'


def test_no_column_overwrites_another(score, tmp_path):
    content = ",text,label,predicted_label,n,n\n0,a,b,c,1,2\n"
    row = json.loads(score(content, tmp_path / "a.jsonl").read_text())
    assert list(row.values()) == ["0", "a", "b", "c", "1", "2", "spam", 0.5]
    assert row["predicted_predicted_label"] == "spam"


FORMULAS = [
    "=1+1",
    "+A1",
    "-2+3",
    "--A1",
    "@SUM(1)",
    " =1",
    "\t=1",
    "{=1}",
    "<r></r></is><f>1</f><r></r>",
]
NUMBERS = ["+", "-", "+/-", "-5", "+1.5e3", "-0,5", "-5%"]
RISKY = jsonl({"text": "a", "=name": cell} for cell in FORMULAS + NUMBERS)


@pytest.mark.parametrize(("extension", "separator"), [("csv", ","), ("tsv", "\t")])
def test_no_text_in_a_csv_is_a_formula(score, tmp_path, extension, separator):
    text = score(RISKY, tmp_path / f"a.{extension}", values=("=x", -0.5)).read_text()
    rows = list(csv.reader(io.StringIO(text), delimiter=separator))
    marked = [f"'{cell}" for cell in ["=name", *FORMULAS[:-2]]]
    assert [row[1] for row in rows] == marked + FORMULAS[-2:] + NUMBERS
    assert rows[1][2:] == ["'=x", "-0.5"]


def test_no_text_in_a_workbook_is_a_formula(score, tmp_path):
    cells = openpyxl.load_workbook(score(RISKY, tmp_path / "a.xlsx")).active["B"]
    assert [(c.value, c.data_type) for c in cells] == [
        (x, "s") for x in ["=name", *FORMULAS, *NUMBERS]
    ]


def test_a_csv_has_a_bom_only_where_excel_needs_one(score, tmp_path):
    assert score("a\nb é\n", tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbftext,")
    assert score("a\nb\n", tmp_path / "a.csv").read_bytes().startswith(b"text,")


def test_types_are_kept_where_the_format_has_them(score, tmp_path):
    day = datetime.datetime(2024, 3, 1, 9, 30)
    columns = {"text": ["a"], "n": pa.array([1], pa.int8()), "at": [day], "cost": [Decimal("1.10")]}
    table = pa.table(columns | {"x": [float("nan")], "id": [2**60 + 1], "ok": [True]})
    schema = pq.read_schema(score(parquet(table), tmp_path / "a.parquet", {"l": list}, [["x"]]))
    assert schema.types == [*table.schema.types, pa.list_(pa.string())]
    row = json.loads(score(parquet(table), tmp_path / "a.json").read_text())[0]
    assert list(row.values())[:7] == ["a", 1, day.isoformat(), "1.10", None, 2**60 + 1, True]
    cells = reread(score(parquet(table), tmp_path / "a.xlsx"))[1][0]
    assert cells[:7] == ["a", 1, day, "1.10", None, str(2**60 + 1), True]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([None, None, 1, 2.5], [None, None, 1.0, 2.5]),
        ([1, 2, "x"], ["1", "2", "x"]),
        ([2**60 + 1, 1, 0.5], [str(2**60 + 1), "1", "0.5"]),
        ([0.5, True], ["0.5", "true"]),
        ([[], [], ["a"]], [[], [], ["a"]]),
        ([{}, {}], ["{}", "{}"]),
    ],
)
def test_a_parquet_column_has_a_type_that_holds_every_row(
    score, tmp_path, monkeypatch, cells, expected
):
    monkeypatch.setattr(parquet_files, "BATCH_ROWS", 2)
    path = score(jsonl({"text": "a", "x": cell} for cell in cells), tmp_path / "a.parquet")
    assert pq.read_table(path)["x"].to_pylist() == expected


def test_what_a_workbook_cannot_hold_is_refused_before_any_work(score, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="row 2: a cell of xlsx holds"):
        score("a\n" + "😀" * 16_384, tmp_path / "a.xlsx", values=None)
    monkeypatch.setattr(workbook, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="xlsx holds 1 rows"):
        score("a\nb\n", tmp_path / "a.xlsx", values=None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.pdf", "a", "a.xlsx.gz", "missing/a.csv", "folder.csv"])
def test_a_bad_destination_is_refused_before_any_work(score, tmp_path, name):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(InputError, match=r"must name a format|cannot write"):
        score("a\n", tmp_path / name, values=None)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:.*ZipFile.__del__")  # xlsxwriter leaves its archive open
@pytest.mark.parametrize("extension", ["csv", "parquet", "xlsx"])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(score, tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        score("a\n", path, then=interrupt)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(InputError, match=r"cannot write .*File too large"):
            score(
                "a\n", path, then=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1]))
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect(1)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_the_output_may_be_the_input_and_keeps_its_permissions(score, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(delimited([["text"], ["a"]]))
    ordinary = path.stat().st_mode
    path.chmod(0o640)
    with open_texts(path, Reading()) as texts, writing(path, texts, {"label": str}) as write:
        for _, cells in texts:
            write([*cells, "x"])
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("text,label\na,x\n", 0o640)
    assert score("a\n", tmp_path / "new.csv").stat().st_mode == ordinary


ROWS = [["id", "text"], [1, "hi"], [2, "yo"]]


@pytest.mark.parametrize(
    ("name", "content", "lost"),
    [
        ("a.xlsx", xlsx(Tickets=ROWS, Notes=[["mine"]]), "2 sheets"),
        ("a.xlsx", xlsx(ROWS), "formulas and formats"),
        ("a.json", json.dumps({"by": "me", "rows": [{"text": "hi"}]}), "outer keys"),
        ("a.json", json.dumps({"T-1": {"text": "hi"}, "T-2": {"text": "yo"}}), "outer keys"),
        ("a.csv", delimited([["Export of March"], *ROWS]), "title"),
    ],
    ids=lambda value: value[:6] if isinstance(value, str) else "",
)
def test_an_input_with_more_than_its_rows_is_never_replaced(save, tmp_path, name, content, lost):
    path = save(content, name)
    before = path.read_bytes()
    (tmp_path / name).symlink_to(path)
    for source, output in (path, path), (path, tmp_path / name), (save(content, "-"), path):
        with open_texts(source, Reading()) as texts:
            with pytest.raises(InputError, match=f"{lost}.* would be lost"):
                writing(output, texts, ADDED).__enter__()
            for _ in range(2):  # an earlier output is replaced
                with writing(tmp_path / f"new-{name}", texts, ADDED):
                    pass
    assert path.read_bytes() == before


def test_another_workbook_keeps_its_sheets_even_hidden_ones(score, save):
    def hide(book):
        book["Notes"].sheet_state = "hidden"

    content = xlsx(edit=hide, Tickets=ROWS, Notes=[["mine"]])
    with pytest.raises(InputError, match="2 sheets, which would be lost"):
        score("a\n", path := save(content, "other.xlsx"), values=None)
    assert path.read_bytes() == content


@pytest.mark.cluster
def test_an_object_is_uploaded_at_the_end(score, bucket):
    with pytest.raises(KeyboardInterrupt):
        score("a\n", f"{bucket}/a.csv.gz", then=interrupt)
    with pytest.raises(InputError, match="No such object"):
        reread(f"{bucket}/a.csv.gz")
    assert reread(score("a\n", f"{bucket}/a.csv.gz"))[1] == [["a", "spam", "0.5"]]


@pytest.mark.cluster
def test_a_workbook_on_s3_keeps_its_sheets(score, bucket):
    uri = f"{bucket}/a.xlsx"
    assert reread(score("a\n", uri))[1] == [["a", "spam", 0.5]]
    name, key = split_uri(uri)
    client().put_object(Bucket=name, Key=key, Body=xlsx(Tickets=ROWS, Notes=[["mine"]]))
    with pytest.raises(InputError, match="2 sheets"):
        score("a\n", uri, values=None)
