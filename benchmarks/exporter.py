"""Times scrapes of `gptclf exporter` on stores of 1,000 versions.

python benchmarks/exporter.py [s3://BUCKET/PATH]

With no URI the stores are temporary folders. Their records are copies of a real version's, with
four categories for each question. A job's record is added before each scrape, and "fresh" counts
the scrapes that already show it. "Survey" is how long it takes until one does.
"""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx

from gptclf.records.version import Job
from gptclf.store.store import KEPT, Store

TEMPLATE = Path(__file__).parents[1] / "tests/store/released/format-1-0.2.0/classifiers/lora"
VERSIONS, SCRAPES = 1000, 7

# Classifiers, how many of each one's versions reached the gate, and classes.
SHAPES = {
    "1 classifier": (1, 1000, 3),
    "1 classifier, 1 version gated": (1, 1, 3),
    "1 classifier, 1 gated, 1,000 classes": (1, 1, 1000),
    "100 classifiers": (100, 10, 3),
    "1,000 classifiers": (1000, 1, 3),
}


def ended_job() -> Job:
    now = datetime.now(UTC)
    return Job(started=now, heartbeat=now, progressed=now, stage="promote", exit_code=0)


def records(classifiers: int, gated: int, classes: int) -> Iterator[tuple[str, bytes]]:
    def template(key: str) -> bytes:
        return (TEMPLATE / key).read_bytes()

    report = json.loads(template("versions/1/gate/1.json"))
    for answer in report["forgetting"], report["serving"]:
        for key in "verdicts", "categories":
            answer[key] = dict.fromkeys("abcd", answer[key]["first"])
    manifest = json.loads(template("versions/1/classifier.json"))
    for scores in manifest["evaluation"].values():
        if isinstance(scores, dict):
            one = next(iter(scores["classes"].values()))
            scores["classes"] = {f"class {number}": one for number in range(classes)}
    for place in range(classifiers):
        top, versions = f"classifiers/c{place}", VERSIONS // classifiers
        yield f"{top}/live/1.json", template("live/1.json")
        for number in range(1, min(versions, KEPT) + 1):
            yield f"{top}/jobs/{number}.json", ended_job().to_bytes()
        for number in range(1, versions + 1):
            files = {
                "plan.json": template("versions/1/plan.json"),
                "rows.json": template("versions/1/rows.json"),
            }
            if number <= gated:
                files["classifier.json"] = json.dumps(manifest).encode()
                files["gate/1.json"] = json.dumps(report | {"version": number}).encode()
                unread = "gate/1.html", "weights-0.safetensors", "predictions-0.json"
                files |= dict.fromkeys(unread, b"-")
            for key, content in files.items():
                yield f"{top}/versions/{number}/{key}", content


@contextmanager
def exporter(store: Store) -> Iterator[Callable[[], tuple[float, str]]]:
    """Gives a function that scrapes, and gives the seconds and the text."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "gptclf", "exporter", f"--port={port}", f"--store={store}"]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):

        def scrape() -> tuple[float, str]:
            began = time.perf_counter()
            text = client.get("/metrics").raise_for_status().text
            return time.perf_counter() - began, text

        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/health")
                    break
                time.sleep(0.1)
            yield scrape
        finally:
            process.terminate()


def measure(store: Store) -> str:
    times: list[float] = []
    with exporter(store) as scrape:

        def until(pattern: str) -> tuple[float, int, str]:
            """The seconds and scrapes that it took, and the last text."""
            began, before = time.perf_counter(), len(times)
            while time.perf_counter() - began < 600:
                seconds, text = scrape()
                times.append(seconds)
                if re.search(pattern, text, re.MULTILINE):
                    return time.perf_counter() - began, len(times) - before, text
            raise SystemExit(f"no scrape showed {pattern}")

        first, _, text = until("^gptclf_store_readable 1")
        surveys, fresh = [], 0
        for _ in range(SCRAPES):
            time.sleep(min(first + 0.5, 10))  # for the survey that the last scrape began
            store.jobs("new").add(job := ended_job())
            digits = re.escape(repr(job.started.timestamp()).replace(".", "")[1:])
            seconds, scrapes, _ = until(f'^gptclf_job_started.*"new"}} 1\\.{digits}')
            surveys.append(seconds)
            fresh += scrapes == 1
    series = sum(not line.startswith("#") for line in text.splitlines())
    return (
        f"{series:,} | {median(times):.2f} | {max(times):.2f} | {fresh} of {SCRAPES} | "
        f"{median(surveys):.2f} | {first:.1f}"
    )


def main() -> None:
    print("| Store | Series | Scrape, median s | Slowest | Fresh | Survey | First survey |")
    print("|---|---|---|---|---|---|---|")
    for title, shape in SHAPES.items():
        with TemporaryDirectory() as folder, ThreadPoolExecutor(8) as writers:
            root = sys.argv[1].rstrip("/") if sys.argv[1:] else folder
            store = Store.open(f"{root}/{uuid4().hex}", create=True)
            try:
                list(writers.map(store.folder.create, *zip(*records(*shape), strict=True)))
                print(f"| {title} | {measure(store)} |", flush=True)
            finally:
                tops = [f"classifiers/{name}" for name in store.folder.names("classifiers")]
                list(writers.map(store.folder.delete, [*tops, "store.json"]))


if __name__ == "__main__":
    main()
