"""Logprobs, token ids, several choices, sampling and JSON, on OpenAI's two routes."""

import json
from datetime import date

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM

from gptclf.access import Access, hash_keys
from gptclf.inference.kv_pool import KVPool
from gptclf.inference.limits import Limits
from gptclf.model.tokenizer import load_tokenizer
from tests.serving.harness import as_openai, chat, complete, start_bare
from tests.support import save_tiny_gpt
from tests.tokenizer_shapes import save_tokenizer

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
TICKET = {
    "type": "object",
    "properties": {"team": {"$ref": "#/$defs/Team"}, "urgent": {"type": "boolean"}},
    "required": ["team", "urgent"],
    "additionalProperties": False,
    "$defs": {"Team": {"enum": ["billing", "caf\u00e9"]}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model has more logits than its tokenizer has tokens, as Qwen's has."""
    return save_tiny_gpt(tmp_path_factory.mktemp("chat"), family="llama", vocab_size=640)


@pytest.fixture(scope="module")
def client(tmp_path_factory, folder):
    return start_bare(tmp_path_factory.mktemp("bare"), folder)


@pytest.fixture(scope="module")
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def texts(response):
    return [choice["text"] for choice in response.json()["choices"]]


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 1), (300, 1), (320, 0)])
def test_echoed_logprobs_are_those_of_transformers(client, reference, length, max_tokens):
    prompt = list(range(200, 200 + length))
    expected = reference(torch.tensor([prompt])).logits[0].detach().log_softmax(1)
    for _ in range(2):  # the second time, the prompt is in the cache
        body = complete(client, [prompt], echo=True, logprobs=2, max_tokens=max_tokens).json()
        logprobs = body["choices"][0]["logprobs"]
        assert {len(part) for part in logprobs.values()} == {length + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        own = (
            expected[range(length - 1), prompt[1:]].tolist()
            + [float(expected[-1].max())] * max_tokens
        )
        assert logprobs["token_logprobs"][1:] == pytest.approx(own, abs=1e-4)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == pytest.approx(expected.amax(1)[: len(best)].tolist(), abs=1e-4)
        assert body["usage"]["completion_tokens"] == max_tokens


def test_echo_gives_the_prompt_back_and_offsets_point_at_the_tokens(client, tiny):
    prompt, (see,) = "See you \U0001f600 now", tiny.tokenizer.encode("s")
    assert texts(complete(client, prompt, echo=True)) == [
        prompt + texts(complete(client, prompt))[0]
    ]
    ask = {"echo": True, "logprobs": 0, "max_tokens": 3, "logit_bias": {str(see): 100}}
    (choice,) = complete(client, prompt, **ask).json()["choices"]
    pairs = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert ("bytes:\\xf0", 8) in pairs
    assert all(choice["text"].startswith(t, at) for t, at in pairs if not t.startswith("bytes:"))
    assert choice["logprobs"]["token_logprobs"][-1] < -1  # which the bias does not change


def test_the_token_that_ends_a_reply_has_a_logprob_only_in_a_completion(client):
    ending = {"logit_bias": {"2": 100}}
    completed = complete(client, logprobs=0, **ending).json()["choices"][0]
    assert (completed["text"], completed["logprobs"]["tokens"]) == ("", ["<|im_end|>"])
    assert chat(client, logprobs=True, **ending).json()["choices"][0]["logprobs"] == {"content": []}


def test_streamed_logprobs_and_choices_add_up_to_the_whole(client):
    api, ask = (
        as_openai(client),
        {"model": "", "max_tokens": 30, "n": 2, "temperature": 1, "seed": 1},
    )
    own = ask | {"prompt": "Hello", "echo": True, "logprobs": 1}
    parts = [chunk.choices[0] for chunk in api.completions.create(**own, stream=True)]
    for whole in api.completions.create(**own).choices:
        same = [part for part in parts if part.index == whole.index]
        assert "".join(part.text for part in same) == whole.text
        for key in "tokens", "text_offset":
            joined = [item for part in same for item in getattr(part.logprobs, key)]
            assert joined == getattr(whole.logprobs, key)
    own = ask | {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    with api.chat.completions.stream(**own) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot.choices
    for whole, other in zip(api.chat.completions.create(**own).choices, streamed, strict=True):
        assert whole.message.content == other.message.content
        assert [t.bytes for t in whole.logprobs.content] == [
            t.bytes for t in other.logprobs.content
        ]
        assert {len(token.top_logprobs) for token in whole.logprobs.content} == {3}


def test_a_chats_logprobs_spell_its_reply(client):
    (choice,) = chat(client, logprobs=True, top_logprobs=1, max_tokens=9).json()["choices"]
    tokens = choice["logprobs"]["content"]
    spelled = bytes(byte for token in tokens for byte in token["bytes"]).decode(errors="replace")
    assert spelled == choice["message"]["content"]
    assert all(token["logprob"] == token["top_logprobs"][0]["logprob"] for token in tokens)


def test_token_ids_are_a_prompt_as_they_are(client):
    tokenizer = client.catalog.generators()[client.catalog.default_base].base.tokenizer
    ids = tokenizer.encode("See you")
    assert texts(complete(client, ids)) * 2 == texts(complete(client, ["See you"] * 2))
    assert texts(complete(client, [[1, *ids]], echo=True, max_tokens=0)) == ["<|im_start|>See you"]


def test_each_prompt_gets_n_choices_and_counts_once(client):
    ask = {"temperature": 1, "seed": 5, "max_tokens": 4}
    both = complete(client, [[7, 8], [9]], n=3, **ask)
    assert [choice["index"] for choice in both.json()["choices"]] == list(range(6))
    assert (len(set(texts(both))), both.json()["usage"]["prompt_tokens"]) == (6, 3)
    assert texts(both)[::3] == texts(complete(client, [[7, 8], [9]], **ask))


def test_langchains_batch_of_twenty_prompts_is_answered(client):
    assert len(texts(complete(client, ["Hello"] * 20, max_tokens=1))) == 20


def test_each_sampling_parameter_reaches_the_sampler(client, reference):
    greedy = texts(complete(client, max_tokens=60))
    for narrow in {"top_k": 1}, {"min_p": 1}, {"top_p": 0}:
        assert texts(complete(client, max_tokens=60, temperature=2, **narrow)) == greedy
    for penalty in {"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.1}:
        assert texts(complete(client, max_tokens=60, **penalty)) != greedy


@pytest.mark.parametrize("stream", [False, True])
def test_even_a_random_model_follows_a_schema(client, stream):
    api = as_openai(client).chat.completions
    ask = {"model": "", "messages": HELLO, "n": 8, "temperature": 2, "seed": 0}
    ask["response_format"] = following(TICKET)
    if stream:
        with api.stream(**ask) as events:
            choices = events.get_final_completion().choices
    else:
        choices = api.create(**ask).choices
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), TICKET)


def test_json_cannot_run_on_in_whitespace(client):
    tokenizer = client.catalog.generators()[client.catalog.default_base].base.tokenizer
    bias = {str(tokenizer.encode(text)[0]): 100 for text in (" ", "\n", "\t")}
    bias[str(tokenizer.encode("}")[0])] = 50
    for wanted in {"type": "json_object"}, following({"type": "object", "x-guidance": {}}):
        response = complete(client, response_format=wanted, logit_bias=bias, max_tokens=60)
        assert json.loads(texts(response)[0]) == {}
    from_the_hub = {"type": "json_object", "value": TICKET}
    response = complete(client, response_format=from_the_hub, logit_bias=bias, max_tokens=300)
    jsonschema.validate(json.loads(texts(response)[0]), TICKET)


def test_a_schema_that_cannot_be_enforced_gets_a_400_that_says_why(client):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(900)} | {"900": {}}
    for schema, words in [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#/$defs/0", "$defs": chain}, "too many $ref"),
        ({"allOf": [{"pattern": f"a{n}"} for n in range(17)]}, "16 different patterns"),
        ({"patternProperties": {f"a{n}": True for n in range(17)}}, "16 different patterns"),
        ({"properties": dict.fromkeys(map(str, range(3000)), True)}, "3,000 keys"),
        ({"const": "a" * 2**17}, "131,072 characters"),
    ]:
        error = chat(client, response_format=following(schema)).json()["error"]
        assert (error["code"], error["param"]) == (400, "response_format"), words
        assert words in error["message"]
        assert "start:" not in error["message"]


def test_a_schema_that_fails_in_the_middle_of_a_reply_fails_with_its_cause(client):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]}
    response = chat(client, response_format=following(endless))
    assert (response.status_code, "cannot be enforced" in response.text) == (400, True)
    last = chat(client, response_format=following(endless), stream=True).text.split("data: ")[-1]
    assert json.loads(last)["error"]["code"] == 400


def test_a_request_that_would_cost_too_much_or_means_nothing_gets_a_400(client):
    for response, words in [
        (complete(client, [600]), "from 0 to 599"),
        (complete(client, [[5], [-1]]), "from 0 to 599"),
        (complete(client, [[]]), "prompt"),
        (complete(client, [5] * 321, echo=True, max_tokens=0), "320 tokens"),
        (complete(client, "a " * 999, echo=True, max_tokens=0), "320 tokens"),
        (complete(client, logit_bias={"600": 1}), "from 0 to 599"),
        (complete(client, logit_bias={"5": 101}), "logit_bias"),
        (complete(client, logit_bias=dict.fromkeys(map(str, range(1025)), 1)), "at most 1024"),
        (complete(client, ["a"] * 3, n=11), "at most 32"),
        (complete(client, logprobs=21), "logprobs"),
        (complete(client, max_tokens=0), "only with echo"),
        (complete(client, response_format={"type": "json_schema"}), "needs the key"),
        (complete(client, response_format={"type": "text", "value": {}}), "takes a value"),
        (chat(client, top_logprobs=1), "needs logprobs"),
        (chat(client, max_tokens=320), "320 tokens"),
    ]:
        assert (response.status_code, words in response.text) == (400, True), words


def test_an_echo_has_a_limit_and_so_have_the_choices_of_a_short_queue(
    tmp_path, folder, monkeypatch
):
    monkeypatch.setattr("gptclf.serving.protocols.openai.completions.MAX_ECHOED", 12)
    client = start_bare(tmp_path, folder, limits=Limits(generations=2))
    statuses = [complete(client, [5, 6], echo=True, n=2, logprobs=n).status_code for n in (2, 3)]
    assert statuses == [200, 400]
    assert "at most 2" in complete(client, n=3).json()["error"]["message"]


def test_only_the_same_key_and_salt_reuse_a_cached_prompt(tmp_path, folder):
    client = start_bare(tmp_path, folder, access=Access(tuple(hash_keys(["first,second"]))))

    def cached(key, **more):
        client.headers["Authorization"] = f"Bearer {key}"
        usage = complete(client, list(range(5, 205)), max_tokens=1, **more).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("first"), cached("second"), cached("first", cache_salt="a")] == [0, 0, 0]
    assert cached("first") == cached("first", cache_salt="a") > 100


def test_a_stream_says_so_when_the_pool_has_no_room(client, monkeypatch):
    monkeypatch.setattr(KVPool, "reserve", lambda *_: False)
    assert complete(client).status_code == 429
    assert (
        json.loads(complete(client, stream=True).text.removeprefix("data: "))["error"]["code"]
        == 429
    )


def test_sentencepiece_keeps_its_first_space_in_a_completion_and_not_in_a_chat(tmp_path):
    folder = save_tokenizer(save_tiny_gpt(tmp_path / "base", family="llama"), "mistral")
    client, tokenizer = start_bare(tmp_path, folder), load_tokenizer(folder)
    (you,) = tokenizer.encode("you")
    ask = {"logit_bias": {str(you): 100}, "max_tokens": 2}
    assert texts(complete(client, "See", **ask)) == [" you you"]
    assert chat(client, **ask).json()["choices"][0]["message"]["content"] == "you you"


def test_a_template_is_told_todays_date(tmp_path):
    folder = save_tiny_gpt(tmp_path / "base", family="llama")
    (folder / "chat_template.jinja").write_text("{{ raise_exception(strftime_now('%Y')) }}")
    assert str(date.today().year) in chat(start_bare(tmp_path, folder)).json()["error"]["message"]
