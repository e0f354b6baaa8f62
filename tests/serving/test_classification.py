"""What the clients of vLLM, text-embeddings-inference and the hub send to classify."""

import pytest
import torch
from huggingface_hub import InferenceClient

from tests.monitoring.harness import listening
from tests.serving.harness import classify, metrics, start
from tests.support import run_here, save_rows, save_tiny_gpt, toy_rows

TEXT = "claim free cash"
LONG = "free prize " * 300


@pytest.fixture(scope="module")
def client(tmp_path_factory, tiny_folder, suite_folder):
    folder = tmp_path_factory.mktemp("classification")
    job = {"data": save_rows(folder / "rows.csv", toy_rows()), "store": str(folder / "store")}
    job |= {"name": "toy", "base": str(tiny_folder), "suite": suite_folder, "device": "cpu"}
    return start(run_here(job, epochs=2)[0])


def probs(client, text=TEXT, **more):
    return classify(client, text, **more).json()["data"][0]["probs"]


def infer(client, inputs, **parameters):
    return client.post("/models/toy", json={"inputs": inputs, "parameters": parameters})


def test_a_blank_text_in_a_batch_gets_no_answer_and_is_not_counted(client):
    counted = "gptclf_texts_total", "/classify", "toy"
    expected = probs(client)
    before = metrics(client)[counted]
    blank, answered = classify(client, [" \n", TEXT]).json()["data"]
    assert answered["probs"] == expected
    nothing = {"label": None, "labels": [], "probs": [], "num_classes": 3, "abstained": False}
    assert blank | nothing == blank
    assert metrics(client)[counted] == before + 1
    assert probs(client, [""]) == probs(client, [{"text": None}], use_activation=False) == []
    for response in (
        client.post("/predict", json={"inputs": [[""], [TEXT]], "raw_scores": True}),
        infer(client, ["", TEXT], function_to_apply="softmax"),
    ):
        assert [len(row) for row in response.json()] == [0, 3]
    assert infer(client, "").status_code == classify(client, " ").status_code == 400


def test_a_request_can_lower_the_number_of_tokens_that_are_read(client, tiny):
    count, longer = len(tiny.tokenizer.encode(f" {TEXT}")), f"{TEXT} home tonight tomorrow"
    (cut,) = classify(client, longer, truncate_prompt_tokens=count).json()["data"]
    assert (cut["probs"], cut["truncated"]) == (probs(client), True)
    assert probs(client, longer, truncate_prompt_tokens=-1) == probs(client, longer) != cut["probs"]
    assert probs(client, LONG, truncate_prompt_tokens=10**9) == probs(client, LONG)
    cut_by_hub = infer(client, longer, truncation=True, max_length=count, padding=True)
    assert cut_by_hub.json() == infer(client, TEXT).json()


def test_a_request_can_ask_for_the_end_of_a_long_text_to_be_cut(client):
    def predict(text, **more):
        return client.post("/predict", json={"inputs": text, **more}).json()

    longer, side = LONG + "home tonight " * 50, {"truncation_side": "right"}
    assert probs(client, longer, **side) == probs(client, LONG, **side) != probs(client, longer)
    side = {"truncation_direction": "Right"}
    assert predict(longer, **side) == predict(LONG, **side) != predict(longer)


def test_without_activation_the_probs_are_logits(client):
    logits = probs(client, use_activation=False)
    assert min(logits) < 0
    assert torch.tensor(logits).softmax(0).tolist() == pytest.approx(probs(client))


def test_token_ids_and_a_users_message_stand_for_their_text(client, tiny):
    ids, expected = tiny.tokenizer.encode(TEXT), probs(client)
    assert probs(client, ids) == probs(client, [[tiny.tokenizer.start, *ids]]) == expected
    message = {"role": "user", "content": [{"type": "text", "text": TEXT}]}
    assert probs(client, None, messages=[message]) == expected


def test_what_has_no_meaning_for_a_classifier_gets_a_400(client):
    message = {"role": "user", "content": TEXT}
    for response, words in [
        (classify(client, [[5], [600]]), "from 0 to 599"),
        (classify(client, [-1]), "from 0 to 599"),
        (classify(client, [[5], "a"]), "input"),
        (classify(client, None), "either `input` or `messages`"),
        (classify(client, messages=[message]), "either `input` or `messages`"),
        (classify(client, None, messages=[message] * 2), "at most 1 item"),
        (classify(client, None, messages=[message | {"role": "system"}]), "role"),
        (classify(client, truncate_prompt_tokens=0), "truncate_prompt_tokens"),
        (classify(client, truncation_side="left"), "truncation_side: Input should be 'right'"),
    ]:
        assert (response.status_code, words in response.text) == (400, True), words


@pytest.mark.slow
def test_token_ids_are_refused_for_classifiers_on_different_bases(job, tmp_path):
    run_here(job)
    other = str(save_tiny_gpt(tmp_path / "other", seed=1, n_embd=48))
    client = start(run_here(job, name="another", base=other)[0])
    response = classify(client, [5, 6], model=["toy", "another"])
    assert (response.status_code, "same base" in response.text) == (400, True)


def test_the_hubs_parameters_choose_the_scores_and_forbid_a_cut(client):
    def count(**parameters):
        return len(infer(client, TEXT, **parameters).json()[0])

    assert (count(return_all_scores=True), count(return_all_scores=False)) == (3, 1)
    assert count(return_all_scores=False, top_k=2) == 2
    assert infer(client, LONG, truncation=True).headers["x-truncated"] == "0"
    assert infer(client, LONG, truncation=False).status_code == 422


def test_the_root_and_info_answer_as_text_embeddings_inference_does(client):
    body = {"inputs": TEXT, "raw_scores": True}
    assert client.post("/", json=body).json() == client.post("/predict", json=body).json()
    for response, status in [
        (client.post("/", json={"inputs": LONG, "truncate": False}), 422),
        (client.post("/?model=other", json=body), 404),
        (client.get("/info?model=other"), 404),
    ]:
        assert (response.status_code, response.json()["error_type"]) == (status, "Validation")
    info = client.get("/info").json()
    assert info["model_type"]["classifier"]["id2label"]["0"] == "offer"
    limit = info["max_input_length"]
    assert classify(client, LONG).json()["usage"]["prompt_tokens"] == limit + 1


def test_the_hubs_own_client_needs_only_the_servers_url(client):
    with listening(client.app) as port:
        hub = InferenceClient(f"http://127.0.0.1:{port}", provider="hf-inference", token="unused")
        assert [one.label for one in hub.text_classification(TEXT, top_k=1)] == ["offer"]
        assert hub.get_endpoint_info()["model_id"] == "toy"
        reply = hub.chat_completion([{"role": "user", "content": "Hello"}], max_tokens=2)
    assert (reply.model, reply.usage.completion_tokens) == (client.catalog.default_base, 2)
