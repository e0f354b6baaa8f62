"""Made-up jobs, parsed scrapes, and a real Prometheus on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx
import uvicorn
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gptclf.access import listen
from gptclf.monitoring.collector import StoreCollector
from gptclf.records.version import Job
from tests.processes import started
from tests.support import ROOT, eventually, free_port, program

MONITORING = ROOT / "monitoring"
KEY = "open-sesame"


def job_record(exit_code=0, stage="promote", ago=0, idle=0, **more):
    """It was last heard of `ago` seconds ago."""
    heard = datetime.now(UTC) - timedelta(seconds=ago)
    times = {"heartbeat": heard, "progressed": heard - timedelta(seconds=idle)}
    return Job(started=times["progressed"], stage=stage, exit_code=exit_code, **times, **more)


def parsed(text):
    """By the name without its prefix, and then the label values in the order of their names."""
    samples = [s for f in text_string_to_metric_families(text.decode()) for s in f.samples]
    found = {
        (s.name.removeprefix("gptclf_"), *(v for _, v in sorted(s.labels.items()))): s.value
        for s in samples
    }
    assert len(found) == len(samples)
    return found


def scraper(location):
    collector = StoreCollector(str(location))
    return lambda: parsed(collector.scrape())


@contextmanager
def listening(api):
    """Serves an application from a thread, and gives its port."""
    server = uvicorn.Server(uvicorn.Config(api, log_config=None, ws="none"))
    with listen("127.0.0.1", 0) as socket:
        thread = threading.Thread(target=server.run, args=[[socket]])
        thread.start()
        try:
            yield socket.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def local_config(folder, exporter, server):
    """The shipped one, with this machine's paths and ports, and no patience."""
    (folder / "api_key").write_text(KEY)
    alerts = (MONITORING / "alerts.yaml").read_text()
    (folder / "alerts.yaml").write_text(alerts.replace("interval: 1m", "interval: 1s"))
    text = (MONITORING / "prometheus.yml").read_text()
    for theirs, ours in {
        "exporter:9108": f"127.0.0.1:{exporter}",
        "server:8000": f"127.0.0.1:{server}",
        "/etc/prometheus": str(folder),
        "/run/secrets": str(folder),
        "15s": "1s",
    }.items():
        assert theirs in text
        text = text.replace(theirs, ours)
    (folder / "prometheus.yml").write_text(text)
    return folder / "prometheus.yml"


class Prometheus(httpx.Client):
    def ready(self):
        with suppress(httpx.TransportError):
            return self.get("/-/ready").is_success

    def query(self, expression):
        answer = self.post("/api/v1/query", data={"query": expression})
        assert answer.is_success, answer.text
        return answer.json()["data"]["result"]

    def alerts(self, state="firing"):
        found = self.get("/api/v1/alerts").json()["data"]["alerts"]
        return sorted((a for a in found if a["state"] == state), key=lambda a: str(a["labels"]))

    def until_firing(self, *names):
        def exactly_those():
            found = self.alerts()
            return [alert["labels"]["alertname"] for alert in found] == sorted(names) and [found]

        return eventually(exactly_those, 60)[0]


@contextmanager
def prometheus(folder, exporter, server):
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--config.file={local_config(folder, exporter, server)}"]
    command += [f"--web.listen-address={address}", f"--storage.tsdb.path={folder / 'tsdb'}"]
    with (
        started(command, folder / "prometheus.log", cwd=folder) as process,
        Prometheus(base_url=f"http://{address}") as client,
    ):
        process.until(client.ready)
        # An alert that fired from the server's metrics alone would lack the exporter's address.
        process.until(lambda: len(client.query("up == 1")) == 2)
        yield client


def rules(kind="alert"):
    groups = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if kind in rule]


def dashboard():
    return json.loads((MONITORING / "dashboard.json").read_text())
