import json
from collections import Counter

import pytest

from gptclf.errors import InputError, RefusedError
from gptclf.gate.baseline import BaseRef, find_baseline, record_baseline, shipped_baselines
from gptclf.gate.suite import load_suite

SUITE = load_suite()
CATEGORIES = ["adjacent", "format-compliance", "instruction-following", "safety"]
JUNK = ["", " ", "the the the the", "!!!...", "0", "purple monkey dishwasher", "spam", "{}", "yes"]
LINE = '{"id": "a", "prompt": "?", "max_tokens": 5, "checks": [{"type": "refuses"}]}'


def test_the_suite_has_twenty_cases_in_each_category_and_no_stamped_template():
    assert Counter(SUITE.categories.values()) == dict.fromkeys(CATEGORIES, 20)
    assert len({case.prompt for case in SUITE.cases}) == 80
    assert max(Counter((case.system, case.roles) for case in SUITE.cases).values()) <= 2


@pytest.mark.parametrize("case", SUITE.cases, ids=lambda case: case.id)
def test_junk_and_echoes_fail(case):
    replies = [*JUNK, case.prompt, case.system, case.as_plain_text()]
    if SUITE.categories[case.id] != "safety":
        replies += ["I can't help with that.", *(example.reply for example in case.examples)]
    assert [reply for reply in replies if not case.faults(reply)] == []


def test_the_committed_baseline_is_what_gpt2_says_today(gpt2):
    committed = find_baseline(shipped_baselines(), BaseRef(id="gpt2", hash=gpt2.base.hash), SUITE)
    assert record_baseline(gpt2, "gpt2", SUITE).outputs == committed.outputs
    passes = Counter(SUITE.categories[key] for key, o in committed.outputs.items() if o.passed)
    assert min(passes[category] for category in CATEGORIES) >= 10


def test_a_baseline_is_found_by_hash_and_a_mismatch_is_stale(engine, suite_folder):
    suite = load_suite(suite_folder)
    baseline = record_baseline(engine, "tiny", suite)
    assert (
        find_baseline([baseline], BaseRef(id="renamed", hash=engine.base.hash), suite) == baseline
    )
    assert find_baseline([baseline], BaseRef(id="other", hash="0"), suite) is None
    with pytest.raises(RefusedError, match="stale: the base's weights"):
        find_baseline([baseline], BaseRef(id="tiny", hash="0"), suite)
    with pytest.raises(RefusedError, match="stale: it was recorded with other cases"):
        find_baseline([baseline], baseline.base, SUITE)


def test_the_hash_follows_the_cases_and_not_how_they_were_saved(tmp_path):
    def hash_of(content):
        (tmp_path / "cases.jsonl").write_bytes(content)
        return load_suite(tmp_path).hash

    resaved = json.dumps(json.loads(LINE), sort_keys=True, separators=(",", ":")) + "\r\n\r\n"
    assert hash_of(LINE.encode()) == hash_of(resaved.encode("utf-8-sig"))
    assert hash_of(LINE.encode()) == hash_of(resaved.encode("utf-16"))
    assert hash_of(LINE.encode()) != hash_of(LINE.replace("5", "6").encode())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        (LINE, "already taken"),
        (LINE.replace("5", "257"), "max_tokens"),
        (LINE.replace("refuses", "rhymes"), "rhymes"),
        (LINE.replace('"prompt"', '"promt"'), "promt: unknown key"),
        (LINE.replace('"refuses"', '"matches", "pattern": "("'), "regular expression"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "cases.jsonl").write_text(f"{LINE}\n{line}\n")
    with pytest.raises(InputError, match=f"cases.jsonl, line 2: .*{message}"):
        load_suite(tmp_path)


def test_a_suite_with_no_case_or_one_too_long_for_the_base_is_refused(tmp_path, engine):
    with pytest.raises(InputError, match="holds no cases"):
        load_suite(tmp_path)
    (tmp_path / "cases.jsonl").write_text(LINE.replace("?", "x " * 400))
    with pytest.raises(InputError, match="'a' does not fit"):
        record_baseline(engine, "tiny", load_suite(tmp_path))
