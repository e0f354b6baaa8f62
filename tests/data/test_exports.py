"""Records in the forms that labelling tools document. The rows are made up and model-labelled."""

import json

import pandas as pd
import pytest

from gptclf.data.reader import read_labelled
from gptclf.data.texts import open_texts
from gptclf.errors import InputError
from gptclf.records.config import Reading
from tests.data.files import TEXTS, TICKETS, jsonl, pairs


def choice(*labels, question="team"):
    return {"from_name": question, "to_name": "t", "type": "choices", "value": {"choices": labels}}


def annotation(*results, **more):
    return {
        "completed_by": 1,
        "result": results,
        "was_cancelled": False,
        "ground_truth": False,
    } | more


def label_studio(n, text, label, annotations=None):
    note = {"from_name": "why", "type": "textarea", "value": {"text": ["I think so"]}}
    return {
        "id": n,
        "annotations": annotations or [annotation(choice(label), note)],
        "predictions": [{"result": [choice("wrong")]}],
        "file_upload": "tickets of last March.csv",
        "data": {"ticket": text, "source": "web"},
        "meta": {},
        "project": n % 2,
    }


def label_studio_min(n, text, label):
    return {"ticket": text, "id": n, "team": label, "annotator": n % 2, "lead_time": n + 0.5}


def argilla(n, text, label):
    return {
        "id": str(n),
        "fields": {"ticket": text},
        "suggestions": {"team": {"value": "wrong", "score": 0.9, "agent": None}},
        "responses": {"team": [{"value": x, "user_id": "u"} for x in (label, "wrong", label)]},
        "status": ["completed", "pending"][n % 2],
    }


def argilla_flat(n, text, label):
    return {
        "status": ["completed", "pending"][n % 2],
        "ticket": text,
        "label.responses": ["wrong", label],
        "label.responses.users": ["u", "v"],
        "label.responses.status": ["discarded", "submitted"],
        "label.suggestion": "wrong",
    }


def argilla_1(n, text, label):
    return {
        "text": text,
        "annotation": label,
        "annotation_agent": "ab"[n % 2],
        "multi_label": False,
        "status": "Validated",
    }


def prodigy_choice(n, text, label):
    options = [{"id": label, "text": label.title()}]
    return {
        "text": text,
        "options": options,
        "accept": [label],
        "answer": "accept",
        "_view_id": "c",
    }


def spacy(n, text, label):
    return {"text": text, "cats": {x: float(x == label) for x in ("cards", "billing", "app")}}


def openai(n, text, label):
    asked = [{"type": "text", "text": text}] if n % 2 else text
    said = json.dumps({"team": label}) if n % 3 else label
    turns = [
        ("system", "Sort."),
        ("user", "Hi"),
        ("assistant", "x"),
        ("user", asked),
        ("assistant", said),
    ]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def doccano(n, text, label):
    return {"id": n, "text": text, "label": [label], "Comments": []}


TOOLS = [
    label_studio,
    label_studio_min,
    argilla,
    argilla_flat,
    argilla_1,
    prodigy_choice,
    spacy,
    openai,
    doccano,
]


def records(tool):
    return json.loads(json.dumps([tool(n, *ticket) for n, ticket in enumerate(TICKETS)]))


@pytest.mark.parametrize("tool", TOOLS)
def test_an_export_needs_no_option_even_after_pandas(save, tool):
    rows = records(tool)
    contents = {
        "a.json": json.dumps(rows),
        "a.jsonl": jsonl(rows),
        "a.csv": pd.DataFrame(rows).to_csv(),
    }
    for name, content in contents.items():
        found = read_labelled(path := save(content, name))
        assert (pairs(found), found.multi_label) == (TICKETS, False)
        again = Reading(text_column=found.text_columns, label_column=found.label_columns)
        assert read_labelled(path, again).rows == found.rows
        with open_texts(path, Reading()) as texts:
            assert [text for text, _ in texts] == TEXTS
            assert texts.names[-len(rows[0]) :] == list(rows[0])


def test_label_studios_annotators_vote(read):
    a, b = annotation(choice("a")), annotation(choice("b"))
    votes = [[a, b, b], [a, b], [a | {"ground_truth": True}, b, b], [a | {"was_cancelled": True}]]
    found = read(
        json.dumps([label_studio(n, TEXTS[n], "", x) for n, x in enumerate(votes)]), "a.json"
    )
    assert (pairs(found), found.unlabelled) == ([(TEXTS[0], "b"), (TEXTS[2], "a")], [TEXTS[3]])
    assert "1 on which the annotators are evenly divided" in found.summary


def test_one_of_several_questions_must_be_chosen(read):
    rows = records(label_studio)
    for n, row in enumerate(rows):
        row["annotations"][0]["result"].append(choice("ab"[n % 2], question="urgency"))
    with pytest.raises(InputError, match=r"'team', 'urgency'.*--label-column"):
        read(json.dumps(rows), "a.json")
    assert pairs(read(json.dumps(rows), "a.json", label_column="team")) == TICKETS


def test_what_prodigy_rejected_is_not_learned(read):
    answers = ["accept", "reject", "accept", "ignore", "accept", "accept"]
    rows = [
        {"text": t, "label": x, "answer": a} for (t, x), a in zip(TICKETS, answers, strict=True)
    ]
    for options in {}, {"label_column": "label"}:
        found = read(jsonl(rows), "a.jsonl", **options)
        assert pairs(found) == [TICKETS[n] for n in (0, 2, 4, 5)]
    one_label = jsonl(row | {"label": "SPAM"} for row in rows)
    with pytest.raises(InputError, match="--label-column answer"):
        read(one_label, "a.jsonl")
    found = read(one_label, "a.jsonl", label_column="answer")
    assert [label for _, label in pairs(found)] == [a for a in answers if a != "ignore"]


def test_spacys_training_pairs(read):
    rows = [[row.pop("text"), row] for row in records(spacy)]
    assert pairs(read(json.dumps(rows), "a.json")) == TICKETS


def test_a_dotted_path_selects_any_field(read):
    rows = jsonl({"doc": {"parts": [text]}, "tags": [{"of": x}]} for text, x in TICKETS)
    for label in ("tags.of", "tags.0.of"):
        assert (
            pairs(read(rows, "a.jsonl", text_column="doc.parts.0", label_column=label)) == TICKETS
        )
    with pytest.raises(InputError, match=r"no column is 'tags\.off'"):
        read(rows, "a.jsonl", text_column="doc.parts.0", label_column="tags.off")
    with pytest.raises(InputError, match="dotted path"):
        read(rows, "a.jsonl", text_column="doc", label_column="tags.of")


@pytest.mark.parametrize(
    "table",
    [TICKETS, {"text": TEXTS, "label": [label for _, label in TICKETS]}],
    ids=["pairs", "columns"],
)
def test_rows_under_the_names_of_splits(read, table):
    content = json.dumps({"train": table, "test": table})
    with pytest.raises(InputError, match="'train', 'test' with --sheet"):
        read(content, "a.json")
    assert pairs(read(content, "a.json", sheet="train")) == TICKETS
