import json

import jsonschema
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from gptclf.serving.server import ROUTES
from gptclf.store.store import Store
from tests.serving.harness import as_openai, classify, complete, start
from tests.support import reference_greedy, save_tiny_gpt

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Call me"}]
BODIES = {
    "/classify": {"input": ["a"], "model": ["toy"]},
    "/predict": {"inputs": [["a"]], "truncate": True, "raw_scores": False},
    "/models/toy": {"inputs": "a", "parameters": {"top_k": 1}},
    "/": {"inputs": "a", "truncate": True},
    "/explain": {"input": "a", "label": "offer"},
    "/v1/completions": {
        "prompt": "a",
        "max_tokens": 2,
        "stop": "b",
        "temperature": 1,
        "seed": 1,
        "top_p": 1,
        "n": 1,
        "top_k": 5,
        "echo": True,
        "logprobs": 1,
        "logit_bias": {"5": 1},
        "repetition_penalty": 1.1,
    },
    "/v1/chat/completions": {
        "messages": MESSAGES,
        "max_tokens": 2,
        "stream": False,
        "model": None,
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
        "response_format": {"type": "json_object"},
    },
}


def test_predict_has_teis_shapes(client):
    def predict(inputs, **more):
        return client.post("/predict", json={"inputs": inputs, **more})

    one = predict("claim free cash")
    assert [entry.keys() for entry in one.json()] == [{"label", "score"}] * 3
    assert [e["score"] for e in one.json()] == sorted(classify(client).json()["data"][0]["probs"])[
        ::-1
    ]
    assert (one.json()[0]["label"], one.headers["x-classifier-version"]) == ("offer", "1")
    assert (
        predict(["claim free cash"]).json()
        == predict([["claim free cash"]]).json()[0]
        == one.json()
    )
    assert predict(["a", "b"]).json() == predict("a\nb").json()
    batch = predict([["a"], ["b", "c " * 999]])
    assert (len(batch.json()), batch.headers["x-truncated"]) == (2, "1")
    raw = torch.tensor([e["score"] for e in predict("claim free cash", raw_scores=True).json()])
    assert raw.softmax(0).tolist() == pytest.approx([e["score"] for e in one.json()])
    for response, status in [
        (predict(["a", "b", "c"]), 400),
        (predict([]), 400),
        (predict(""), 400),
        (predict("c " * 999, truncate=False), 422),
        (predict([["a"]] * 1025), 413),
        (predict("a", truncation_direction="Left"), 400),
        (client.get("/predict"), 405),
    ]:
        assert (response.status_code, response.json().keys()) == (status, {"error", "error_type"})


def test_models_has_hugging_faces_shapes(client):
    def infer(inputs, name="toy", **parameters):
        return client.post(f"/models/{name}", json={"inputs": inputs, "parameters": parameters})

    assert [len(row) for row in infer("claim free cash").json()] == [3]
    best = infer(["claim free cash", "home tonight"], top_k=1).json()
    assert [[entry["label"] for entry in row] for row in best] == [["offer"], ["plans"]]
    raw, squashed = (
        infer("a", function_to_apply=f).json()[0][0]["score"] for f in ("none", "sigmoid")
    )
    assert torch.tensor(raw).sigmoid().item() == pytest.approx(squashed)
    for name in ("other", "..%2F..%2Fstore.json", "a/b", "%00", ""):
        assert (infer("a", name).status_code, list(infer("a", name).json())) == (404, ["error"])


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_stream_adds_up_to_the_whole_reply(client, temperature):
    api = as_openai(client)
    ask = {"model": api.models.list().data[0].id, "prompt": ["Hello", "See you"], "max_tokens": 60}
    ask |= {"temperature": temperature, "seed": 3}
    ask["stop"] = api.completions.create(**ask).choices[0].text[30:33]
    whole = api.completions.create(**ask)
    *chunks, last = api.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
    assert (whole.choices[0].finish_reason, last.usage, last.choices) == ("stop", whole.usage, [])


def test_chat_goes_through_the_template_and_equals_transformers(job, tmp_path):
    folder = save_tiny_gpt(tmp_path / "chat", family="llama")
    api = as_openai(start(Store.open(job["store"], create=True), str(folder)))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = reference_greedy(AutoModelForCausalLM.from_pretrained(folder), prompt, 12)
    ask = {"model": api.models.retrieve(str(folder)).id, "max_completion_tokens": 12}
    reply = api.chat.completions.create(messages=MESSAGES, **ask)
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.object) == (len(prompt), "chat.completion")
    parts = [
        MESSAGES[0] | {"role": "developer"},
        {"role": "user", "content": [{"type": "text", "text": "Call me"}]},
    ]
    with api.chat.completions.stream(messages=parts, **ask) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot.choices[0].message
    assert (streamed.role, streamed.content) == ("assistant", reply.choices[0].message.content)
    api.chat.completions.create(messages=[*MESSAGES, reply.choices[0].message, MESSAGES[1]], **ask)


def test_a_base_with_no_template_chats_by_a_transcript(client):
    reply = client.post("/v1/chat/completions", json={"messages": MESSAGES}).json()
    prompt, most = "Be brief.\nUser: Call me\nAssistant:", reply["usage"]["completion_tokens"]
    expected = complete(client, prompt, max_tokens=most).json()["choices"][0]["text"]
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]) == (
        expected,
        320,
    )


def test_a_template_that_refuses_a_conversation_gives_400(job, tmp_path):
    folder = save_tiny_gpt(tmp_path / "chat", family="llama")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no system role') }}")
    client = start(Store.open(job["store"], create=True), str(folder))
    response = client.post("/v1/chat/completions", json={"messages": MESSAGES})
    assert (response.status_code, "no system role" in response.text) == (400, True)


def test_the_openapi_document_describes_real_requests_and_responses(client):
    document = client.get("/openapi.json").json()
    assert client.get("/docs").status_code == 200
    assert len(BODIES) == len(ROUTES)
    for path, body in BODIES.items():
        operation = document["paths"][path.replace("toy", "{name}")]["post"]
        answer = client.post(path, json=body).json()
        for part, value in (
            (operation["requestBody"], body),
            (operation["responses"]["200"], answer),
        ):
            jsonschema.validate(value, part["content"]["application/json"]["schema"] | document)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([(path, key) for path in BODIES for key in BODIES[path]]), JSON)
def test_no_value_gives_a_500(client, place, value):
    path, key = place
    response = client.post(path, content=json.dumps(BODIES[path] | {key: value}))
    assert response.status_code in (200, 400, 404)


@pytest.mark.parametrize("character", ["a", " ", "\n", "9", "\U0001f600", "\x00"])
def test_a_huge_text_is_cut_and_never_a_500(client, character):
    text = "a" + character * (120_000 if character == " " else 300_000) + "b"
    assert classify(client, text).json()["data"][0]["truncated"]
    assert complete(client, text).status_code == 400
