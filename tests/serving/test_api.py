from concurrent.futures import ThreadPoolExecutor

import pytest

from gptclf.inference.generation import Generation
from gptclf.serving.endpoint import MAX_BODY_BYTES
from gptclf.serving.router import MAX_TEXTS
from gptclf.store.store import Store
from tests.serving.harness import chat, classify, complete, start
from tests.support import (
    METHODS,
    WORDS,
    finish,
    row_of,
    run_here,
    save_rows,
    save_tiny_gpt,
    toy_rows,
)


def test_classify_answers_in_order_and_in_vllms_shape(client):
    body = classify(client, ["home tonight tomorrow " * 200, "claim free cash"]).json()
    assert (body["object"], body["model"], body["version"]) == ("list", "toy", 1)
    assert {"id", "created", "usage"} < body.keys()
    assert body["classes"] == ["offer", "plans", "thanks"]
    second = body["data"][1]
    assert (second["index"], second["label"], second["num_classes"]) == (1, "offer", 3)
    assert sum(second["probs"]) == pytest.approx(1)
    assert [answer["truncated"] for answer in body["data"]] == [True, False]
    assert classify(client, []).json()["data"] == []


def test_an_unsure_classifier_abstains_and_a_multi_label_one_lists(job):
    rows = toy_rows(150)
    unsure = [row_of(f"at the {n}", label) for n in range(40) for label in WORDS]
    save_rows(job["data"], rows + unsure)
    run_here(job, name="careful", target_precision=0.93)
    both = [
        row_of(f"{a.text} {b.text}", *a.labels, *b.labels)
        for a, b in zip(rows[:150], rows[150:300], strict=True)
    ]
    save_rows(job["data"], rows + both)
    client = start(run_here(job, name="tags", label_separator="|")[0])
    answers = classify(client, ["claim free cash", "at the 7"], model="careful").json()["data"]
    assert [(a["labels"], a["abstained"]) for a in answers] == [(["offer"], False), ([], True)]
    other = client.post("/models/careful", json={"inputs": ["claim free cash", "at the 7"]})
    assert other.headers["x-abstained"] == "1"
    answers = classify(client, [both[0].text, rows[-1].text], model="tags").json()["data"]
    assert [sorted(answer["labels"]) for answer in answers] == [["offer", "plans"], ["thanks"]]


def test_completions_honour_their_parameters(client, engine):
    tokenizer = engine.base.tokenizer
    expected = finish(engine, Generation(tokenizer, tokenizer.encode("See you"), 9))
    body = complete(client, ["Hello", "See you"], max_tokens=9, n=1, stream=False, stop=None).json()
    choice = {"index": 1, "text": expected.text, "finish_reason": "length", "logprobs": None}
    assert (body["choices"][1], body["usage"]["completion_tokens"]) == (choice, 18)
    stopped = complete(client, stop=expected.text[:2]).json()["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    sampled = [complete(client, temperature=1, seed=seed).json()["choices"] for seed in (1, 1, -2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert complete(client, "").status_code == 200


def test_few_shot_shares_a_pass_with_readout_and_keeps_its_question_on_a_cut_text(job):
    run_here(job)
    store, _ = run_here(job, name="few", method="few-shot", epochs=None)
    client, texts = start(store), ["claim free cash", "home tonight tomorrow " * 200]
    together = classify(client, texts, model=["toy", "few"]).json()["data"]
    assert [answer["label"] for answer in together] == ["offer", "offer", "plans", "plans"]
    for answer in together:
        alone = classify(client, texts[answer["index"]], model=answer["model"]).json()["data"][0]
        assert answer["probs"] == pytest.approx(alone["probs"], abs=0.05)
    served = client.catalog.classifiers["few"]
    cut, encoding = (
        served.engine.encode(served.classifier, texts[1]),
        served.classifier.spec.encoding,
    )
    assert tuple(cut.tokens[1 + encoding.max_tokens :]) == encoding.question != ()


def test_heads_of_every_method_share_a_base_that_generates_as_it_does_alone(job, tiny_folder):
    bare = start(Store.open(job["store"], create=True), str(tiny_folder))
    expected = complete(bare, max_tokens=30).json()["choices"]
    assert classify(bare).status_code == 404
    for method in METHODS:
        store, _ = run_here(job, name=method, method=method, lr=0.01, on_forgetting="route")
    client = start(store)
    assert len({one.engine.generator for one in client.catalog.classifiers.values()}) == 1
    alone = {method: classify(client, model=method).json()["data"][0] for method in METHODS}

    def both(method):
        answer = classify(client, model=method).json()["data"][0]
        assert answer["probs"] == pytest.approx(alone[method]["probs"], abs=0.05)  # as documented
        return complete(client, max_tokens=30).json()["choices"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(both, METHODS * 6)) == [expected] * 30
    together = classify(client, ["See you", "claim free cash"], model=METHODS).json()
    assert together["version"] == dict.fromkeys(METHODS, 1)
    for method, answer in zip(METHODS, together["data"][5:], strict=True):
        assert (answer["index"], answer["model"]) == (1, method)
        assert answer["probs"] == pytest.approx(alone[method]["probs"], abs=0.05)
    assert client.post("/predict", json={"inputs": "a"}).status_code == 400
    assert (
        client.post("/predict?model=lora", json={"inputs": "a"}).headers["x-classifier"] == "lora"
    )
    unnamed = classify(client)
    assert (unnamed.status_code, "last-block, linear, lora" in unnamed.text) == (400, True)


def test_classifiers_on_different_bases_each_get_their_own(job, tmp_path, client):
    before = classify(client).json()["data"]
    other = str(save_tiny_gpt(tmp_path / "other", seed=1, n_embd=48))
    run_here(job, name="another", base=other)
    client.catalog.refresh()
    assert classify(client, model="another").json()["data"][0]["label"] == "offer"
    assert classify(client, model="toy").json()["data"] == before
    assert complete(client, model=other).json()["choices"] != complete(client).json()["choices"]
    assert {model["id"] for model in client.get("/v1/models").json()["data"]} == {
        other,
        job["base"],
    }


def test_bad_requests_get_an_error_that_names_the_cause(client, job):
    post = client.post
    for response, status, words in [
        (classify(client, ""), 400, "text is empty"),
        (classify(client, [1.5]), 400, "valid string"),
        (classify(client, ["a"] * (MAX_TEXTS + 1)), 400, "at most 1024"),
        (classify(client, "a" * MAX_BODY_BYTES), 413, "over the limit"),
        (classify(client, top_k=1), 400, "top_k: unknown key"),
        (classify(client, model="../../etc"), 404, "no such classifier"),
        (classify(client, model=job["base"]), 400, "is a base"),
        (post("/classify", content=b'{"input": '), 400, "Invalid JSON"),
        (post("/classify", content=b'{"input": "\\ud800"}'), 400, "Invalid JSON"),
        (post("/classify", content=b'{"input": "\xff"}'), 400, "Invalid JSON"),
        (post("/v1/completions", content=b"[]"), 400, "object"),
        (post("/v1/completions", content=b'{"prompt": "", "top_p": NaN}'), 400, "top_p"),
        (complete(client, model="toy"), 400, "is a classifier"),
        (complete(client, model="other"), 404, "no such base"),
        (complete(client, "a " * 999), 400, "320 tokens"),
        (complete(client, max_tokens=320), 400, "320 tokens"),
        (complete(client, max_tokens=0), 400, "max_tokens"),
        (complete(client, best_of=2), 400, "best_of is not supported"),
        (classify(client, ["a"] * 600, model=["toy", "toy"]), 400, "at most 1024"),
        (post("/classify", content=iter([b" " * MAX_BODY_BYTES, b" "])), 413, "over the limit"),
        (chat(client, tools=[{"type": "function"}]), 400, "tools.0.function"),
        (
            chat(client, [{"role": "user", "content": [{"type": "image_url"}]}]),
            400,
            "messages.0.content",
        ),
        (chat(client, "a " * 999), 400, "320 tokens"),
        (chat(client, "a " * 999_999), 400, "320 tokens"),
        (client.get("/classify"), 405, "Not Allowed"),
    ]:
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (status, status), words
        assert words in error["message"]
        assert error.keys() == {"message", "type", "param", "code"}
