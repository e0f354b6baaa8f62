import random
import socket
import statistics
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gptclf.errors import GptclfError, UnreachableError
from gptclf.store import s3
from gptclf.store.bucket import Bucket
from tests.seaweed import seaweed


@pytest.mark.parametrize(("patient", "least", "most"), [(True, 25, 40), (False, 0, 0)])
def test_every_outage_is_waited_out_for_as_long_as_the_docs_say(monkeypatch, patient, least, most):
    pauses, waits = [], []
    monkeypatch.setattr("botocore.endpoint.time", type("Clock", (), {"sleep": pauses.append}))
    monkeypatch.setattr(random, "random", random.Random(0).random)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        client = s3.client.__wrapped__(patient=patient)
        for _ in range(20):
            with pytest.raises(UnreachableError), s3.mapping_errors("s3://bucket/key"):
                client.get_object(Bucket="bucket", Key="key")
            waits.append(sum(pauses))
            pauses.clear()
    assert least <= statistics.mean(waits) <= most
    assert min(waits) >= least / 5


@pytest.fixture
def connect(monkeypatch):
    """Points new clients at a server, with no pauses between attempts."""
    monkeypatch.setattr("botocore.endpoint.time", type("Clock", (), {"sleep": lambda _: None}))

    def to(url, key="test"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            monkeypatch.setenv(name, key)
        s3.client.cache_clear()

    yield to
    s3.client.cache_clear()


@pytest.mark.parametrize(
    ("status", "code", "outage"),
    [
        (403, "AccessDenied", False),
        (400, "EntityTooLarge", False),
        (403, "SignatureDoesNotMatch", False),
        (501, "NotImplemented", False),
        (400, "RequestTimeout", True),
        (503, "SlowDown", True),
        (500, "InternalError", True),
    ],
)
def test_only_an_outage_is_tried_again(connect, status, code, outage):
    asked, body = [], f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        connect(f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(GptclfError, match=code) as raised:
            Bucket("s3://tests/store").read("key")
        server.shutdown()
    assert (raised.type, len(asked)) == ((UnreachableError, 7) if outage else (GptclfError, 1))


def test_missing_credentials_are_no_outage(connect):
    connect("http://127.0.0.1:9", key="")  # and conftest has switched the metadata service off
    with pytest.raises(GptclfError, match="Unable to locate credentials") as raised:
        Bucket("s3://tests/store").create("key", b"")
    assert raised.type is GptclfError


@pytest.mark.cluster
def test_a_real_refusal_takes_one_request_and_names_its_cause(connect, tmp_path):
    with seaweed(tmp_path, {"admin": ["Admin"], "reader": ["Read", "List"]}) as link:
        connect(link.url, "admin")
        s3.client().create_bucket(Bucket="tests")
        for key, cause in ("reader", "AccessDenied.*permissions"), ("nobody", "InvalidAccessKeyId"):
            connect(link.url, key)
            link.requests.clear()
            with pytest.raises(GptclfError, match=cause) as raised:
                Bucket("s3://tests/store").create("key", b"content")
            assert (raised.type, len(link.requests)) == (GptclfError, 1)
