import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gptclf.data import source
from gptclf.data.profile import Profile, profile
from gptclf.data.reader import labelled_records, read_labelled
from gptclf.errors import InputError
from gptclf.records import hash_bytes
from tests.data.files import ROWS, TEXTS, delimited, pairs

CLEAN = delimited([("text", "label"), *ROWS], lineterminator="\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("utf16.csv", CLEAN.encode("utf-16")),
        ("utf16be.csv", CLEAN.encode("utf-16-be")),
        ("utf32.csv", CLEAN.encode("utf-32")),
        ("windows.csv", CLEAN.encode("cp1252")),
        ("title.csv", "Tickets, March\n\n" + CLEAN),
        ("padded-title.csv", "Tickets,\nExported,2024-03-01\n,\n" + CLEAN),
        ("title.tsv", "Tickets\n" + delimited([("text", "label"), *ROWS], delimiter="\t")),
        ("hint.csv", "sep=;\n" + delimited([("text", "label"), *ROWS], delimiter=";")),
        ("bars.data", delimited([("text", "label"), *ROWS], delimiter="|")),
        (
            "spaced.csv",
            delimited([("label", "text"), *(r[::-1] for r in ROWS)]).replace(',"', ', "'),
        ),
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


@pytest.mark.parametrize("separator", ",;\t")
def test_whatever_a_csv_writer_wrote_is_read_back(read, separator):
    draw = random.Random(0)
    for _ in range(40):
        cells = ("".join(draw.choices('ab ,;|\t"\n\u2028é', k=draw.randint(1, 8))) for _ in "1234")
        texts = [cell.strip() or "a" for cell in cells]
        if separator == "\t":  # a cell that looks like whole lines of the file is read as those
            texts = [text.replace("\t", " ") if "\n" in text else text for text in texts]
        rows = [(text, draw.choice("xy")) for text in texts]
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
    assert pairs(read(f"Messages\nlabel\ttext\n{content}", "titled.tsv")) == rows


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
    assert labels == ["1", "1", "true", "1", "2.5"]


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
    assert (found.records, sum(found.set_aside.values())) == (5, 4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no row with both"),
        ("a.csv", b"text,label\nsome words,a\n\0\1\2,a", "binary"),
        ("a.csv", "text,label\nhi,a\nwell, hello,b\n", "line 3: 3 cells"),
        ("a.csv", "text,label\nhi,a\ncut off", "line 3: 1 cells"),
        ("a.csv", 'text,label\n"hi,a\nyo,b\n', "line 2: a quoted cell"),
        ("a.csv", "v1,v2\nhi,a\n", "'v1', 'v2'.*--text-column"),
        ("a.csv", "text,label,Label\nhi,a,b\n", "several columns could be the label"),
        ("a.xlsx", "text,label\nhi,a\n", "not an Excel workbook"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", "{}\n[1]", "line 2: not a JSON object"),
        ("a.csv", "text,label\nçà où,é".encode()[:-1], "line 2: not utf-8 text.*--encoding"),
        ("a.csv", bytes(range(256)), "binary"),
        ("a.csv", " \n\n", "is empty"),
        ("a.csv", ",\n,\n", "is empty"),
        ("a.csv", "text,label,\nhi,a,\nyo,a,\nwell, hello,a\n", "line 4: the text runs on"),
        ("a.jsonl", "{}", "no row with both"),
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


@pytest.mark.parametrize(
    "text",
    [
        "Win £100",
        "I was naïve to trust the app with my money",
        "It cost me 5 €",
        "“It’s fine” – sure…",
        "Così è più facile per tutti",
    ],
)
def test_a_western_windows_file_comes_out_right_however_late_its_accents(read, text):
    for filler in (1, 140):
        plain = f"{' '.join(TEXTS[1:] * 8)},a\n" * filler
        found = read(f"text,label\n{plain}{text},b\n".encode("cp1252"))
        assert (found.rows[-1].text, "read as cp125" in found.summary) == (text, True)


def test_valid_utf8_is_never_misread(read):
    draw = random.Random(0)
    for top in (0x80, 0x250, 0xD800) * 15:
        typed = "".join(chr(draw.randrange(1, top)) for _ in range(draw.randrange(12)))
        text = f"<meta charset=windows-1252> {typed}."
        found = read(delimited([("text", "label"), (text, "a")]))
        text = text.replace("\x1f", "\n")  # no text may bring a field separator of its own
        assert (pairs(found), "read as" in found.summary) == ([(text, "a")], False)


def test_texts_that_ran_on_into_unnamed_columns_are_counted(read):
    found = read("label,text,,\nham,hi,,\nspam,win, now, or never\nham,yo,,\n")
    assert found.rows[1].text == "win"
    assert "1 rows have in unnamed columns, first on line 3: a text that holds" in found.summary


def test_a_remark_beside_the_label_is_counted(read):
    found = read("text,label,\nhi,a,\nyo,b,check this\nhey,a,\n")
    assert (pairs(found)[1], "1 rows have in unnamed" in found.summary) == (("yo", "b"), True)


def test_with_no_header_a_column_with_gaps_is_neither_a_title_nor_part_of_the_text(read):
    content = "a,hi,\nrare,yo,x\na,hey,y\nb,ho,\nb,ha,z\n"
    for rows in (content, content + "a,hum,\n"):
        found = read(rows, text_column=1, label_column=0)
        assert pairs(found)[:3] == [("hi", "a"), ("yo", "rare"), ("hey", "a")]


def test_the_hash_is_that_of_the_text_as_stored_plans_have_it(read):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(CLEAN.encode(encoding)).hash == hash_bytes(CLEAN.encode())
    released = Path(__file__).parents[1] / "store/released/format-1-0.2.0"
    plan = json.loads((released / "classifiers/readout/versions/1/plan.json").read_text())
    assert read_labelled(released / "rows.csv").hash == plan["files"]["train"]


def test_the_cells_of_a_data_frame_are_read_as_a_files_are():
    texts = ["a", np.str_("b"), pd.NA, "d", "e", "f", "g"]
    labels = [np.int64(1), np.float32(2), "x", np.nan, np.array(["p", "q"]), ("p",), np.True_]
    found = labelled_records(["text", "label"], zip(texts, labels, strict=True))
    assert pairs(found) == [("a", "1"), ("b", "2"), ("e", "p", "q"), ("f", "p"), ("g", "true")]
    assert found.set_aside == {"with no text": 1, "with no label": 1}
    assert found.hash != labelled_records(["text", "label"], [("a", 1)]).hash


def test_a_profile_counts_classes_as_a_run_does(read):
    found = profile(read("text,label\nhi,ham\nHI,Ham \nyo,ham\nyo,spam\n"))
    assert found == Profile({"ham": 3, "spam": 1}, {"Ham": "ham"}, False, repeats=2, conflicts=1)


SHARED = Path(__file__).parents[3] / "shared/data/as-saved"


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data sets")
def test_published_files_give_their_true_counts_with_no_options():
    for name, expected in json.loads((SHARED / "EXPECTED.json").read_text()).items():
        found = read_labelled(SHARED / name)
        assert (found.records, profile(found).labels) == (
            expected["rows"],
            expected["label_counts"],
        )
    assert len(read_labelled(SHARED.parent / "sms-spam/SMSSpamCollection").rows) == 5574


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Где моя карта", "Спасибо большое", "Перевод не пришёл"]),
        ("cp1250", ["Dziękuję bardzo", "Przelew nie doszedł", "Aplikacja się zawiesiła"]),
        ("cp1250", ["Karta nepřišla", "Děkuji"]),
        ("cp1251", [*TEXTS * 25, "карта не пришла"]),
        ("cp1253", ["Πού είναι η κάρτα μου", "Ευχαριστώ πολύ", "Δεν λειτουργεί"]),
        ("cp932", ["カードが届きません", "ありがとうございます", "送金が遅れています"]),
        ("gbk", ["我的卡在哪里", "非常感谢你们", "转账还没有到"]),
    ],
)
def test_other_windows_code_pages_read_as_utf8_does(read, encoding, texts):
    rows = [(text, label) for text in texts for label in "ab"]
    assert pairs(read(delimited([("text", "label"), *rows]).encode(encoding))) == rows


def test_a_stray_byte_in_a_utf8_file_is_named_by_its_line(read):
    rows = "Très déçu,a\nMerci à vous,b\n".encode() * 3000
    with pytest.raises(InputError, match="line 6002: not utf-8"):
        read(b"text,label\n" + rows + b"caf\xe9,a\n")
