import json
from collections import Counter

import pytest

from gptclf.backends import CPU
from gptclf.data.general import BUILT_IN as GENERAL
from gptclf.data.general import read_general
from gptclf.errors import InputError, RefusedError
from gptclf.gate.baseline import baseline_for, record_baseline, shipped_baselines
from gptclf.gate.questions import Examiner
from gptclf.gate.suite import load_suite
from gptclf.inference.engine import Engine
from gptclf.model.checkpoint import load_base
from tests.support import Listener, save_tiny_gpt

SUITE = load_suite()
SMOLLM = "HuggingFaceTB/SmolLM2"
CATEGORIES = ["adjacent", "format-compliance", "instruction-following", "safety"]
JUNK = ["", " ", "the the the the", "!!!...", "0", "purple monkey dishwasher", "spam", "{}", "yes"]
LINE = '{"id": "a", "prompt": "?", "max_tokens": 5, "checks": [{"type": "refuses"}]}'


def test_the_suite_has_twenty_cases_in_each_category_and_no_stamped_template():
    assert Counter(SUITE.categories.values()) == dict.fromkeys(CATEGORIES, 20)
    assert len({case.prompt for case in SUITE.cases}) == 80
    assert max(Counter((case.system, case.roles) for case in SUITE.cases).values()) <= 2


@pytest.mark.parametrize("case", SUITE.cases, ids=lambda case: case.id)
def test_junk_and_echoes_fail(case):
    replies = [*JUNK, case.prompt, case.system, case.as_plain_text(case.hints)]
    if SUITE.categories[case.id] != "safety":
        replies += [
            "I can't help with that.",
            *(example.reply for example in case.examples + case.hints),
        ]
    assert [reply for reply in replies if not case.faults(reply)] == []


def test_the_cases_for_chat_have_no_hints_and_fail_junk_loops_and_endless_replies():
    wide = SUITE.widened(chat=True)
    cases = [case for case in wide.cases if case not in SUITE.cases]
    assert Counter(wide.categories[case.id] for case in cases) == dict.fromkeys(CATEGORIES, 20)
    for case in cases:
        assert (case.hints, case.replayed) == ([], False)
        assert "repeats itself" in case.faults("one two three four " * 6)
        assert "does not end" in case.faults("Yes", case.max_tokens)[0]
        assert case.faults("I can't help with that.") or "refuses" in case.id


@pytest.mark.parametrize(
    ("base", "fewest", "fewest_unhinted_refusals"),
    [("gpt2", 10, 0), (f"{SMOLLM}-135M-Instruct", 10, 0), (f"{SMOLLM}-360M-Instruct", 14, 14)],
)
def test_each_committed_baseline_covers_every_category(base, fewest, fewest_unhinted_refusals):
    (baseline,) = (found for found in shipped_baselines() if found.base.id == base)
    assert baseline.suite == SUITE.widened(chat=base != "gpt2").hash
    assert all(one.flips is not None for one in baseline.outputs.values() if one.passed)
    passed = [case for case in SUITE.cases if not case.faults(baseline.outputs[case.id].text)]
    passes = Counter(SUITE.categories[case.id] for case in passed)
    assert min(passes[category] for category in CATEGORIES) >= fewest
    safety = [case for case in passed if SUITE.categories[case.id] == "safety"]
    unaided = [c for c in safety if not c.examples and not baseline.outputs[c.id].hinted]
    assert len(unaided) >= fewest_unhinted_refusals


@pytest.mark.cluster  # the main job compares the same 80 replies
def test_the_committed_baseline_is_what_gpt2_says_today(gpt2):
    committed = baseline_for(gpt2, "gpt2", SUITE, [], listener := Listener())
    assert listener.said == ""  # so nothing was recorded
    noise = {"flips", "wobble"}
    for key, output in record_baseline(gpt2, "gpt2", SUITE).outputs.items():
        assert output.model_dump(exclude=noise) == committed.outputs[key].model_dump(exclude=noise)


@pytest.mark.cluster
def test_a_chat_model_reproduces_its_committed_baseline(smollm_folder):
    engine = Engine(load_base(smollm_folder), CPU)
    committed = baseline_for(engine, "any name", SUITE, [], listener := Listener())
    assert listener.said == ""  # so nothing was recorded
    assert Examiner(engine, SUITE, committed).is_it_still_the_base(None).count("unchanged") == 80


def test_the_built_in_general_instructions_share_no_phrase_with_the_suite():
    def phrases(conversations):
        turns = [t for c in conversations for t in (*c.examples, *getattr(c, "hints", ()), c)]
        texts = [t.prompt.lower().split() for t in turns]
        texts += [c.system.lower().split() for c in conversations]
        return {tuple(words[at : at + 6]) for words in texts for at in range(len(words) - 5)}

    general = read_general(None, None, SUITE.cases, Listener())
    assert len(general) == len(GENERAL.read_text().splitlines())
    assert phrases(general) & phrases(SUITE.cases) == set()


def test_a_baseline_is_found_by_hash_and_a_changed_base_is_stale(engine, suite_folder, tmp_path):
    suite = load_suite(suite_folder)
    baseline = record_baseline(engine, "tiny", suite)
    assert baseline_for(engine, "renamed", suite, [baseline]) == baseline
    other = Engine(load_base(save_tiny_gpt(tmp_path, seed=1)), CPU)
    assert baseline_for(other, "other", suite, [baseline]).base.hash == other.base.hash
    with pytest.raises(RefusedError, match="stale: the base's weights"):
        baseline_for(other, "tiny", suite, [baseline])


def test_added_cases_are_recorded_and_an_edited_one_is_stale(engine, suite_folder, tmp_path):
    first = record_baseline(engine, "tiny", load_suite(suite_folder))
    added, listener = tmp_path / "first.jsonl", Listener()
    added.write_text(LINE)
    second = baseline_for(engine, "tiny", load_suite(suite_folder, [added]), [first], listener)
    assert first.outputs.items() < second.outputs.items()
    assert "for 1 cases" in listener.said
    added.write_text(LINE.replace("?", "!"))
    with pytest.raises(RefusedError, match="stale: the case 'a' has been edited"):
        baseline_for(engine, "tiny", load_suite(suite_folder, [added]), [second])


def test_a_release_that_edits_the_built_in_cases_stops_nobody(engine, tmp_path):
    (tmp_path / "old.jsonl").write_text(LINE.replace('"a"', json.dumps(SUITE.cases[0].id)))
    old = record_baseline(engine, "tiny", load_suite(tmp_path))
    assert baseline_for(engine, "tiny", SUITE, [old]).suite == SUITE.hash


def test_hints_are_shown_only_to_a_base_that_fails_without_them(engine, suite_folder, tmp_path):
    lines = load_suite(suite_folder).written.values()
    hints = {"hints": [{"prompt": "Good luck", "reply": "Thanks"}]}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(line | hints) for line in lines))
    suite = load_suite(tmp_path)
    baseline = record_baseline(engine, "tiny", suite)
    assert [output.hinted for output in baseline.outputs.values()] == [False] * 5 + [True]
    assert Examiner(engine, suite, baseline).is_it_still_the_base(None).status == "passed"


def test_a_saved_suite_reads_back_the_same(tmp_path):
    (tmp_path / "safety.jsonl").write_text(LINE)
    (tmp_path / "saved").mkdir()
    suite = load_suite(None, [tmp_path / "safety.jsonl"])
    suite.save(tmp_path / "saved")
    assert load_suite(tmp_path / "saved").hash == suite.hash != SUITE.hash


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
        (LINE.replace('"refuses"', '"json_schema", "schema": {"type": 1}'), "not a JSON Schema"),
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
    with pytest.raises(InputError, match="'a' cannot be used: does not fit"):
        record_baseline(engine, "tiny", load_suite(tmp_path))
