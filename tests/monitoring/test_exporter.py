import socket
import subprocess
import sys

import httpx
import pytest
from fastapi.testclient import TestClient

from gptclf.access import Access, hash_keys
from gptclf.monitoring.exporter import build_exporter
from tests.monitoring.harness import KEY, job_record, parsed
from tests.processes import healthy, started
from tests.support import eventually, free_port

PAGE = "<p>a private text</p>"


@pytest.fixture
def paged(store):
    version = store.version("lora")
    version.add_report(version.latest_report(), PAGE)
    return store


def exporter(store, *keys, host="127.0.0.1", public=False):
    api = build_exporter(str(store), Access(tuple(hash_keys(keys))), "http://watch", public=public)
    return TestClient(api, f"http://{host}")


def test_one_url_follows_the_newest_report(paged):
    client, version = exporter(paged), paged.version("lora")
    assert client.get("/reports/lora").text == PAGE
    version.add_report(version.latest_report(), "second")
    paged.add_version("lora", version.plan(), version.assignments())
    page = client.get("/reports/lora")
    assert (page.text, page.headers["cache-control"]) == ("second", "no-store")
    assert "sandbox" in page.headers["content-security-policy"]


def test_with_a_key_reports_need_it_and_metrics_do_not(paged):
    client = exporter(paged, KEY, host="192.0.2.1")
    for path in "/reports", "/reports/lora":
        wrong = [{}, {"auth": (KEY, "")}, {"auth": ("me", "wrong")}]
        wrong += [{"headers": {"Authorization": bad}} for bad in ("Basic a", b"Basic \xe9")]
        for credentials in wrong:
            refused = client.get(path, **credentials)
            assert (refused.status_code, refused.headers["www-authenticate"][:5]) == (401, "Basic")
        assert client.get(path, auth=("anyone", KEY)).status_code == 200
        assert client.get(path, headers={"Authorization": f"Bearer {KEY}"}).status_code == 200
    assert parsed(client.get("/metrics").content)["exporter_info", "http://watch"] == 1
    assert client.get("/health").json() == {"status": "ok"}


def test_with_no_key_reports_stay_on_loopback(paged):
    outside, inside = exporter(paged, host="192.0.2.1"), exporter(paged)
    assert outside.get("/reports/lora", headers={"Host": "localhost"}).status_code == 403
    assert inside.get("/reports/lora", headers={"Host": "rebound.example"}).status_code == 403
    assert inside.get("/reports/lora", headers={"Host": "localhost:9108"}).text == PAGE
    assert outside.get("/metrics").status_code == 200


@pytest.mark.parametrize(
    ("headers", "public", "open_routes"),
    [
        ({"Host": "a{b.other.example"}, False, 403),
        ({"Origin": "null"}, False, 403),
        ({"Host": "watch:443"}, False, 200),  # its --url
        ({"Host": "a{b.other.example"}, True, 200),
        ({"Host": "this-machine:9108"}, True, 200),
    ],
)
def test_with_no_key_another_site_gets_no_report_and_on_loopback_nothing(
    paged, headers, public, open_routes
):
    client = exporter(paged, public=public)
    paths = ["/health", "/metrics", "/reports", "/reports/lora"]
    codes = [client.get(path, headers=headers).status_code for path in paths]
    assert codes == [open_routes, open_routes, 403, 403]


def test_monitoring_does_not_import_serving():
    code = "import sys; sys.modules['gptclf.serving'] = None; import gptclf.monitoring.exporter"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("linear", "The JSON file"), ("new", "reached the gate"), ("%3Cb%3E", "cannot name")],
)
def test_a_missing_page_says_why_in_plain_text(store, name, message):
    store.jobs("new").add(job_record(1))
    answer = exporter(store).get(f"/reports/{name}")
    assert (answer.status_code, message in answer.text) == (404, True)
    assert answer.headers["content-type"].startswith("text/plain")


def test_the_index_links_each_report_and_names_stay_text(store):
    store.folder.create('classifiers/"><b>/file', b"")
    page = exporter(store).get("/reports").text
    assert ('href="reports/lora"' in page, "<b>" in page) == (True, False)


def test_with_no_store_it_is_healthy_and_says_so(tmp_path):
    client = exporter(tmp_path / "none")
    codes = [client.get(path).status_code for path in ("/health", "/reports", "/reports/lora")]
    assert codes == [200, 503, 503]
    assert parsed(client.get("/metrics").content)["store_readable",] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "cannot listen"),
        (["--store", "gs://bucket"], "s3://BUCKET"),
        (["--url", "watch:9108"], "--url"),
        (["--url", "http://[watch"], "--url"),
        (["--url", "http://me:secret@watch"], "--url"),
    ],
)
def test_a_mistake_is_refused_at_the_start(gptclf, options, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, progress = gptclf("exporter", "--port", taken.getsockname()[1], *options)
    assert (code, message in progress) == (2, True)


@pytest.mark.cluster
def test_the_command_needs_no_ray_stays_on_loopback_and_stops_cleanly(store, tmp_path):
    code = "import sys; sys.modules['ray'] = None; from gptclf.cli.app import main; main()"
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = [sys.executable, "-c", code, "exporter", "--port", port, "--store", store]
    with started(arguments, tmp_path / "exporter.log") as command:
        command.until(lambda: healthy(url))
        eventually(lambda: parsed(httpx.get(f"{url}/metrics").content)["store_readable",])
        assert parsed(httpx.get(f"{url}/metrics").content)["exporter_info", url] == 1
        assert httpx.get(f"{url}/metrics", headers={"Host": "other.example"}).status_code == 403
        assert command.listening_on() == {"127.0.0.1"}
        command.process.terminate()
        assert (command.wait(), "Traceback" in command.progress) == (0, False)
