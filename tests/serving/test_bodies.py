"""Any body under the limit is answered or refused quickly, and no upload holds up the others."""

import asyncio
import json
import random
import time
import tracemalloc

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from gptclf.inference.scheduler import Scheduler
from gptclf.serving import endpoint
from gptclf.serving.endpoint import MAX_BODY_BYTES, MAX_JSON_VALUES
from gptclf.serving.server import ROUTES
from tests.serving.harness import classify, start
from tests.serving.test_protocols import BODIES, JSON
from tests.support import run_here, save_rows, toy_rows

pytestmark = pytest.mark.slow

ROOM = MAX_BODY_BYTES - 1000
CHAT = '"messages":[{"role":"user","content":"a"}]'
IN_A_CHAT = [
    '"logit_bias":@',
    '"response_format":{"type":"json_object","value":{"enum":@}}',
    '"tool_choice":"required","tools":[{"type":"function","function":{"name":"f","parameters":@}}]',
]
# Each place in a body, with @ for what is put there.
PLACES = [
    *(("/classify", f'{{"input":{x}}}') for x in ("@", "[@]", "[[@]]", '"a","model":@')),
    *(("/predict", f'{{"inputs":{x}}}') for x in ("@", "[@]", "[[@]]")),
    *(("/models/toy", f'{{"inputs":{x}}}') for x in ("@", '"a","parameters":@', '"a","options":@')),
    *(("/v1/completions", f'{{"prompt":{x}}}') for x in ("@", '"a","stop":@', '"a","seed":@')),
    ("/v1/chat/completions", '{"messages":@}'),
    ("/v1/chat/completions", '{"messages":[{"role":"user","content":@}]}'),
    *(("/v1/chat/completions", f"{{{CHAT},{x}}}") for x in IN_A_CHAT),
    *((path, "@") for path in BODIES),
]


def repeated(item, count=ROOM):
    return ",".join([item] * min(count, ROOM // (len(item.encode()) + 1)))


def filled(unit, size=ROOM):
    spelled = json.dumps(unit, ensure_ascii=False)[1:-1]
    return f'"a{spelled * (size // len(spelled.encode()))}b"'


def keys(count):
    return "{" + ",".join(f'"{n}":1' for n in range(count)) + "}"


FILLINGS = {
    "numbers": lambda: f"[{repeated('1')}]",
    "lists": lambda: f"[{repeated('[]')}]",
    "strings": lambda: "[" + repeated('"\\""') + "]",
    "keys": lambda: keys(300_000),
    "as many numbers as allowed": lambda: f"[{repeated('1', MAX_JSON_VALUES - 9)}]",
    "as many keys as allowed": lambda: keys(MAX_JSON_VALUES - 9),
    "a long key": lambda: f"{{{filled('k')}:[1]}}",
    "nesting": lambda: "[" * 30_000 + "]" * 30_000,
    "long integers": lambda: f"[{repeated('9' * 4000)}]",
    "a long number": lambda: "9" * ROOM,
    "marks": lambda: filled("\u0301\u0316"),
    "spaces": lambda: filled(" "),
    "digits": lambda: filled("9"),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory, tiny_folder, suite_folder):
    folder = tmp_path_factory.mktemp("bodies")
    job = {"data": save_rows(folder / "rows.csv", toy_rows()), "store": str(folder / "store")}
    job |= {"name": "toy", "base": str(tiny_folder), "suite": suite_folder, "device": "cpu"}
    return start(run_here(job, epochs=2)[0])


@pytest.fixture
def no_model(monkeypatch):
    def queued(*_):
        raise endpoint.ApiError(202, "Valid, and all that remains is the model's own work")

    monkeypatch.setattr(Scheduler, "classify", queued)
    monkeypatch.setattr(Scheduler, "generate", queued)


def post_quickly(client, path, body):
    content, started = body.encode(), time.process_time()
    response = client.post(path, content=content)
    assert time.process_time() - started < 1, (path, body[:80])
    assert response.status_code in (202, 400, 404, 413), (path, body[:80])
    assert len(response.content) < 10_000
    return response


@pytest.mark.parametrize("name", FILLINGS)
def test_a_costly_value_anywhere_takes_under_a_second(client, no_model, name):
    filling = FILLINGS[name]()
    for path, place in PLACES:
        post_quickly(client, path, place.replace("@", filling))


@pytest.mark.parametrize("name", ["numbers", "lists", "keys", "as many keys as allowed", "marks"])
def test_a_costly_value_takes_little_memory(client, no_model, name):
    content = f'{{"inputs":{FILLINGS[name]()}}}'.encode()
    tracemalloc.start()
    try:
        client.post("/predict", content=content)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unit", ["\u0301\u0316", "9", "see you at the station "])
def test_as_many_long_texts_as_allowed_are_tokenized_quickly(client, no_model, unit):
    body = f'{{"input":[{repeated(filled(unit, 4000), 1024)}]}}'
    assert post_quickly(client, "/classify", body).status_code == 202


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(PLACES), JSON, st.sampled_from([1024, 10_000, ROOM]))
def test_any_value_repeated_is_dealt_with_quickly(client, no_model, where, value, count):
    path, place = where
    post_quickly(client, path, place.replace("@", f"[{repeated(json.dumps(value), count)}]"))


@pytest.mark.parametrize("route", [route.path.replace(":path", "") for route in ROUTES])
@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_bodies_drawn_from_the_openapi_document(client, no_model, route, data):
    operation = schemathesis.openapi.from_dict(client.app.openapi())[route]["POST"]
    case = data.draw(operation.as_strategy(data.draw(st.sampled_from(GenerationMode))))
    post_quickly(client, route.replace("{name}", "toy"), json.dumps(case.body, default=repr))


def test_only_values_are_counted_and_not_the_punctuation_in_texts(client):
    pick = random.Random(0)
    texts = ["".join(pick.choices('"\\,[{a', k=100_000)) + end for end in ("\\", '"', '\\"', "")]
    assert classify(client, texts).status_code == 200
    refused = classify(client, texts, user=[1] * MAX_JSON_VALUES)
    assert (refused.status_code, "JSON values" in refused.text) == (413, True)


async def upload(client, pieces, pause=0.0, stalls=False):
    async def body():
        for piece in pieces:
            yield piece
            await asyncio.sleep(pause)
        if stalls:
            await asyncio.Event().wait()

    async with httpx.AsyncClient(transport=httpx.ASGITransport(client.app)) as http:
        return await http.post("http://127.0.0.1/classify", content=body())


def test_a_silent_upload_times_out_and_a_slow_one_succeeds(client, monkeypatch):
    monkeypatch.setattr(endpoint, "SECONDS_OF_SILENCE", 1)
    slow = [b'{"input": "free cash"', *[b" "] * 14, b"}"]

    async def both():
        return await asyncio.gather(upload(client, [], stalls=True), upload(client, slow, 0.1))

    silent, live = asyncio.run(both())
    assert (silent.status_code, silent.headers["connection"]) == (408, "close")
    assert live.status_code == 200


@pytest.mark.parametrize(("limit", "value"), [("MAX_UPLOADS", 4), ("MAX_UPLOAD_BYTES", 400)])
def test_stalled_uploads_make_room_for_one_that_is_sending(client, monkeypatch, limit, value):
    monkeypatch.setattr(endpoint, limit, value)

    async def flood():
        stalled = [asyncio.create_task(upload(client, [b" " * 100], stalls=True)) for _ in range(9)]
        await asyncio.wait(stalled[:5])
        live = await upload(client, [b'{"input": ', b'"free cash"}'])
        dropped = [(await task).status_code for task in stalled[:6]]
        return live.status_code, dropped, [task.done() for task in stalled[6:]]

    assert asyncio.run(asyncio.wait_for(flood(), 20)) == (200, [408] * 6, [False] * 3)
    assert (endpoint._UPLOADS._sizes, endpoint._UPLOADS._bytes) == ({}, 0)
