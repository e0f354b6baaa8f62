import datetime
import gzip
import json
import tracemalloc
from itertools import pairwise

import pytest

from gptclf.data import source
from gptclf.data.texts import open_texts
from gptclf.errors import InputError
from gptclf.records.config import Reading
from tests.data.files import TEXTS, TICKETS, delimited, jsonl, objects, parquet, xlsx


@pytest.fixture
def stream(save):
    def stream(content, name="-", likely=(), **options):
        with open_texts(save(content, name), Reading(**options), likely) as texts:
            rows = list(texts)
            assert (texts.count, list(texts)) == (len(rows), rows)
            return texts.names, [text for text, _ in rows], [cells for _, cells in rows]

    return stream


@pytest.mark.parametrize(
    "lines",
    [
        ["hello, world"],
        ["hello,world"],
        ["text"],
        ["text,me"],
        ["thanks, review", "ok, bye"],
        ["one\ttab"],
        ["question", "answer"],
        ["first", "", "third"],
        ['"Open quote, never closed', "next"],
        ["[URGENT] call me", "{name} is here"],
        ['["quoted"] he said'],
        ["a\x85b\u2028c", "d"],
        [f"Well, that is number {n}" for n in range(9)],
        [f"You won {n},000 dollars" for n in range(1, 9)],
        [f"I was charged ${n},100.00 twice" for n in range(1, 9)],
        [f"I was charged ${n},100.00" for n in range(1, 9)],
        [f"${n},100,000 has gone from my account" for n in range(1, 9)],
        [f"Abgebucht wurden {n},50" for n in range(1, 9)],
        [f"See you at {n} ;)" for n in range(1, 9)],
        *([f"{a}{cut}{b}" for a, b in pairwise(TEXTS[1:] * 2)] for cut in ",;\t|"),
        TEXTS,
    ],
)
@pytest.mark.parametrize("name", ["-", "a.txt"])
def test_plain_lines_are_one_text_each(stream, lines, name):
    assert stream("\n".join(lines) + "\n", name)[:2] == (["text"], lines)


@pytest.mark.parametrize(
    "content",
    [
        delimited([("id", "text"), *enumerate(TEXTS)]),
        delimited([("Export",), ("id", "body"), *enumerate(TEXTS)], delimiter=";"),
        delimited([("v1", "v2"), *enumerate(TEXTS)]),
        delimited([("text",), *zip(TEXTS)]),
        "text\n" + "\n".join(TEXTS),
        "id, text\n" + "".join(f'{n}, "{text}"\n' for n, text in enumerate(TEXTS)),
        delimited(zip(TEXTS)).replace('"', ""),
        delimited(TICKETS),
        delimited(TICKETS, delimiter="\t"),
        jsonl(objects(TICKETS)),
        json.dumps(TEXTS),
        xlsx([["Customer comment"], *zip(TEXTS)]),
        xlsx(zip(TEXTS)),
    ],
    ids=lambda content: repr(content[:4]),
)
def test_a_table_is_read_as_one_even_from_a_pipe(stream, content):
    assert stream(content)[1] == TEXTS
    if content[0] not in ("[", "{"):
        assert stream(content, "a.csv")[1] == TEXTS


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "row",
    ["{n}|{text}", "{text}|{n}", "T-{n}|2024-03-0{n} 10:00|{text}|lost card", "{text}|{n}@a.b"],
)
def test_a_piped_table_needs_no_header_and_no_quotes(stream, row, separator):
    lines = [row.format(n=n, text=text) for n, text in enumerate(TEXTS[1:], 1)]
    assert stream("\n".join(lines).replace("|", separator))[1] == TEXTS[1:]


def test_no_header_makes_lines_of_what_looks_like_a_table(stream):
    assert stream("text,id\na,1\n", header=False)[1] == ["text,id", "a,1"]
    assert stream("a,1\n", header=False, text_column=1)[1] == ["1"]


def test_every_row_is_kept_with_its_cells_as_typed(stream):
    names, texts, cells = stream("id,text,note\n007, hi ,NA\n\n2,,x\n,,\n3,yo\n", "a.csv")
    assert (names, texts) == (["id", "text", "note"], ["hi", "", "", "yo"])
    assert cells == [["007", " hi ", "NA"], ["2", "", "x"], ["", "", ""], ["3", "yo", None]]
    assert stream("text\na\n\nb\n", "a.csv")[1] == ["a", "", "b"]
    assert stream("id,text\n", "a.csv")[:2] == (["id", "text"], [])


def test_typed_cells_keep_their_types(stream):
    rows = [{"text": None, "n": 1, "tags": ["a"]}, {"text": "hi", "n": None, "tags": []}]
    for content in (jsonl(rows), parquet(rows)):
        assert stream(content)[1:] == (["", "hi"], [list(row.values()) for row in rows])
    day = datetime.date(2024, 3, 1)
    assert stream(xlsx([["text", "n", "day"], ["hi", 2.0, day]]))[2] == [["hi", 2, day]]


def test_the_columns_of_training_are_preferred_if_the_file_has_them(stream):
    content = "text,Topline,Rest\nt,a,b\n"
    assert stream(content, likely=["topline", "rest"])[1] == ["a\x1fb"]
    assert stream(content, likely=["other", "rest"])[1] == ["t"]
    assert stream(content, likely=["rest"], text_column="topline", label_column="gone")[1] == ["a"]


def test_a_text_that_ran_on_keeps_its_cells_and_is_counted(save):
    with open_texts(save("id,text,\n1,a,\n2,b, c\n3,d,\n"), Reading()) as texts:
        assert list(texts)[1] == ("b", ["2", "b", " c"])
        assert "1 rows have in unnamed columns, first on line 3" in texts.summary


def test_a_flat_folder_has_a_text_for_each_file(tmp_path):
    (tmp_path / "1.txt").write_text("hi")
    with open_texts(tmp_path, Reading()) as texts:
        assert (texts.names, list(texts)) == (["file", "text"], [("hi", ["1.txt", "hi"])])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("-", "", "standard input is empty"),
        ("-", "id,text\n" + "1,a\n" * 2000 + '2,"cut', "line 2002: a quoted cell"),
        ("-", "id,text\n1,a\n2,b, c\n", "line 3: 3 cells"),
        ("a.csv", "a b c d e,1\nf g h i j,2\nk l m n o\n", "line 3: 1 cells"),
        ("a.csv", "north\nsouth\n", "--header or --no-header"),
        ("-", '[{"text": ["a"]}]', "item 1: a text must be one value"),
        ("-", '[{"text": "' + "a" * 200, "not JSON, or truncated"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_found_before_any_is_scored(save, name, content, message):
    with pytest.raises(InputError, match=message), open_texts(save(content, name), Reading()):
        pass


MAKERS = {
    "a.csv.gz": lambda rows: gzip.compress(delimited([("text", "label"), *rows]).encode()),
    "a.jsonl": lambda rows: jsonl(objects(rows)),
    "a.json": lambda rows: "\ufeff" + json.dumps(objects(rows)),
    "a.txt": lambda rows: "\n".join(text for text, _ in rows),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_file_is_streamed_and_has_no_limit(save, monkeypatch, name):
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 10)
    for module in ("header", "texts"):
        monkeypatch.setattr(f"gptclf.data.{module}.SAMPLE_ROWS", 20)
    rows = [(f"{n} " + "long" * 1000 + " and a few more words", "a") for n in range(2000)]  # 8 MB
    path = save(MAKERS[name](rows), name)
    tracemalloc.start()
    with open_texts(path, Reading()) as texts:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (texts.count, peak < 4e6) == (2000, True)
