import datetime
import json
import random

import numpy as np
import pyarrow as pa
import pytest

from gptclf.data.profile import match_spellings
from gptclf.data.reader import labelled_records, read_labelled
from gptclf.errors import InputError
from gptclf.records.config import Reading
from tests.data.files import TEXTS, delimited, jsonl, objects, pairs, parquet, xlsx

NAMES = ["app", "it's, late", "café"]
SETS = [(0,), (1,), (2,), (0, 1), (1, 2), (0,)]
ONE_EACH = [(0,), (1,), (2,), (0,), (1,), (2,)]


def named(sets, names=NAMES):
    return [(text, *(names[n] for n in own)) for text, own in zip(TEXTS, sets, strict=True)]


def csv_of(cells, header=("text", "label")):
    texts = (f"{TEXTS[n % 6]}{'!' * (n // 6)}" for n in range(len(cells)))
    return delimited([header, *zip(texts, cells, strict=True)])


def flags(sets, yes=1, no=0):
    return [
        [text, *(yes if n in own else no for n in range(3))]
        for text, own in zip(TEXTS, sets, strict=True)
    ]


@pytest.mark.parametrize(
    "spell",
    [
        str,
        json.dumps,
        lambda labels: str(tuple(labels)),
        lambda labels: "{" + str(labels)[1:-1] + "}",
        lambda labels: str(np.array(labels)),
        lambda labels: str(list(np.array(labels))),
        lambda labels: json.dumps({"choices": labels}) if labels[1:] else labels[0],
        lambda labels: json.dumps([{"taxonomy": [[label] for label in labels]}]),
        lambda labels: str({name: float(name in labels) for name in NAMES}),
        lambda labels: json.dumps([{"name": label, "id": 7} for label in labels]),
    ],
)
def test_a_list_in_a_cell_is_its_labels(read, spell):
    cells = [spell([NAMES[n] for n in own]) for own in SETS]
    found = read(csv_of(cells, ("text", "team")))
    assert (pairs(found), found.multi_label) == (named(SETS), True)


@pytest.mark.parametrize("spell", [str, json.dumps, np.array, lambda v: np.array(v, float)])
@pytest.mark.parametrize("sets", [SETS, ONE_EACH])
def test_a_vector_marks_its_labels_by_position(read, spell, sets):
    vectors = [row[1:] for row in flags(sets)]
    in_json = jsonl(objects(zip(TEXTS, vectors, strict=True)))
    for found in read(csv_of([str(spell(v)) for v in vectors])), read(in_json, "a.jsonl"):
        assert (pairs(found), found.multi_label) == (named(sets, "012"), sets == SETS)


@pytest.mark.parametrize("marks", [(1, 0), (1.0, 0.0), (True, False), ("x", ""), ("Yes", "no")])
@pytest.mark.parametrize("sets", [SETS, ONE_EACH])
def test_each_label_may_have_a_column(read, marks, sets):
    grid = [["text", *NAMES], *flags(sets, *marks)]
    for content, name in (delimited(grid), "a.csv"), (xlsx(grid), "a.xlsx"):
        for options in {}, {"label_column": NAMES}, {"label_column": [1, 2, 3]}:
            found = read(content, name, **options)
            assert (pairs(found), found.multi_label) == (named(sets), sets == SETS)


def test_a_label_too_rare_for_the_sample_keeps_its_column(read):
    rows = [[f"text {n} here now", n % 2, n % 3 == 0, n % 5 == 0, n == 201] for n in range(2000)]
    found = read(delimited([["text", "a", "b", "c", "rare"], *rows]))
    assert found.rows[201].labels == ("a", "b", "rare")


def test_repeated_columns_of_names_are_joined(read):
    found = read("text,first,second\nhi,a,b\nyo,b,\nho,,\n", label_column=["first", "second"])
    assert (pairs(found), found.unlabelled) == ([("hi", "a", "b"), ("yo", "b")], ["ho"])


@pytest.mark.parametrize(
    ("header", "extra"),
    [
        ("text,spam,seen", lambda n, row: row[:3]),
        ("text,a,b,c,channel", lambda n, row: [*row, ["web", "mail"][n % 2]]),
        ("text,a,topic_other,c", lambda n, row: row),
    ],
)
def test_columns_of_0_and_1_that_may_be_something_else_are_not_guessed(read, header, extra):
    rows = [extra(n, row) for n, row in enumerate(flags(SETS))]
    with pytest.raises(InputError, match=r"several columns.*repeat it if each label has a column"):
        read(delimited([header.split(","), *rows]))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,a,b\nhi,1,0\nyo,0,2\n", {"label_column": ["a", "b"]}, "line 3: '2' in column 'b'"),
        ("text,a,b\nhi,1,x\nyo,0,z\n", {"label_column": ["a", "b"]}, "line 3: 'z' in column 'b'"),
        (csv_of(["[0.2, 0.8]", "[1, 0]"]), {}, "line 2: the labels are scores"),
        (csv_of(["{'a': 0.2, 'b': 0.8}"]), {}, "line 2: the label is an object"),
        (csv_of(["a", "b", "a#b"]), {}, "line 4: 'a#b' looks like.*--label-separator '#'"),
        (csv_of(["a|b", "b|a"]), {"multi_label": True}, r"--label-separator '\|'"),
        (csv_of(["a", "b", "a b"]), {}, "--label-separator ' '"),
        (csv_of(["[a]", "[b, c]"]), {}, "--label-separator ','"),
        (csv_of(["a", "a; urgent", "b; urgent"]), {}, "--label-separator ';'"),
        ("text,tag1,tag2\n" + "a b c,x,\nd e f,y,\ng h i,x,z\n" * 2, {}, "'tag1', 2: 'tag2'"),
        (csv_of(["['a']", "['b', 'c"]), {}, "line 3: .*looks like"),
    ],
)
def test_labels_that_would_be_misread_are_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_the_options_that_the_message_names_settle_it(read):
    assert read(csv_of(["[a]", "[b, c]"]), label_separator=",").rows[1].labels == ("b", "c")
    assert read(csv_of(["a", "b", "a#b"]), multi_label=False).rows[2].labels == ("a#b",)


def test_labels_that_only_resemble_lists_are_kept_as_typed(read):
    labels = [
        "C",
        "C#",
        "[URGENT]",
        "(1)",
        "cards|lost",
        "cards|late",
        "Food, Drink",
        "not C",
        "1.10",
    ]
    assert [row.labels for row in read(csv_of(labels)).rows] == [(label,) for label in labels]


def test_one_stray_row_cannot_change_the_task(read, save):
    content = csv_of(["['a']", "['b']"] * 15 + ["['a', 'b']"])
    with pytest.raises(InputError, match=r"line 32 has several.*--multi-label.*--no-multi-label"):
        read(content)
    assert read(content, multi_label=True).rows[-1].labels == ("a", "b")
    single = read(content, multi_label=False)
    assert (len(single.rows), single.multi_label, "set aside 1" in single.summary) == (
        30,
        False,
        True,
    )
    assert read_labelled(save(content), likely=Reading(multi_label=True)).multi_label
    assert read(csv_of("ab"), multi_label=True).multi_label


def test_empty_lists_are_unfinished_rows_unless_the_task_is_multi_label(read):
    found = read(csv_of(["['a']", "[]", "['b']"]))
    assert (len(found.rows), found.unlabelled, found.multi_label) == (2, [TEXTS[1]], False)
    assert read(csv_of(["['a']", "[]", "['b']"]), multi_label=True).rows[1].labels == ()
    assert "no label applies to 1 rows" in read(csv_of(["['a', 'b']", "[]"])).summary
    with pytest.raises(InputError, match=r"line 7 has no label.*--multi-label"):
        read(delimited([["text", *NAMES], *flags([*ONE_EACH[:5], ()])]))


def test_a_number_is_one_class_however_it_is_spelled(read):
    cells = ["1", "1.0", "1.00", "1E+00", "0E-01", "-1.0", "007", "1.5", "'-ve", "#N/A"]
    labels = [label for _, label in pairs(read(csv_of(cells)))]
    assert labels == ["1", "1", "1", "1", "0", "-1", "007", "1.5", "-ve"]
    assert match_spellings(["1"], known=["1.0"]) == {"1": "1.0"}  # as a stored version has it


CLASS_LABEL = {"_type": "ClassLabel", "names": NAMES}


@pytest.mark.parametrize(
    ("feature", "cells", "sets"),
    [
        (CLASS_LABEL, [n for (n,) in ONE_EACH], ONE_EACH),
        ({"_type": "List", "feature": CLASS_LABEL}, list(map(list, SETS)), SETS),
        ([CLASS_LABEL], [row[1:] for row in flags(SETS)], SETS),
    ],
)
def test_hugging_face_names_its_classes(read, feature, cells, sets):
    features = {"label": feature}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"text": TEXTS, "label": cells}, metadata=about)
    in_memory = labelled_records(
        table.column_names, zip(TEXTS, cells, strict=True), features=features
    )
    assert pairs(read(parquet(table), "a.parquet")) == pairs(in_memory) == named(sets)


def test_minus_one_is_no_label_only_where_classes_are_named():
    names, rows, features = ["text", "label"], [("a", -1), ("b", 0)], {"label": CLASS_LABEL}
    assert labelled_records(names, rows, features=features).unlabelled == ["a"]
    assert pairs(labelled_records(names, rows))[0] == ("a", "-1")
    with pytest.raises(InputError, match="row 1: the file names no class '3'"):
        labelled_records(names, [("a", 3)], features=features)


def test_rows_are_numbered_as_in_a_spreadsheet(read):
    found = read('Title\ntext,label\n"two\nlines",a\n\nno label,\nlast,b\n')
    assert found.numbers == [3, 6]
    with pytest.raises(InputError, match="line 4: 3 cells"):
        read('text,label\n"two\nlines",a\nx,y,z\n')


def test_whatever_a_cell_holds_it_is_read_or_refused():
    draw = random.Random(0)
    atoms = [None, 0, 1, -1, 0.5, True, "", "a", "[", "['a'", "{1: 2}", b"\xff", datetime.date.min]
    keys = [
        "choices",
        "taxonomy",
        "value",
        "user_id",
        "status",
        "role",
        "content",
        "result",
        "text",
    ]
    columns = [
        "text",
        "label",
        "data",
        "annotations",
        "responses",
        "messages",
        "q.responses",
        "answer",
    ]

    def cell(depth):
        if not depth or draw.random() < 0.3:
            return draw.choice(atoms)
        items = [cell(depth - 1) for _ in range(draw.randrange(3))]
        return items if draw.random() < 0.5 else {draw.choice(keys): item for item in items}

    outcomes = set()
    for _ in range(400):
        names = draw.sample(columns, 3)
        rows = [["a few words here", *(cell(4) for _ in range(2))] for _ in range(2)]
        try:
            outcomes.add(bool(labelled_records(names, rows).rows))
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}
