import pytest

from gptclf.errors import InputError
from tests.data.files import TICKETS, delimited, pairs

FILLS = {
    "T": lambda n, text, label: text,
    "L": lambda n, text, label: label,
    "number": lambda n, *_: n + 1,
    "code": lambda n, *_: f"t{n * 7}",
    "date": lambda n, *_: f"2024-03-0{n % 2 + 1} 10:00",
    "long_date": lambda n, *_: f"Mon Apr 06 22:19:4{n} PDT 2009",
    "share": lambda n, *_: [0.5, 1.0, 0.75][n % 3],
    "side": lambda n, *_: ["train", "test"][n % 2],
    "same": lambda *_: "email",
    "level": lambda n, *_: ["low", "high"][n % 2],
    "person": lambda n, *_: f"{'ABCDEF'[n]}na Smith",
    "prose": lambda n, text, _: f"We will look into this: {text}",
}


def table(header, fills, **dialect):
    rows = [[FILLS[fill](n, *row) for fill in fills.split()] for n, row in enumerate(TICKETS)]
    return delimited([header.split(",")] * bool(header) + rows, **dialect)


@pytest.mark.parametrize(
    ("header", "fills"),
    [
        ("", "T L"),
        ("", "code L T"),
        ("", "L number long_date same person T"),
        ("0,1", "T L"),
        (",0,1", "number T L"),
        ("v1,v2", "L T"),
        ("Nr,Anfrage,Abteilung,Datum", "number T L date"),
        ("Customer,What can we help you with today?,Category", "person T L"),
        ("tweet_id,airline_sentiment,sentiment_confidence,airline,text", "number L share level T"),
        ("ticketBody,Topic,Priority", "T L level"),
        ("words,team,part,channel", "T L side same"),
        ("review,review_text,team", "number T L"),
        ("text,answer,label,category", "T prose L level"),
        ("content,body,label", "level T L"),
        ("text,team,predicted_label", "T L level"),
    ],
)
@pytest.mark.parametrize("title", ["", "Support tickets\n\n"])
def test_columns_that_are_clear_need_no_option(read, header, fills, title):
    for separator in ",;\t":
        found = read(title + table(header, fills, delimiter=separator))
        assert (pairs(found), found.records) == (TICKETS, len(TICKETS))


@pytest.mark.parametrize(
    ("header", "fills", "message"),
    [
        (
            "text,team,priority",
            "T L level",
            "label. They are 1: 'team', 2: 'priority'.*--label-col",
        ),
        ("subject,body,label", "T prose L", "0: 'subject', 1: 'body'.*--text-column.*join"),
        ("", "L T prose", r"several columns could be the text. They are 1 \(such as 'My card"),
        ("id,text", "number T", "no column is the label"),
        ("text,part,opened", "T side date", "no column is the label"),
        ("n,label", "number L", "no column is the text"),
        ("Tell us in your own words what happened,WorkerGroup", "T L", "--header or --no-header"),
    ],
)
def test_columns_that_are_not_clear_are_never_guessed(read, header, fills, message):
    with pytest.raises(InputError, match=message):
        read(table(header, fills))


def test_an_unclear_first_row_is_what_the_user_says(read):
    content = table("Tell us in your own words what happened,WorkerGroup", "T L")
    assert pairs(read(content, header=True)) == TICKETS
    assert pairs(read(content, header=False))[1:] == TICKETS


def test_a_first_row_with_a_rare_label_is_kept_where_rare_labels_are_usual(read):
    rows = [(text, f"only {text[:2]}") for text, _ in TICKETS[:2]] + TICKETS * 2
    assert pairs(read(delimited(rows))) == rows


def test_a_usual_name_is_a_header_unless_it_is_one_of_the_labels(read):
    rows = [*TICKETS, ("text", "app")]
    assert pairs(read(delimited([("text", "team"), *rows]))) == rows
    rows = [(text, label.replace("cards", "question")) for text, label in TICKETS]
    assert pairs(read(delimited(rows))) == rows


def test_a_short_first_text_with_a_new_label_is_not_taken_for_a_header(read):
    rows = [(text, f"kind {'abcdef'[n]}") for n, (text, _) in enumerate(TICKETS)]
    with pytest.raises(InputError, match="--no-header"):
        read(delimited([("It broke", "fault"), *rows]))


def test_labels_are_found_in_a_file_that_is_sorted_by_them(read):
    rows = [(f"text {'abc'[n % 3]} of row {n}", "ab"[n > 2500], "web") for n in range(3000)]
    found = read(delimited(rows))
    assert (found.text_columns, found.label_columns, found.columns) == ([0], [1], [0, 1, 2])


def test_several_text_columns_are_joined_in_the_order_given(read):
    found = read("body,subject,label\nb,s,x\n,only,y\n", text_column=["Subject", "0"])
    assert pairs(found) == [("s\x1fb", "x"), ("only\x1f", "y")]
    assert found.text_columns == ["subject", "body"]


def test_a_comma_in_every_text_is_not_taken_for_the_separator(read):
    rows = [("Well, it works", "a"), ("No, it broke", "a"), ("Yes, fine by me", "a")]
    assert pairs(read(delimited(rows, delimiter=";"))) == rows
