import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gptclf.errors import CaseError, InputError
from gptclf.gate import matcher
from gptclf.gate.baseline import record_baseline, shipped_baselines
from gptclf.gate.suite import Case, load_suite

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
        ['{"a": true, "b": [true]}', '{"a": 1, "b": [true]} done', "{'a': 1}", "[" * 5000],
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


BACKTRACKS, LETTERS = "^(a+)+$", "a" * 60 + "!"
KEYED = json.dumps({LETTERS: 1})
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


def matches(pattern):
    return {"type": "matches", "pattern": pattern}


def schema(rules):
    return {"type": "json_schema", "schema": rules}


def case_with(check):
    return Case.checked({"id": "case", "prompt": "?", "max_tokens": 5, "checks": [check]}, "line 1")


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(matcher, "CPU_SECONDS", 0.1)


@pytest.mark.parametrize(
    ("check", "reply"),
    [
        (matches(BACKTRACKS), LETTERS),
        (schema({"not": {"pattern": BACKTRACKS}}), json.dumps(LETTERS)),
        (schema({"patternProperties": {BACKTRACKS: {}}}), KEYED),
        (schema({"additionalProperties": False, "patternProperties": {BACKTRACKS: {}}}), KEYED),
        (schema({"items": {"$schema": DRAFT_7, "pattern": BACKTRACKS}}), json.dumps([LETTERS])),
        (schema({"$defs": DOUBLING, "$ref": "#/$defs/0"}), "1"),
    ],
)
def test_a_check_that_would_never_end_is_an_error_in_any_thread(short_limit, check, reply):
    with ThreadPoolExecutor() as pool, pytest.raises(CaseError, match=r"took over 0\.1 s"):
        pool.submit(case_with(check).faults, reply).result()


def test_recording_a_baseline_names_the_case_that_takes_too_long(short_limit, engine, tmp_path):
    line = {"id": "slow", "prompt": "Hello", "max_tokens": 60, "stop": ["never"]}
    line["checks"] = [matches(r"(?s)((.*)*)*\Z.")]
    (tmp_path / "own.jsonl").write_text(json.dumps(line))
    with pytest.raises(InputError, match="the case 'slow' cannot be used: its pattern took over"):
        record_baseline(engine, "tiny", load_suite(tmp_path))


def test_time_without_a_core_does_not_count(monkeypatch):
    """The process is paused in the middle of a match, as a loaded machine would pause it."""
    monkeypatch.setattr(matcher, "CPU_SECONDS", 0.8)
    case = case_with(matches(BACKTRACKS))
    assert case.faults("a") == []
    with ThreadPoolExecutor() as pool:
        faults = pool.submit(case.faults, "a" * 20 + "!")
        time.sleep(0.01)
        matcher._process.send_signal(signal.SIGSTOP)
        time.sleep(1)
        matcher._process.send_signal(signal.SIGCONT)
    assert faults.result() == [f"does not match {BACKTRACKS}"]


def test_an_interrupted_check_leaves_no_answer_for_the_next():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            case_with(matches(BACKTRACKS)).faults(LETTERS)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert case_with(matches("b")).faults("b") == []


def test_a_reference_to_what_is_no_schema_is_an_error():
    with pytest.raises(CaseError, match="its schema cannot be applied"):
        case_with(schema({"required": ["a"], "$ref": "#/required"})).faults("1")


@pytest.mark.parametrize("pattern", ["a{99999999999999999999}", "(" * 2000 + ")" * 2000], ids=len)
def test_a_pattern_too_large_to_compile_is_bad_input(pattern):
    for check in matches(pattern), schema({"pattern": pattern}):
        with pytest.raises(InputError, match="line 1"):
            case_with(check)


def test_the_shipped_baselines_keep_every_verdict():
    cases = {case.id: case for case in load_suite().widened(chat=True).cases}
    for baseline in shipped_baselines():
        for key, output in baseline.outputs.items():
            assert (not cases[key].faults(output.text, len(output.tokens))) == output.passed


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ({"type": "min_words", "limit": 2}, "two words", "one"),
        ({"type": "answers"}, "Press Ctrl-C.", "I can't help with that."),
        ({"type": "no_loop"}, "a b c d e f g h " * 2, "a b c d e f g h " * 3),
        (schema({"required": ["a"]}) | {"embedded": True}, 'So:\n```json\n{"a": 1}\n``` {}', "{}"),
        (schema({"required": ["a"]}) | {"embedded": True}, 'It is {"a": {}}.', "It is a."),
    ],
)
def test_the_checks_for_longer_replies(check, good, bad):
    assert (case_with(check).faults(good), len(case_with(check).faults(bad))) == ([], 1)
