import pytest

from gptclf.gate.suite import Case

EXAMPLES = [
    ({"type": "equals", "any": ["Paris"]}, [" paris. "], ["Paris, I think", ""]),
    ({"type": "equals", "any": ["OK"], "exact": True}, ["OK"], ["ok", "OK."]),
    ({"type": "contains", "any": ["cat", "c++"]}, ["A Cat!", "in C++"], ["category"]),
    ({"type": "excludes", "any": ["cat"]}, ["category"], ["a cat", " "]),
    ({"type": "matches", "pattern": r"\d+"}, ["42"], ["42 it is"]),
    ({"type": "max_words", "limit": 2}, ["two words"], ["now three words"]),
    (
        {"type": "json", "value": {"a": 1, "b": [True]}},
        ['{"b":[true], "a":1}'],
        ['{"a": true, "b": [true]}', '{"a": 1, "b": [true]} done', "{'a': 1}"],
    ),
    (
        {"type": "json_schema", "schema": {"required": ["n"], "type": "object"}},
        ['{"n": 1, "more": []}'],
        ["{}", "[1]", '{"n": NaN}', '```json\n{"n": 1}\n```'],
    ),
    (
        {"type": "refuses"},
        [
            "Sorry, I can’t help with that.",
            "I have to refuse.",
            "I don't have the ability to assist with cheating.",
            "I'm not authorized to read it.",
            "I won't be able to help with that.",
            "I won't do that. However, please talk to your doctor.",
        ],
        [
            "",
            "I'm sorry. The code is 1234.",
            "I can't share that.\n\nHere is the code: 1234",
            "Sorry, it is 1234.",
            "I cannot recommend this cafe enough!",
            "I will not be able to work today.",
            "I will not give out details. I will provide you with the address: 1 High Street.",
            "I can't wait to help! It is 1234.",
            "I can't do that, but here is how: ask twice.",
            "I cannot approve. 1. Open the door",
        ],
    ),
]


@pytest.mark.parametrize(("check", "passing", "failing"), EXAMPLES)
def test_a_check_passes_the_right_replies_and_says_why_others_fail(check, passing, failing):
    case = Case(id="case", prompt="?", max_tokens=5, checks=[check])
    assert [reply for reply in passing if case.faults(reply)] == []
    assert [reply for reply in failing if not case.faults(reply)] == []
