"""Whether the drift alerts stay quiet on test traffic, and fire when a fifth of it is of no class.

python benchmarks/serving/drift.py BANKING77_FOLDER [--intents 20] [--store DIR] [--hour 30]

A classifier learns some intents of banking77, drawn at random. A real Prometheus, which must be on
PATH, scrapes `gptclf serve` and evaluates the shipped rules. Only their durations are changed, so
that an hour takes `--hour` seconds.
"""

import argparse
import random
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import yaml
from rig import Running, free_port, running

import gptclf
from gptclf.data.reader import read_labelled
from gptclf.records.config import Reading
from gptclf.store.store import Store

RULES = Path(__file__).parents[2] / "monitoring/alerts.yaml"
NAME, UNKNOWN_SHARE, HOURS = "intents", 0.2, 4
TEXTS_IN_A_REQUEST = 10


@contextmanager
def prometheus(folder: Path, server: Running, hour: int) -> Iterator[httpx.Client]:
    rules = RULES.read_text().replace("interval: 1m", "interval: 1s")
    durations = {"[1h]": f"[{hour}s]", "[1d]": f"[{24 * hour}s]", "for: 2h": f"for: {2 * hour}s"}
    for real, quick in durations.items():
        assert real in rules
        rules = rules.replace(real, quick)
    (folder / "rules.yaml").write_text(rules)
    targets = [{"targets": [server.url.removeprefix("http://")]}]
    config = {
        "global": {"scrape_interval": "2s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "gptclf-server", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", f"--web.listen-address={address}", "--log.level=warn"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with (
        subprocess.Popen(command, cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):
        try:
            while True:
                assert process.poll() is None
                with suppress(httpx.HTTPError):
                    if query(client, "up == 1", "job"):
                        break
                time.sleep(0.5)
            yield client
        finally:
            process.terminate()


def query(client: httpx.Client, expression: str, *labels: str) -> dict[str, float]:
    response = client.get("/api/v1/query", params={"query": expression}).raise_for_status()
    return {
        " ".join(series["metric"][label] for label in labels): round(float(series["value"][1]), 3)
        for series in response.json()["data"]["result"]
    }


def replay(server: Running, watcher: httpx.Client, texts: Sequence[str], hour: int) -> None:
    """Send the texts over and over, and report every hour."""
    stream = cycle(texts)
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        for elapsed in range(1, HOURS + 1):
            end, sent = time.monotonic() + hour, 0
            # No text is sent twice in an hour, which would pass for more evidence than it is.
            while time.monotonic() < end:
                body = {"model": NAME, "input": list(islice(stream, TEXTS_IN_A_REQUEST))}
                client.post("/classify", json=body).raise_for_status()
                sent += TEXTS_IN_A_REQUEST
                time.sleep(max(end - hour * (1 - sent / len(texts)) - time.monotonic(), 0))
            rises = 'max by (signal) (gptclf:drift:rise{window="1h", bucket!~"from 0.[257].*"})'
            print(
                f"  Hour {elapsed}, {sent} texts. Largest rise: {query(watcher, rises, 'signal')}"
            )
    drift = 'alertname=~"Gptclf(Novel|Confidence|Labels).*"'
    ever = f"count_over_time(ALERTS{{{drift}}}[{HOURS * hour}s])"
    print(f"  Seconds in each state: {query(watcher, ever, 'alertname', 'alertstate')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--intents", type=int, default=20)
    parser.add_argument("--hour", type=int, default=30)
    parser.add_argument("--store", help="Keeps the trained version for another run.")
    given, pick = parser.parse_args(), random.Random(0)
    train, test = (
        read_labelled(str(given.folder / f"{split}.csv"), Reading()).rows
        for split in ("train", "test")
    )
    intents = set(pick.sample(sorted({row.labels[0] for row in train}), given.intents))
    known = [row.text for row in test if row.labels[0] in intents]
    unknown = [row.text for row in test if row.labels[0] not in intents]
    count = round(UNKNOWN_SHARE * len(known))
    mixed = pick.sample(known, len(known) - count) + pick.sample(unknown, count)
    with TemporaryDirectory() as folder:
        store = Store.open(given.store or f"{folder}/store", create=True)
        if NAME not in store.names():
            rows = [(row.text, row.labels[0]) for row in train if row.labels[0] in intents]
            gptclf.train(rows, name=NAME, store=str(store))
        reference = store.version(NAME).manifest().spec.reference
        print(f"The reference has {reference and reference.rows} rows")
        with (
            running("-m", "gptclf", "serve", "--store", store, "--port") as server,
            prometheus(Path(folder), server, given.hour) as watcher,
        ):
            for title, texts in ("Test traffic", known), ("With unknown intents", mixed):
                print(f"{title}:")
                replay(server, watcher, pick.sample(texts, len(texts)), given.hour)


if __name__ == "__main__":
    main()
