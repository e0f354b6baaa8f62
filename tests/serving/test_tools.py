"""Tool calls, on a random model under templates written here in each family's manner."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
from transformers import AutoTokenizer

from gptclf.inference.sampling import SampledGeneration
from gptclf.serving.protocols.openai.tools import call_format
from tests.serving.harness import as_openai, chat, start_bare
from tests.support import CHAT_TEMPLATE, save_tiny_gpt

pytestmark = pytest.mark.slow

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.name or m.role }}\n"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.id }}CALL{% endfor %}{{ m.tool_call_id }}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
HERMES = '<tool_call>\n{"name": "weather", "arguments": @}\n</tool_call>'
# A call, with @ for its arguments, and the tokens to add with whether they are special.
FORMATS = {
    "hermes": (HERMES, {"<tool_call>": False, "</tool_call>": False}),
    "hermes in pieces": (HERMES, {}),
    "hermes in special tokens": (HERMES, {"<tool_call>": True, "</tool_call>": True}),
    "mistral": ('[TOOL_CALLS] [{"name": "weather", "arguments": @}]', {"[TOOL_CALLS]": True}),
    "llama": ('{"name": "weather", "parameters": @}', {"<|start_header_id|>": True}),
    "no earlier calls": (HERMES, {"<tool_call>": False, "</tool_call>": False}),  # as SmolLM3
    "unknown": ("weather(@)", {}),
    "no tools": ("", {}),
    "no template": ("", {}),
}
KNOWN, OTHERS = list(FORMATS)[:-4], list(FORMATS)[-3:]
OSLO = '{"city": "Oslo"}'


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    started = {}

    def server(name):
        if name not in started:
            folder, (call, added) = tmp_path_factory.mktemp("tools"), FORMATS[name]
            save_tiny_gpt(folder, family="llama", vocab_size=608, max_position_embeddings=2048)
            tokenizer = AutoTokenizer.from_pretrained(folder)
            for token, special in added.items():
                tokenizer.add_tokens([token], special_tokens=special)
            written = "".join(added) * (name == "llama") + call
            written = written.replace("@", " {{ c.function.arguments | tojson }} ")
            templates = {"no tools": CHAT_TEMPLATE, "no template": None}
            templates["no earlier calls"] = re.sub("{% for c.*CALL.*?%}", "<tool_call>", TEMPLATE)
            tokenizer.chat_template = templates.get(name, TEMPLATE.replace("CALL", written))
            (folder / "chat_template.jinja").unlink()
            tokenizer.save_pretrained(folder)
            started[name] = start_bare(folder, folder)
            started[name].tokenizer = tokenizer
        return started[name]

    return server


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, real = [], SampledGeneration.accept

    def accept(self, logits):
        if not self.tokens:
            seen.append(self.tokenizer.decode(self.prompt, special=True))
        real(self, logits)

    monkeypatch.setattr(SampledGeneration, "accept", accept)
    return seen


@pytest.fixture
def answer(monkeypatch):
    """Make the model want to say a text, and return its content, its calls and why it ended."""
    wanted, real = [], SampledGeneration.accept
    monkeypatch.setattr("gptclf.serving.protocols.openai.running.SECONDS_BETWEEN_EVENTS", 0)

    def accept(self, logits):
        logits[0, [*wanted[len(self.tokens) :], self.tokenizer.ends[0]][0]] += 1000
        real(self, logits)

    def ask(client, text, tools=TOOLS, also_stream=False, **more):
        wanted[:] = client.tokenizer.encode(text)
        api = as_openai(client).chat.completions
        more = {"max_tokens": 200} | more
        more |= {"model": "", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
        (whole,) = api.create(**more).choices
        found = [(c.function.name, c.function.arguments) for c in whole.message.tool_calls or ()]
        if not also_stream:
            return whole.message.content, found, whole.finish_reason
        parts = [chunk.choices[0] for chunk in api.create(**more, stream=True)]
        calls = [call for part in parts for call in part.delta.tool_calls or ()]
        assert "".join(part.delta.content for part in parts) == (whole.message.content or "")
        assert [call.index for call in calls] == list(range(len(calls)))
        assert [(call.function.name, call.function.arguments) for call in calls] == found
        assert parts[-1].finish_reason == whole.finish_reason
        return whole.message.content, found, whole.finish_reason

    monkeypatch.setattr(SampledGeneration, "accept", accept)
    return ask


def call_in(name, arguments=OSLO):
    return FORMATS[name][0].replace("@", arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_valid_on_any_base(servers, prompts, name):
    ask = {"tools": TOOLS, "n": 2, "temperature": 2, "seed": 0, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "weather"}}
    schemas = {"weather": CITY, "time": {"const": {}}}
    for tool_choice, names in ("required", schemas), (named, ["weather"]):
        for choice in chat(servers(name), tool_choice=tool_choice, **ask).json()["choices"]:
            (call,) = choice["message"]["tool_calls"]
            assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
            assert call["function"]["name"] in names
            arguments = json.loads(call["function"]["arguments"])
            jsonschema.validate(arguments, schemas[call["function"]["name"]])
    assert all("Rome" in prompt for prompt in prompts)


@pytest.mark.parametrize(("name", "strict"), [*((name, True) for name in KNOWN), ("hermes", False)])
def test_the_model_chooses_between_a_call_and_an_answer(servers, answer, name, strict):
    client, called, tools = servers(name), [("weather", OSLO)], STRICT if strict else TOOLS
    assert answer(client, call_in(name), tools, also_stream=name == "llama") == (
        None,
        called,
        "tool_calls",
    )
    for text in "It is <too> cold [", " ", "":
        assert answer(client, text, tools, also_stream=True) == (text, [], "stop")
    if name != "llama":
        assert answer(client, f"I see.\n{call_in(name)}", tools, also_stream=True) == (
            "I see.",
            called,
            "tool_calls",
        )


@pytest.mark.parametrize("name", KNOWN)
def test_only_a_strict_function_is_held_to_its_schema(servers, answer, name):
    wrong = call_in(name, '{"city": "Bonn"}')
    assert answer(servers(name), wrong)[1] == [("weather", '{"city": "Bonn"}')]
    ((_, arguments), *_) = answer(servers(name), wrong, STRICT)[1]
    jsonschema.validate(json.loads(arguments), CITY)


def test_a_forced_call_has_only_the_listed_parameters_unless_others_are_allowed(servers, answer):
    def arguments(**keywords):
        function = {"name": "weather", "parameters": {"properties": CITY["properties"], **keywords}}
        ask = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        text = call_in("llama", '{"city": "Oslo", "day": 1}')
        return json.loads(answer(servers("llama"), text, **ask)[1][0][1]).keys()

    assert arguments() == {"city"}
    assert arguments(additionalProperties=True) == arguments(required=["day"]) == {"city", "day"}


def test_several_calls_come_back_unless_they_are_turned_off(servers, answer):
    one = '{"name": "time", "arguments": {}}'
    hermes, mistral = (
        "\n".join([f"<tool_call>\n{one}\n</tool_call>"] * 2),
        f"[TOOL_CALLS][{one}, {one}]",
    )
    for name, text in ("hermes", hermes), ("mistral", mistral):
        assert (
            answer(servers(name), text, also_stream=True, tool_choice="required")[1]
            == [("time", "{}")] * 2
        )
    assert answer(servers("hermes"), hermes, parallel_tool_calls=False)[1] == [("time", "{}")]


def test_a_malformed_or_unfinished_call_stays_content(servers, answer):
    client, call = servers("hermes"), call_in("hermes")
    for text in call.replace("weather", "other"), call_in("hermes", "{"), call_in("hermes", "1"):
        assert answer(client, text, also_stream=True) == (text, [], "stop")
    assert answer(client, call, tool_choice="required", max_tokens=2)[1:] == ([], "length")
    assert answer(client, call, tool_choice="none") == (call, [], "stop")


@pytest.mark.parametrize("name", ["hermes", "llama"])
def test_with_a_response_format_the_reply_is_a_call_or_follows_it(servers, answer, name):
    wanted = {"response_format": {"type": "json_object", "value": CITY}}
    assert answer(servers(name), call_in(name), **wanted)[1] == [("weather", OSLO)]
    assert answer(servers(name), OSLO, **wanted) == (OSLO, [], "stop")
    assert not answer(servers(name), "Hello", max_tokens=5, **wanted)[0].startswith("H")
    person = {"properties": {"name": {"type": "string"}}, "additionalProperties": False}
    wanted = {"response_format": {"type": "json_object", "value": person}}
    assert answer(servers(name), call_in(name), **wanted)[1] == [("weather", OSLO)]
    assert answer(servers(name), '{"name": "Ada"}', **wanted) == ('{"name": "Ada"}', [], "stop")


@pytest.mark.parametrize("name", OTHERS)
def test_open_webuis_tools_do_not_change_the_answer_of_a_base_that_cannot_call(servers, name):
    plain, offered = (chat(servers(name), max_tokens=9, tools=tools) for tools in ([], TOOLS))
    assert offered.json()["choices"] == plain.json()["choices"]
    assert ("x-tools-ignored" in offered.headers, "x-tools-ignored" in plain.headers) == (
        True,
        False,
    )


def history(arguments=OSLO):
    call = {"id": "call_1", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Cold?", "name": "Ada"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3 degrees", "tool_call_id": "call_1"},
        {"role": "user", "content": "Thanks"},
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_earlier_calls_and_their_results_reach_the_model(servers, prompts, name):
    response = chat(servers(name), history(), tools=TOOLS, max_tokens=1)
    assert (response.status_code, OSLO in prompts[0], "3 degrees" in prompts[0]) == (
        200,
        True,
        True,
    )
    assert ("Ada" in prompts[0]) == bool(FORMATS[name][0])
    assert ("call_1" in prompts[0]) == (name not in ("mistral", "no tools", "no template"))


def test_tools_that_make_no_sense_get_a_400(servers):
    client, (user, assistant, result, _) = servers("hermes"), history()
    unique = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    unique = [{"type": "function", "function": unique}]
    huge = [{"type": "function", "function": {"name": "f", "description": "a" * 10**5}}]
    for response, words in [
        (chat(client, tool_choice="required"), "not among the tools"),
        (chat(client, tools=TOOLS[:1], tool_choice=TOOLS[1]), "not among the tools"),
        (chat(client, tools=TOOLS * 2), "same name"),
        (chat(client, tools=[{"type": "function", "function": {"name": 'a"'}}]), "pattern"),
        (chat(client, tools=unique, tool_choice="required"), "uniqueItems"),
        (chat(client, tools=huge), "2048 tokens"),
        (chat(client, history("[1]")), "must be a JSON object"),
        (chat(client, history("{")), "must be a JSON object"),
        (chat(client, [{"role": "user"}]), "needs content"),
        (chat(client, [assistant | {"role": "user"}]), "only the assistant"),
        (chat(client, [user, result | {"tool_call_id": None}]), "needs a tool_call_id"),
    ]:
        assert (response.status_code, words in response.text) == (400, True), words
    assert chat(client, tools=unique, max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    "call", ["<tool_call><function=f>", "<tool_call>f<arg_key>", "[TOOL_CALLS]f[ARGS]"]
)
def test_a_variant_that_is_not_json_is_not_taken_for_a_known_format(tiny, call):
    tokenizer = replace(tiny.tokenizer, chat_template=TEMPLATE.replace("CALL", call))
    assert (tokenizer.renders_tools, call_format(tokenizer)) == (True, None)
