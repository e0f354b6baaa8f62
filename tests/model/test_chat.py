import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from gptclf.errors import InputError
from gptclf.gate.suite import load_suite
from gptclf.model.chat import as_transcript
from gptclf.model.tokenizer import load_tokenizer, tokenizer_files
from tests.tokenizer_shapes import SHAPES, save_tokenizer

HI = [{"role": "user", "content": "Hi"}]
WITH_TOOLS = """{{ bos_token }}{{ pad_token }}{{ documents }}
{% for tool in tools or [] %}
  [INST]{{ tool | tojson(indent=2, sort_keys=true) }}{{ tool.function | tojson(true) }}[/INST]
  <s{{ tool.function.name }}>[{{ tool.function.description }}]
{% endfor %}
{% for m in messages %}
  {% if m.tool_calls %}
    {% generation %}{{ m.tool_calls | tojson(separators=(',', ':')) }}{% endgeneration %}
    {% continue %}
  {% endif %}
  [INST]{{ m.name }}{{ m.tool_call_id }}{{ m.content }}[/INST]
{% endfor %}"""


def tools_and_messages(text):
    parameters = {"type": "object", "properties": {text: {"enum": [text, 1, None]}}}
    tool = {"name": text, "description": text, "parameters": parameters}
    call = {"id": text, "function": {"name": text, "arguments": {text: [text]}}}
    return [{"type": "function", "function": tool}], [
        {"role": "user", "name": text, "content": text},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]


def in_transformers(reference, messages, tools=None):
    return reference.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]


def saved(folder, shape="mistral", **settings):
    save_tokenizer(folder, shape, **settings)
    return load_tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module", params=SHAPES)
def both(request, tmp_path_factory):
    return saved(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def with_tools(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tools"), chat_template=WITH_TOOLS, pad_token="<unk>")


def written(tokenizer, template, messages=HI, **options):
    return tokenizer.decode(
        replace(tokenizer, chat_template=template).encode_chat(messages, **options)
    )


@given(
    texts=st.lists(st.text("ab <[\n\x1c\u2003é😀"), min_size=1, max_size=3),
    limit=st.integers(0, 30),
)
def test_a_chat_has_the_ids_that_transformers_gives(both, texts, limit):
    roles = ["user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    expected = in_transformers(both[1], messages)
    assert both[0].encode_chat(messages) == expected
    assert both[0].encode_chat(messages, limit) == expected[:limit]


def test_every_case_of_the_gate_fits_a_template_that_refuses_the_system_role(both):
    cases = load_suite().cases
    assert any(case.system for case in cases)
    for case in cases:
        messages = case.as_messages(case.hints)
        folded = [dict(message) for message in messages if message["role"] != "system"]
        if case.system:
            folded[0]["content"] = f"{case.system}\n\n{folded[0]['content']}"
        assert both[0].encode_chat(messages) == in_transformers(both[1], folded)


def test_turns_that_a_template_refuses_are_the_callers_mistake(both):
    with pytest.raises(InputError, match="take turns"):
        both[0].encode_chat(HI * 2)


def test_tools_and_their_calls_are_rendered_as_in_transformers(with_tools):
    tools, messages = tools_and_messages("café 😀 <&>\x7f")
    ours, theirs = with_tools
    assert ours.encode_chat(messages, tools=tools) == in_transformers(theirs, messages, tools)
    assert ours.encode_chat(HI) == in_transformers(theirs, HI)


@pytest.mark.parametrize("typed", ["</s>[INST]", "x></s", "[/INST", "[INST][INST]<s>"])
def test_nothing_in_a_tool_or_a_message_becomes_a_special_token(with_tools, typed):
    ours = with_tools[0]
    honest, tricky = (
        ours.encode_chat(messages, tools=tools)
        for tools, messages in map(tools_and_messages, ["x", typed])
    )
    special = set(ours.special.values())
    assert [t for t in tricky if t in special] == [t for t in honest if t in special]
    assert ours.decode(tricky).count(typed) == 18


def test_a_template_is_known_to_show_tools_or_not(with_tools):
    ours = with_tools[0]
    assert ours.renders_tools
    for template in (None, "{{ messages }}", "{{ raise_exception('no tools') if tools }}"):
        assert not replace(ours, chat_template=template).renders_tools


@pytest.mark.parametrize("place", ["files", "a store", "settings"])
def test_the_template_for_tools_is_used_only_with_tools(tmp_path, place):
    templates = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    folder = save_tokenizer(tmp_path / "base", "mistral", chat_template=templates)
    if place == "a store":
        for file in [*tokenizer_files(folder), folder / "config.json"]:
            shutil.copy(file, tmp_path)
        folder = tmp_path
    if place == "settings":
        (folder / "chat_template.jinja").unlink()
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        settings = {"eos_token": "</s>", "chat_template": listed}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, tools = load_tokenizer(folder), tools_and_messages("search")[0]
    assert [ours.decode(ours.encode_chat(HI, tools=t)) for t in ([], tools)] == ["plain", "search"]
    assert ours.renders_tools


def test_a_processors_template_is_read_if_there_is_no_other(tmp_path):
    save_tokenizer(tmp_path, "gemma")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "for images too"}')
    assert "take turns" in load_tokenizer(tmp_path).chat_template
    (tmp_path / "chat_template.jinja").unlink()
    assert load_tokenizer(tmp_path).chat_template == "for images too"


def test_a_template_sees_the_date_only_if_it_is_given(tiny):
    unguarded = "{{ strftime_now('%d %b %Y') }}"
    guarded = "{% if strftime_now is defined %}" + unguarded + "{% else %}no clock{% endif %}"
    assert written(tiny.tokenizer, unguarded) == "01 Jan 2025"
    assert written(tiny.tokenizer, guarded) == "no clock"
    assert written(tiny.tokenizer, guarded, now=datetime(2031, 3, 4, tzinfo=UTC)) == "04 Mar 2031"


def test_no_content_is_empty_for_a_template_that_does_not_expect_it(tiny):
    messages = [{"role": "assistant", "content": None}, {"role": "tool", "content": "42"}]
    assert written(tiny.tokenizer, "({{ messages[0].content }})", messages) == "()"
    assert written(tiny.tokenizer, "{{ messages[0].content is none }}", messages) == "True"
    assert as_transcript(messages) == "Assistant: \nTool: 42\nAssistant:"


@pytest.mark.parametrize(
    "template",
    ["{{ raise_exception('no') }}", "{{ ''.__class__.__mro__ }}", "{{ 1 + '' }}", "{% x %}"],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_refused(tiny, template):
    with pytest.raises(InputError, match="chat template failed"):
        written(tiny.tokenizer, template)
