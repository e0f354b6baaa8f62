import gc
import shutil
import weakref

import pytest
import torch

from gptclf.errors import InputError
from gptclf.records.classifier import Tokenization
from gptclf.serving.endpoint import InFlight
from gptclf.store.live import roll_back
from gptclf.store.store import Store
from tests.serving.harness import classify, complete, metrics, start
from tests.support import eventually, flip_last_byte, run_here, save_tiny_gpt

pytestmark = pytest.mark.slow


def test_the_server_follows_promotion_and_rollback(job, client):
    store, _ = run_here(job, seed=1)
    client.catalog.refresh()
    assert classify(client).json()["version"] == 2
    roll_back(store, "toy")
    client.catalog.refresh()
    assert client.get("/health").json()["classifiers"] == {"toy": 1}


def test_a_refusal_shows_in_the_metrics_while_the_live_version_serves(job, client):
    assert metrics(client)["gptclf_gate_passed", "toy"] == 1
    assert metrics(client)["gptclf_gate_weights_untouched", "toy"] == 1
    run_here(job, method="last-block", lr=0.05)
    client.catalog.refresh()
    found = metrics(client)
    assert (found["gptclf_gate_passed", "toy"], found["gptclf_gate_version", "toy"]) == (0, 2)
    assert found["gptclf_gate_regressions", "toy"] == 5
    assert found["gptclf_gate_cases", "first", "forgetting", "regressed", "toy"] == 3
    assert found["gptclf_live_version", "toy"] == found["gptclf_served_version", "toy"] == 1
    assert classify(client).json()["version"] == 1


@pytest.mark.parametrize("pattern", ["weights-*", "classifier.json", "gate/1.json"])
def test_a_changed_byte_is_not_loaded_and_the_previous_version_serves(job, client, pattern):
    store, version = run_here(job, seed=1)
    flip_last_byte(next(store.folder.path(version.key).glob(pattern)))
    client.catalog.refresh()
    assert classify(client).json()["version"] == 1
    assert "toy" in client.get("/health").json()["refused"]
    assert metrics(client)["gptclf_load_refused", "toy"] == 1
    assert classify(start(store)).json()["version"] == 1  # as after a restart


@pytest.mark.parametrize(("moves", "instead"), [((1,), None), ((2,), 1), ((1, 3, 2), None)])
def test_a_version_that_was_rolled_back_never_stands_in(job, client, moves, instead):
    for _ in range(2):
        store, _ = run_here(job)
    client.catalog.refresh()
    for target in moves:
        version = roll_back(store, "toy", target)
    flip_last_byte(next(store.folder.path(version.key).glob("weights-*")))
    client.catalog.refresh()
    for server in client, start(store):
        assert classify(server).json().get("version") == instead
        assert "does not match its hash" in server.catalog.refused["toy"]


def test_a_repaired_version_is_loaded_after_a_pause(job, client, monkeypatch):
    store, version = run_here(job, seed=1)
    weights = next(store.folder.path(version.key).glob("weights-*"))
    for _ in ("damaged", "repaired"):
        flip_last_byte(weights)
        client.catalog.refresh()
        assert classify(client).json()["version"] == 1
    monkeypatch.setattr("gptclf.serving.catalog.SECONDS_BETWEEN_RETRIES", 0)
    client.catalog.refresh()
    assert (classify(client).json()["version"], client.catalog.refused) == (2, {})


def test_a_pointer_to_a_refused_version_is_not_followed(job, client):
    store, version = run_here(job, method="last-block", lr=0.05)
    forged = client.catalog.classifiers["toy"].pointer.model_copy(
        update={"version": 2, "report_hash": version.report_hash(1)}
    )
    store.folder.append("classifiers/toy/live", forged.to_bytes())
    client.catalog.refresh()
    assert "the gate refused" in client.catalog.refused["toy"]
    assert classify(client).json()["version"] == 1


def test_a_store_that_vanishes_does_not_stop_what_is_loaded(job, client):
    shutil.rmtree(job["store"])
    client.catalog.refresh()
    assert classify(client).status_code == complete(client).status_code == 200
    assert metrics(client)["gptclf_store_readable",] == 0


def test_an_empty_store_needs_a_base(job):
    with pytest.raises(InputError, match="give --base"):
        start(Store.open(job["store"], create=True))


def test_a_classifier_with_no_sound_version_is_not_served(job):
    store, version = run_here(job)
    flip_last_byte(next(store.folder.path(version.key).glob("weights-*")))
    response = classify(start(store))
    assert (response.status_code, "refused at loading" in response.text) == (404, True)


def test_a_classifier_that_no_longer_gives_its_stored_outputs_is_refused(job, client, monkeypatch):
    run_here(job, seed=1, epochs=6)
    real = Tokenization.encode
    monkeypatch.setattr(Tokenization, "encode", lambda self, t, text: real(self, t, text.upper()))
    client.catalog.refresh()
    assert "does not give the outputs" in client.catalog.refused["toy"]
    assert classify(client).json()["version"] == 1


def test_a_version_that_finds_no_memory_is_refused(job, client, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("no room")

    run_here(job, seed=1)
    monkeypatch.setattr("gptclf.inference.load.reproduces", full)
    client.catalog.refresh()
    assert (client.catalog.refused, classify(client).json()["version"]) == ({"toy": "no room"}, 1)


def test_promotion_and_rollback_cross_bases_and_an_unused_base_is_let_go(job, client, tmp_path):
    before = classify(client).json()["data"]
    store, _ = run_here(job, base=str(save_tiny_gpt(tmp_path / "other", family="llama")), epochs=6)
    client.catalog.refresh()
    client.server.replay.run_due()
    assert classify(client).json()["version"] == 2
    engine = weakref.ref(client.catalog.classifiers["toy"].engine)
    roll_back(store, "toy")
    client.catalog.refresh()
    assert classify(client).json()["data"] == before
    eventually(lambda: gc.collect() + 1 and engine() is None, 5)


def test_a_base_that_is_not_the_one_trained_on_is_refused(job, client, tmp_path):
    store, version = run_here(job, base=str(save_tiny_gpt(tmp_path / "other", seed=1)), epochs=6)
    flip_last_byte(store.folder.path(f"bases/{version.plan().base.hash}/model.safetensors"))
    client.catalog.refresh()
    assert "does not match its hash" in client.catalog.refused["toy"]
    assert classify(client).json()["version"] == 1


def test_a_version_whose_plan_is_damaged_takes_strings_but_no_fields(job):
    store, version = run_here(job)
    store.folder.path(f"{version.key}/plan.json").write_text("{")
    client = start(store)
    assert classify(client).json()["data"][0]["label"] == "offer"
    refused = classify(client, {"text": "claim free cash"})
    assert (refused.status_code, "plan is damaged" in refused.text) == (400, True)


def test_a_loaded_base_does_not_change_with_its_file(job, client):
    before = complete(client).json()["choices"]
    (file,) = client.catalog.store.folder.root.glob("bases/*/model.safetensors")
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert complete(client).json()["choices"] == before


def test_the_replay_finds_a_base_that_has_drifted_even_with_the_store_gone(job, client):
    replay, key = client.server.replay, ("gptclf_replay_differing_cases", job["base"])
    replay.run_due()
    assert metrics(client)[key] == 0
    shutil.rmtree(job["store"])
    with torch.no_grad():
        client.catalog.classifiers["toy"].engine.generator.final_norm.weight.neg_()
    replay.run_due()
    assert metrics(client)[key] == 0
    replay.seconds_between = 0
    replay.run_due()
    assert (
        metrics(client)[key]
        == client.get("/health").json()["replayed"][job["base"]]["differing"]
        == 6
    )


def test_a_base_with_no_baseline_has_no_replay_result(job):
    client = start(Store.open(job["store"], create=True), job["base"])
    client.server.replay.run_due()
    assert client.get("/health").json()["replayed"] == {}


def test_a_draining_replica_refuses_new_requests_in_their_protocols_shape(client):
    in_flight = InFlight()
    client.app.add_middleware(in_flight.middleware)
    assert in_flight.drain()
    tei, openai = client.post("/predict", json={"inputs": "a"}), complete(client)
    assert (tei.status_code, tei.json()["error"]) == (503, "The server is stopping")
    assert (openai.json()["error"]["code"], openai.headers["retry-after"]) == (503, "1")


def test_the_metrics_show_the_kv_pool_and_a_replay_leaves_nothing_in_it(job, client):
    def cached():
        return metrics(client)["gptclf_kv_cache_bytes", job["base"], "cached"]

    client.server.replay.run_due()
    assert cached() == 0
    client.post("/v1/completions", json={"prompt": list(range(1, 40)), "max_tokens": 1})
    assert cached() == 2 * client.catalog.generators()[job["base"]].runner.pool.block_bytes
