"""A replica in this process, with no Ray and no chores: tests call those themselves."""

from functools import cache

import openai
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from gptclf.access import Access
from gptclf.backends import CPU
from gptclf.inference.limits import Limits
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.serving.server import Server
from gptclf.store.store import Store
from tests.support import row_of, run_here, save_rows, toy_rows


class SharedDict(dict):
    put, delete, read_all = dict.__setitem__, dict.pop, dict.copy


def start(store, base=None, access=None, limits=None, shared=None, host="127.0.0.1", review=None):
    catalog = Catalog(store, find_default_base(store, base), CPU)
    shared = SharedDict() if shared is None else shared
    replica = f"r{len(shared)}"
    server = Server(catalog, access or Access(), limits or Limits(), 900, shared, replica, review)
    server.replicas.post()
    client = TestClient(server.api, f"http://{host}")
    client.catalog, client.server = catalog, server
    return client


@cache
def trial_store(folder, base, suite):
    """Return a store to copy. Version 1 of `toy` is live, and 2 and 3 passed beside it.

    Version 3 tuned the body, so it shares no pass. Version 4 renames one class, and replaces
    another, for which question 3 refused it.
    """
    job = {"name": "toy", "base": str(base), "suite": suite, "store": str(folder / "trials")}
    job |= {"data": save_rows(folder / "trials.csv", toy_rows()), "device": "cpu", "epochs": 4}
    run_here(job)
    run_here(job, promoted=False, seed=1)
    run_here(job, promoted=False, method="last-block", lr=0.01, on_forgetting="route")
    rows = [row_of(row.text, row.labels[0].replace("plans", "agenda")) for row in toy_rows()]
    run_here(job, data=save_rows(folder / "renamed.csv", rows), rename={"offer": "promo"})
    return job["store"]


def classify(client, text="claim free cash", **more):
    return client.post("/classify", json={"input": text, **more})


def complete(client, prompt="See you", **more):
    return client.post("/v1/completions", json={"prompt": prompt, **more})


def chat(client, messages="Call me", **more):
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return client.post("/v1/chat/completions", json={"messages": turns, **more})


def as_openai(client):
    return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=client)


def start_bare(folder, base, **more):
    """A server with a base and no classifier."""
    return start(Store.open(str(folder / "store"), create=True), str(base), **more)


def metrics(client):
    """By name and sorted label values, summed over replicas."""
    found = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            key = sample.name, *sorted(v for k, v in sample.labels.items() if k != "replica")
            found[key] = found.get(key, 0) + sample.value
    return found
