import json
from typing import Literal

import openai
import pytest
from huggingface_hub import InferenceClient
from pydantic import BaseModel, ConfigDict

pytestmark = pytest.mark.cluster

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CAPITALS = ["The capital of France is"] * 20


class Place(BaseModel):
    """Look up a city."""

    model_config = ConfigDict(extra="forbid")

    city: Literal["Paris", "Rome"]
    is_capital: bool


SCHEMA = {"name": "Place", "schema": Place.model_json_schema()}
AS_JSON = {"type": "json_schema", "json_schema": SCHEMA}
TOOLS = [{"type": "function", "function": {"name": "Place", "parameters": SCHEMA["schema"]}}]


def test_openai(url, model):
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    ask = {"model": model, "messages": FRANCE, "max_tokens": 60}
    assert api.parse(response_format=Place, **ask).choices[0].message.parsed.city == "Paris"
    tools = [openai.pydantic_function_tool(Place)]
    with api.stream(tools=tools, tool_choice="required", **ask) as stream:
        called = stream.get_final_completion().choices[0].message
    assert isinstance(called.tool_calls[0].function.parsed_arguments, Place)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Paris"}
    ask |= {"messages": [*FRANCE, called, result], "max_tokens": 8}
    (choice,) = api.create(tools=tools, logprobs=True, top_logprobs=2, **ask).choices
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content


def test_langchain(url, model):
    langchain = pytest.importorskip("langchain_openai")
    from langchain_core.messages import HumanMessage, ToolMessage

    settings = {"base_url": f"{url}/v1", "api_key": "unused", "model": model, "temperature": 0}
    assert langchain.OpenAI(**settings, max_tokens=1).batch(CAPITALS) == [" Paris"] * 20
    chat = langchain.ChatOpenAI(**settings, max_tokens=60)
    question = HumanMessage(FRANCE[0]["content"], name="Ada")
    assert "Paris" in "".join(chunk.content for chunk in chat.stream([question], max_tokens=12))
    for method in "json_schema", "function_calling":
        assert isinstance(
            chat.with_structured_output(Place, method=method).invoke([question]), Place
        )
    called = chat.bind_tools([Place], tool_choice="any").invoke([question])
    result = ToolMessage("Paris", tool_call_id=called.tool_calls[0]["id"], name="Place")
    assert chat.bind_tools([Place]).invoke([question, called, result], max_tokens=8).content


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(url, model, provider):
    litellm = pytest.importorskip("litellm")
    litellm.telemetry = False
    settings = {"api_base": f"{url}/v1", "api_key": "unused", "model": f"{provider}/{model}"}
    completed = litellm.text_completion(prompt=CAPITALS[0], max_tokens=1, **settings)
    assert "Paris" in completed.choices[0].text
    ask = settings | {"messages": FRANCE, "max_tokens": 60}
    chunks = litellm.completion(**ask | {"max_tokens": 12}, stream=True, top_k=5, seed=1)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    reply = litellm.completion(response_format=Place, **ask).choices[0].message
    assert Place.model_validate_json(reply.content).city == "Paris"
    called = litellm.completion(tools=TOOLS, tool_choice="required", **ask).choices[0].message
    assert "city" in json.loads(called.tool_calls[0].function.arguments)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Paris"}
    ask |= {"messages": [*FRANCE, called, result], "max_tokens": 8}
    assert litellm.completion(tools=TOOLS, **ask).choices[0].message.content


def test_huggingface_hub(url):
    chat = InferenceClient(url, token="unused").chat_completion
    chunks = chat(FRANCE, max_tokens=12, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    reply = chat(FRANCE, max_tokens=60, response_format=AS_JSON).choices[0].message
    assert Place.model_validate_json(reply.content).city == "Paris"
    called = chat(FRANCE, max_tokens=60, tools=TOOLS, tool_choice="required").choices[0].message
    assert "city" in json.loads(called.tool_calls[0].function.arguments)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Paris"}
    assert chat([*FRANCE, called, result], max_tokens=8).choices[0].message.content
